"""A model's call structure to and from JSON."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any

from graphq.errors import GraphqError
from graphq.ir import Graph, Node
from graphq.signature import Carried, Fields, Fill, Record, Signature, Slot, fields, slots
from graphq.store import limits
from graphq.store.limits import at_most, require
from graphq.store.values import Reader, Writer

_KEYED: dict[str, Callable[[Any], Any]] = {"dict": dict, "record": Record, "fields": fields}


def write_signature(signature: Signature) -> dict[str, Any]:
    return {
        "positional": list(signature.positional),
        "arguments": {name: _write(tree) for name, tree in signature.arguments.items()},
        "result": _write(signature.result),
        **({"updates": list(signature.updates)} if signature.updates else {}),
        **({"fills": Writer().write(signature.fills)} if signature.fills else {}),
        **({"unused": dict(signature.unused)} if signature.unused else {}),
        **({"state": Writer().write(signature.state)} if signature.state else {}),
    }


def read_signature(data: dict[str, Any], graph: Graph, reader: Reader) -> Signature:
    require(isinstance(data["arguments"], dict), "The arguments must be a JSON object")
    arguments = {name: _read(tree, 1) for name, tree in data["arguments"].items()}
    result = _read(data["result"], 1)
    taken = sorted(index for index, _ in slots(arguments))
    state = reader.read(data.get("state", []), tuple[Carried, ...])
    own = len(graph.inputs) - len(state)
    fits = own >= 0 and taken == list(range(own))
    require(fits, "Each input needs one place in the arguments")
    updates = reader.read(data.get("updates", []), tuple[int, ...])
    results = len(graph.outputs) - len(updates) - len(state)
    given = {index for index, _ in slots(result)}
    fits = results >= 0 and given == set(range(results))
    require(fits, "Each output needs a place in the result")
    require(not (updates and state), "A model with state overwrites no input")
    for each, node in zip(state, graph.inputs[own:], strict=True):
        _check_carried(each, node, taken)
    for index, new in zip(updates, graph.outputs[results + len(state) :], strict=True):
        require(index in taken and graph.inputs[index].rank == new.rank, "An update has no input")
    fills = reader.read(data.get("fills", {}), dict[str, Fill])
    optional = [arguments.get(name) for name in fills]
    for slot, fill in zip(optional, fills.values(), strict=True):
        has_source = fill.like in taken and Slot(fill.like) not in optional
        is_whole = isinstance(slot, Slot) and graph.inputs[slot.index].rank == len(fill.axes)
        is_small = fill.value in (0, 1) and len({*fill.axes}) == len(fill.axes)
        require(has_source and is_whole and is_small, "A fill does not suit its input")
    unused = reader.read(data.get("unused", {}), dict[str, bool])
    paths = [f"{path}." for _, path in slots(arguments)]
    is_input = any(path.startswith(f"{name}.") for path in paths for name in unused)
    require(not is_input, "An input is marked as unused")
    positional = reader.read(data["positional"], tuple[str, ...])
    return Signature(positional, arguments, result, updates, fills, unused, state)


def _check_carried(carried: Carried, node: Node, inputs: Collection[int]) -> None:
    axes = {*carried.broadcasts, *(axis for axis, _, _ in carried.ties)}
    has_axes = len(carried.shape) == node.rank and axes <= {*range(node.rank)}
    has_sources = all(index in inputs and axis >= 0 for _, index, axis in carried.ties)
    fits = has_axes and has_sources and min(carried.shape, default=0) >= 0
    require(fits and carried.dtype == node.dtype, "A carried tensor does not suit its input")
    size = math.prod(carried.shape) * carried.dtype.itemsize
    at_most(size, limits.TENSOR_BYTES, "A carried tensor's size in bytes")


def _write(tree: Any) -> Any:
    match tree:
        case Slot(index):
            return {"tensor": index}
        case float():
            return {"float": repr(tree)}
        case Fields():
            return {"fields": _pairs(tree._asdict())}
        case dict():
            return {"record" if isinstance(tree, Record) else "dict": _pairs(tree)}
        case tuple() | list():
            return {type(tree).__name__: [_write(item) for item in tree]}
    return tree


def _pairs(mapping: dict[Any, Any]) -> list[list[Any]]:
    return [[_write(key), _write(value)] for key, value in mapping.items()]


def _read(data: Any, depth: int) -> Any:
    at_most(depth, limits.NESTING, "The nesting of the inputs or outputs")
    if data is None or isinstance(data, int | str):
        return data
    match list(data.items()) if isinstance(data, dict) else None:
        case [("tensor", int(index))]:
            return Slot(int(index))
        case [("float", str(text))]:
            return float(text)
        case [("list" | "tuple" as kind, list(items))]:
            values = [_read(item, depth + 1) for item in items]
            return values if kind == "list" else tuple(values)
        case [(kind, list(pairs))] if kind in _KEYED:
            parts = {_read(key, depth + 1): _read(value, depth + 1) for key, value in pairs}
            require(kind == "dict" or all(isinstance(k, str) for k in parts), "A field has no name")
            return _KEYED[kind](parts)
    raise GraphqError(f"{ascii(data)[:40]} is not part of an input or a result.")
