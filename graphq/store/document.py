"""A compiled model to and from the bytes of a .graphq file, which are also its pickle."""

from __future__ import annotations

import copyreg
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphq.errors import GraphqError
from graphq.ir import Array, Graph
from graphq.ir.ops import HostCall
from graphq.model import Compiled
from graphq.notes import Notes
from graphq.store import container
from graphq.store.graphs import read_graph, write_graph
from graphq.store.limits import require
from graphq.store.range_guards import read_range_guard
from graphq.store.signatures import read_signature, write_signature
from graphq.store.sizes import SizeReader
from graphq.store.values import Reader, Writer

# What a missing key, or a shape rule that is given nonsense, raises.
MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError, RecursionError)


def pieces(
    model: Compiled, aside: list[HostCall] | None = None, more: Mapping[str, Any] = {}
) -> list[bytes | memoryview]:
    """``more`` has further keys for the JSON, which reading the graph passes over."""
    writer = Writer(aside)
    data = {
        **write_graph(model.graph, writer),
        "signature": model.signature and write_signature(model.signature),
        "notes": writer.write(model.notes and replace(model.notes, before=None, speed=None)),
        **({"range_guard": writer.write(model.range_guard)} if model.range_guard else {}),
        **writer.write(more),
        "sizes": writer.sizes.entries,
    }
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    _parse(text, writer.tensors, aside or ())  # what could not be loaded is never written
    return container.pieces(text, writer.tensors)


def pickled(model: Compiled) -> tuple[bytes, list[HostCall]]:
    """The arguments of ``from_bytes``. A pickle is trusted, so it can hold any host op."""
    aside: list[HostCall] = []
    return b"".join(pieces(model, aside)), aside


def from_bytes(data: bytes, aside: Sequence[HostCall] = ()) -> Compiled:
    try:
        return _parse(*container.read(data), aside)
    except UnicodeError:
        raise GraphqError("It is damaged: its header is not valid text.") from None
    except MemoryError:
        raise GraphqError("There is not enough memory to read it.") from None


def _parse(text: str, tensors: Mapping[str, Array], aside: Sequence[HostCall]) -> Compiled:
    try:
        data = json.loads(text)
        require(
            "nodes" in data or "parts" not in data,
            "Its model was quantized in parts, and needs its own class to run; load it with "
            "graphq.load(path, into=model)",
        )
        reader = Reader(SizeReader(data["sizes"]), tensors, aside)
        graph = read_graph(data, reader)
        signature = data["signature"] and read_signature(data["signature"], graph, reader)
        notes = data["notes"] and reader.read(
            {**data["notes"], "before": None, "speed": None}, Notes
        )
        guard = data.get("range_guard") and read_range_guard(data["range_guard"], graph, reader)
    except MALFORMED as error:
        raise GraphqError(f"Its graph is malformed ({type(error).__name__}: {error}).") from error
    if notes and notes.shapes:
        ranks = [node.rank for node in graph.inputs]
        require([*map(len, notes.shapes)] == ranks, "Its example's shapes do not suit its inputs")
    return Compiled(graph, signature or None, notes or None, range_guard=guard or None)


def _unpickle_graph(data: bytes, aside: Sequence[HostCall]) -> Graph:
    return from_bytes(data, aside).graph


def _pickle_graph(graph: Graph) -> tuple[Any, ...]:
    return _unpickle_graph, pickled(Compiled(graph))


def _pickle_compiled(model: Compiled) -> tuple[Any, ...]:
    return from_bytes, pickled(model), {"sources": model.sources, "warning": model.warning}


def _pickle_notes(notes: Notes) -> tuple[Any, ...]:
    """Without the outline of the float graph, whose hollow weights a pickle would fill in."""
    return Notes, (), {**vars(notes), "before": None}


copyreg.pickle(Compiled, _pickle_compiled)
copyreg.pickle(Graph, _pickle_graph)
copyreg.pickle(Notes, _pickle_notes)
