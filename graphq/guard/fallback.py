"""The slow path: a quantized graph with its weights as they are, and no activation rounded."""

from __future__ import annotations

import numpy as np

from graphq.guard.ranges import Columns, RangeGuard, Repair, Verdict, column_axis, keyed_layers
from graphq.ir import FLOAT, Array, Graph, Node, const, ops, reference


def without_ranges(graph: Graph, guard: RangeGuard, verdict: Verdict) -> Graph:
    layers = keyed_layers(graph)
    repairs = {layers[repair.layer]: repair for repair in guard.repairs}

    def change(old: Node, new: Node) -> Node:
        if old in repairs:
            return _repaired(new, repairs[old], verdict)
        if new.op is not ops.dequantize or new.inputs[0].op is not ops.quantize:
            return new
        x, step, _ = new.inputs[0].inputs
        # Where the two scales differ, the steps are in the weight that reads this.
        return (
            x
            if new.inputs[1] is step or _is_same(new.inputs[1], step)
            else x * (new.inputs[1] / step)
        )

    return graph.rebuild(change)


def weight_of(layer: Node, columns: Columns | None = None) -> Array:
    """In floats, with the errors of ``columns`` made good."""
    weight: Array = reference.values_of([layer.inputs[1]], {}, {})[0]
    if columns is not None:
        weight = np.array(weight, FLOAT)
        by_column = weight.swapaxes(0, column_axis(layer))
        errors = columns.levels * columns.scales[:, None]
        by_column[columns.indices] += errors.reshape(-1, *by_column.shape[1:])
    return weight


def _repaired(layer: Node, repair: Repair, verdict: Verdict) -> Node:
    x, weight, bias = layer.inputs
    if repair.columns is not None:
        weight = const(weight_of(layer, repair.columns))
    shift = repair.larger if verdict is Verdict.LARGER else repair.smaller
    return layer.with_inputs(x, weight, bias if shift is None else bias + shift)


def _is_same(a: Node, b: Node) -> bool:
    return a.is_const and b.is_const and np.array_equal(a.value, b.value)
