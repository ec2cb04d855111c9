"""A graph in PIR ops that have legacy equals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from graphq.export.activations import finer_scales, is_per_tensor_rounding
from graphq.export.paddle.builder import (
    LEVELS,
    Builder,
    largest_weights,
    symmetric_rounding,
    weight_axis,
)
from graphq.export.paddle.int8_kernels import has_int8_kernel
from graphq.export.paddle.legacy import FIRST_VERSION
from graphq.export.paddle.legacy_hosts import Placeholders
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.emitting.functions import Tensor
from graphq.frontends.paddle.emitting.selection import multiclass_nms
from graphq.frontends.paddle.host import LegacyOps, PaddleCall
from graphq.ir import FLOAT, Array, Encoding, Graph, Node, TensorType, ops


class LegacyBuilder(Builder):
    """With symmetric quantize and dequantize ops that the predictor turns into int8 kernels."""

    is_legacy = True

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], trained: bool) -> None:
        super().__init__(graph, inputs, trained)
        self.hosts = Placeholders()

    def spliced(
        self, call: PaddleCall, operands: list[Tensor], types: Sequence[TensorType]
    ) -> list[Tensor]:
        if isinstance(call, LegacyOps):
            return self.hosts.add(call, operands, types)
        return super().spliced(call, operands, types)

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        if node.op is ops.multiclass_nms and node.attrs["marks_none"]:
            rows = multiclass_nms(*operands, **{**node.attrs, "marks_none": False})[0]
            rows.get_defining_op().set_bool_attr(FIRST_VERSION, True)
            self.note_axes(shape := node.attrs["results"][0].shape, rows)
            pir.set_shape(rows, shape)
            return [rows]
        result = super().compute(node, operands)
        if node.op in (ops.mean, ops.avg_pool, ops.adaptive_avg_pool):
            self._done[node] = result = self.affine(result, 1.0, 0.0)
        return result

    def affine(self, x: Tensor, factor: float, shift: float) -> Tensor:
        """The predictor carries a range back through a shift or an average as if neither changed
        it, and then clips. It carries none through a subtraction."""
        if not any(node.op is ops.quantize for node in self.graph.nodes):
            return x if (factor, shift) == (1, 0) else super().affine(x, factor, shift)
        scaled = x if factor == 1 else paddle.scale(x, factor)
        return scaled - self.parameter(np.array([-shift], FLOAT), role="b")

    def bias(self, node: Node) -> Array:
        return node.inputs[2].value

    def _linear_op(
        self,
        op: Any,
        x: Tensor,
        largest: Array,
        axis: int,
        layer: str = "",
        top: int = LEVELS.high,
        round_type: int = 0,
    ) -> Tensor:
        """The int8 kernels read only ``largest``. Without them, the op rounds to ``top`` steps."""
        scale = self.parameter(largest.astype(FLOAT).reshape(-1), layer or "scale")
        zero = self.parameter(np.zeros(largest.size, FLOAT), layer or "zero_point", "b")
        levels = LEVELS.bits, -top - 1, top
        return op(x, scale, zero, scale, scale, axis, *levels, round_type, True, False)[0]

    def _pair(self, x: Tensor, largest: Array, round_type: int, top: int = LEVELS.high) -> Tensor:
        for op in (paddle._C_ops.quantize_linear, paddle._C_ops.dequantize_linear):
            x = self._linear_op(op, x, largest, -1, top=top, round_type=round_type)
        return x

    def operand(self, node: Node) -> Tensor:
        """The predictor wants a pair of its own in front of each op."""
        x = node.inputs[0]
        if not (is_per_tensor_rounding(x) and has_int8_kernel(node)):
            return self._done[x]
        if self.trained and (found := symmetric_rounding(x)):
            return self._pair(self._done[found[0]], *found[1:])
        (source, own, _), (_, step, zero) = x.inputs[0].inputs, x.inputs
        encoding, middle = Encoding.of_dtype(zero.dtype), zero.value.item()
        top = max(middle - encoding.low - 1, encoding.high - middle)
        ratio, data = step.value.item() / own.value.item(), self._done[source]
        return self._pair(
            data if ratio == 1 else paddle.scale(data, ratio), step.value * top, 0, top
        )

    def activation(self, node: Node) -> Tensor | None:
        if self.trained and (found := symmetric_rounding(node)):
            return self._pair(self._done[found[0]], *found[1:])
        if not (self.trained or is_per_tensor_rounding(node)):
            raise finer_scales(self.graph, node, "Paddle's int8 kernels do not take")
        return super().activation(node) if is_per_tensor_rounding(node) else self._in_float(node)

    def factor(self, step: Node) -> Tensor:
        """oneDNN fails on a tensor of no axes."""
        if step.rank:
            return self._done[step]
        if step.is_const:
            return self.parameter(step.value.reshape(1), "scale")
        return paddle.unsqueeze(self._done[step], 0)

    def _in_float(self, node: Node) -> Tensor | None:
        """With scales that are worked out as it runs. oneDNN misreads a tensor of bytes."""
        (x, step, zero), (_, back, other) = node.inputs[0].inputs, node.inputs
        if not (zero.is_const and other.is_const and np.array_equal(zero.value, other.value)):
            return None
        if zero.value.size != 1:
            return None
        encoding, middle = Encoding.of_dtype(zero.dtype), zero.value.item()
        levels = paddle.round(self._done[x] / self.factor(step))
        return paddle.clip(levels, encoding.low - middle, encoding.high - middle) * self.factor(
            back
        )

    def weight(self, weight: Node, user: Node) -> Tensor:
        axis = None if weight.is_const else weight_axis(weight)
        if axis is None or not (self.trained or (has_int8_kernel(user) and axis == 0)):
            return super().weight(weight, user)
        stored = paddle.cast(self.parameter(weight.inputs[0].value, user.layer), "float32")
        largest = largest_weights(weight, axis)
        return self._linear_op(paddle._C_ops.dequantize_linear, stored, largest, axis, user.layer)
