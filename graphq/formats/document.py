"""Everything that a .graphq file holds, to and from its bytes."""

from __future__ import annotations

import copyreg
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from graphq.errors import GraphqError
from graphq.formats import container
from graphq.formats.graphs import read_graph, write_graph
from graphq.formats.limits import require
from graphq.formats.signatures import read_signature, write_signature
from graphq.formats.sizes import SizeReader
from graphq.formats.values import Reader, Writer
from graphq.frameworks.signature import Signature
from graphq.ir import Array, Graph
from graphq.ir.ops import HostCall
from graphq.quant.notes import Notes

# What a missing key, or a shape rule that is given nonsense, raises.
_MALFORMED = (LookupError, TypeError, ValueError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Document:
    graph: Graph
    signature: Signature | None = None
    notes: Notes | None = None

    def pieces(self, aside: list[HostCall] | None = None) -> Iterator[bytes | memoryview]:
        writer = Writer(aside)
        data = {
            **write_graph(self.graph, writer),
            "signature": self.signature and write_signature(self.signature),
            "notes": writer.write(self.notes and replace(self.notes, before=None, speed=None)),
            "sizes": writer.sizes.entries,
        }
        text = json.dumps(data, separators=(",", ":"), allow_nan=False)
        _parse(text, writer.tensors, aside or ())  # what could not be loaded is never written
        return container.pieces(text, writer.tensors)

    def to_bytes(self) -> bytes:
        return b"".join(self.pieces())

    def pickled(self) -> tuple[bytes, list[HostCall]]:
        """The arguments of ``from_bytes``. A pickle is trusted, so it can hold any host op."""
        aside: list[HostCall] = []
        return b"".join(self.pieces(aside)), aside


def read(file: BinaryIO, aside: Sequence[HostCall] = ()) -> Document:
    try:
        return _parse(*container.read(file), aside)
    except UnicodeError:
        raise GraphqError("It is damaged: its header is not valid text.") from None
    except MemoryError:
        raise GraphqError("There is not enough memory to read it.") from None


def from_bytes(data: bytes, aside: Sequence[HostCall] = ()) -> Document:
    return read(io.BytesIO(data), aside)


def _parse(text: str, tensors: Mapping[str, Array], aside: Sequence[HostCall]) -> Document:
    try:
        data = json.loads(text)
        reader = Reader(SizeReader(data["sizes"]), tensors, aside)
        graph = read_graph(data, reader)
        signature = data["signature"] and read_signature(data["signature"], graph, reader)
        notes = data["notes"] and reader.read(
            {**data["notes"], "before": None, "speed": None}, Notes
        )
    except _MALFORMED as error:
        raise GraphqError(f"Its graph is malformed ({type(error).__name__}: {error}).") from error
    if notes and notes.shapes:
        ranks = [node.rank for node in graph.inputs]
        require([*map(len, notes.shapes)] == ranks, "Its example's shapes do not suit its inputs")
    return Document(graph, signature or None, notes or None)


def _unpickle_graph(data: bytes, aside: Sequence[HostCall]) -> Graph:
    """Pickles name this function, so it must stay where it is."""
    return from_bytes(data, aside).graph


def _pickle_graph(graph: Graph) -> tuple[Any, ...]:
    return _unpickle_graph, Document(graph).pickled()


def _pickle_notes(notes: Notes) -> tuple[Any, ...]:
    """Without the outline of the float graph, whose hollow weights a pickle would fill in."""
    return Notes, (), {**vars(notes), "before": None}


copyreg.pickle(Graph, _pickle_graph)
copyreg.pickle(Notes, _pickle_notes)
