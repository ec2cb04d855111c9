"""A recurrent layer as the kernels' own op, which holds its weights."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from graphq.ir import FLOAT, Array, Encoding, Node, Op, TensorType, encoding_of
from graphq.ir.node import Needs
from graphq.ir.ops.recurrence import REVERSED
from graphq.lowering.plan.filters import Filter, has_sums_below, sum_limit
from graphq.lowering.plan.fixed import FixedValues


@dataclass(frozen=True, eq=False)
class Product:
    """``filter`` has a group for each direction. ``scale`` and ``bias`` are (directions, out)."""

    filter: Filter
    scale: Array
    bias: Array

    def outputs(self, start: int, stop: int) -> Product:
        """Some of each direction's."""
        weight = self.filter.weight
        weight = weight.reshape(*self.scale.shape, -1)[:, start:stop].reshape(-1, weight.shape[1])
        filter = replace(self.filter, weight=weight)
        return Product(filter, self.scale[:, start:stop], self.bias[:, start:stop])


def _loop_type(needs: Needs, *operands: TensorType, type: TensorType, **attrs: Any) -> TensorType:
    return type


time_loop = Op("time_loop", _loop_type)
"""Takes the inputs, the state and the lengths. Each step has one or two ``products``."""


def lowered_recurrence(node: Node, fixed: FixedValues) -> Node:
    """``node`` itself, unless its weights are constants of a form that the kernel takes."""
    inputs, weight, bias, state, lengths, *projection = node.inputs
    if not all(map(fixed.is_constant, (weight, bias, *projection))):
        return node
    found = [_product(node, weight, fixed.value(bias), fixed)]
    found += [_product(node, each, np.zeros(1, FLOAT), fixed) for each in projection]
    if len(products := [each for each in found if each]) < len(found):
        return node
    if node.attrs["cell"] == "gru_reset_first":
        [whole], units = products, products[0].filter.weight.shape[1]
        products = [whole.outputs(0, 2 * units), whole.outputs(2 * units, 3 * units)]
    attrs = {**node.attrs, "products": products, "filter": products[0].filter}
    return time_loop(inputs, state, lengths, type=node.type, **attrs)


def _product(node: Node, weight: Node, bias: Array, fixed: FixedValues) -> Product | None:
    count, bits = len(REVERSED[node.attrs["direction"]]), node.attrs["state_bits"]
    if not bits:
        values, scale = fixed.value(weight), np.ones(1, FLOAT)
        encodings, zero = None, np.zeros(count * values.shape[1], FLOAT)
    elif (of_weight := encoding_of(weight)) and of_weight.signed:
        values, scale, shift = (fixed.of_rank(part, 2) for part in weight.inputs)
        encodings = Encoding(bits), of_weight
        is_exact = has_sums_below(sum_limit(encodings), values, encodings)
        if shift.any() or scale.shape[1] > 1 or not is_exact:
            return None
        zero = np.full(count * values.shape[1], encodings[0].middle, encodings[0].dtype)
    else:
        return None
    scale, bias = (np.resize(each, len(values)).reshape(count, -1) for each in (scale, bias))
    return Product(Filter(values, zero, encodings, axis=1, groups=count), scale, bias)
