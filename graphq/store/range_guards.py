"""A range guard from JSON, checked against the graph that it guards."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphq.guard.ranges import Bounds, RangeGuard, Repair, column_axis, keyed_layers
from graphq.guard.verdicts import with_verdicts
from graphq.ir import FLOAT, INT8, INT32, Array, Graph, Node, ancestors, ops
from graphq.ir.size import symbols
from graphq.store.limits import require
from graphq.store.values import Reader

_MOST_HOPS = 8


def read_range_guard(data: Any, graph: Graph, reader: Reader) -> RangeGuard:
    guard: RangeGuard = reader.read(data, RangeGuard)
    layers = keyed_layers(graph)
    named = [x.layer for x in guard.bounds] + [x.layer for x in guard.repairs]
    require(guard.bounds and set(named) <= layers.keys(), "Its range guard names no layer of it")
    for bounds in guard.bounds:
        require(_suits(bounds, layers[bounds.layer]), "Its range guard has bounds for no tensor")
    for repair in guard.repairs:
        require(_fits(repair, layers[repair.layer]), "Its range guard has weights of no layer")
    firsts = {node.shape[0] if node.rank else 1 for node in (*graph.inputs, *graph.outputs)}
    has_batch = len(firsts) == 1 and all(map(symbols, firsts))
    require(has_batch or not guard.is_separable, "Its range guard needs a batch that it lacks")
    with_verdicts(graph, guard)
    return guard


def _suits(bounds: Bounds, layer: Node) -> bool:
    if not 0 < bounds.hops <= _MOST_HOPS:
        return False
    tensor, shape = bounds.tensor(layer), (bounds.low.size,)
    arrays = all(_is(x, FLOAT, shape) for x in (bounds.low, bounds.high, bounds.gain))
    if bounds.offset is not None and not (_is(bounds.offset, FLOAT, shape) and bounds.floor):
        return False
    return arrays and tensor.type == layer.inputs[0].type and 0 <= bounds.floor < math.inf


def _fits(repair: Repair, layer: Node) -> bool:
    _, weight, bias = layer.inputs
    if not all(x is None or _is(x, FLOAT, bias.shape) for x in (repair.larger, repair.smaller)):
        return False
    if (columns := repair.columns) is None:
        return True
    if not all(node.is_const or node.op is ops.dequantize for node in ancestors([weight])):
        return False
    shape, count = list(weight.shape), columns.indices.size
    total = shape.pop(column_axis(layer))
    return (
        _is(columns.indices, INT32, (count,))
        and _is(columns.scales, FLOAT, (count,))
        and _is(columns.levels, INT8, (count, math.prod(shape)))
        and count > 0
        and bool(((columns.indices >= 0) & (columns.indices < total)).all())
    )


def _is(array: Array, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> bool:
    return array.dtype == dtype and array.shape == shape and bool(np.isfinite(array).all())
