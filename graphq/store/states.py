"""A compiled model as the one entry of a state dict: the bytes of its .graphq file."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphq.errors import GraphqError
from graphq.ir import Array
from graphq.ir.ops import HostCall
from graphq.model import Compiled
from graphq.store import container, document
from graphq.store.fitting import fitted
from graphq.store.sizes import SizeReader
from graphq.store.values import Reader


def state_of(model: Compiled, tensors: Mapping[str, Array] = {}) -> bytes:
    """``tensors`` are those that the model's methods use outside the graph."""
    return b"".join(document.pieces(model, [], {"tensors": tensors} if tensors else {}))


def tensors_in(state: bytes) -> dict[str, Array]:
    """Of a state that has been ``restored``."""
    text, stored = container.read(state)
    names = json.loads(text).get("tensors", {})
    tensors: dict[str, Array] = Reader(SizeReader([]), stored).read(names, dict[str, Array])
    return tensors


def graph_in(state: bytes, host_calls: Sequence[HostCall] = ()) -> Compiled:
    try:
        return document.from_bytes(state, host_calls)
    except GraphqError as error:
        raise GraphqError(f"Cannot load this state dict. {error}") from error


def restored(model: Compiled, state: bytes) -> Compiled:
    """What ``state`` holds, if it can stand in for ``model``.

    A state dict holds no code, so a host op that is not plain data is taken from ``model``.
    """
    found = graph_in(state, document.pickled(Compiled(model.graph))[1])
    graph = fitted(found, model)
    return replace(model, graph=graph, notes=found.notes, range_guard=found.range_guard).ready()
