"""A compiled model as the one entry of a state dict: the bytes of its .graphq file."""

from __future__ import annotations

from dataclasses import replace

from graphq.errors import GraphqError
from graphq.model import Compiled
from graphq.store import document
from graphq.store.fitting import fitted


def state_of(model: Compiled) -> bytes:
    return document.pickled(model)[0]


def restored(model: Compiled, state: bytes) -> Compiled:
    """What ``state`` holds, if it can stand in for ``model``.

    A state dict holds no code, so a host op that is not plain data is taken from ``model``.
    """
    try:
        found = document.from_bytes(state, document.pickled(Compiled(model.graph))[1])
    except GraphqError as error:
        raise GraphqError(f"Cannot load this state dict. {error}") from error
    graph = fitted(found, model)
    return replace(model, graph=graph, notes=found.notes, range_guard=found.range_guard).ready()
