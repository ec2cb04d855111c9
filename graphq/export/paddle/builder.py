"""A graph in the PIR ops that Paddle's own exports have."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from graphq.errors import GraphqError
from graphq.export.activations import is_per_tensor_rounding, is_rounding
from graphq.export.paddle import onednn
from graphq.frontends.converting.views import is_quantized_weight, permuted
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters.windows import paddles_padding
from graphq.frontends.paddle.emitting.functions import FUNCTIONS, Tensor
from graphq.frontends.paddle.emitting.interpreter import Interpreter
from graphq.ir import ACTIVATION, DOUBLE, FLOAT, Array, Encoding, Graph, Node, ops

LEVELS = Encoding(signed=True)
"""Of Paddle's quantize and dequantize ops, whose scale is the value of the highest."""


def _number(node: Node) -> float | None:
    """The value of a float constant that holds one."""
    single = node.is_const and node.dtype == FLOAT and node.value.size == 1
    return float(node.value.item()) if single else None


def _is_fixed_norm(node: Node) -> bool:
    is_norm = node.op is ops.batch_norm and node.dtype == FLOAT
    return is_norm and all(x.is_const for x in node.inputs[1:])


def _with_number(node: Node, op: Any) -> tuple[Node, float] | None:
    """The operands of ``x op number``."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.op is op else ():
        if (number := _number(other)) is not None and x.shape == node.shape:
            return x, number
    return None


def symmetric_rounding(node: Node) -> tuple[Node, Array, int] | None:
    """The operand, the scale and the ``round_type`` of a rounding that is one of Paddle's ops."""
    if not is_per_tensor_rounding(node):
        return None
    x, step, zero = node.inputs[0].inputs
    same = (step.value, zero.value) == (node.inputs[1].value, node.inputs[2].value)
    if not same or zero.dtype != ACTIVATION.dtype or zero.value != ACTIVATION.middle:
        return None
    largest = (step.value * LEVELS.high).astype(FLOAT).reshape(1)
    floor = _with_number(x, ops.maximum)
    return (floor[0], largest, 1) if floor and floor[1] == -largest[0] else (x, largest, 0)


def weight_axis(weight: Node) -> int | None:
    """The axis of the scales, for a quantized weight that Paddle's ops can hold."""
    levels, step, zero = (x.value for x in weight.inputs)
    axes = [axis for axis, size in enumerate(step.shape) if size != 1]
    fits = not zero.any() and levels.dtype == LEVELS.dtype and axes in ([], [0], [1])
    return sum(axes) if fits else None


def largest_weights(weight: Node, axis: int) -> Array:
    step = np.broadcast_to(weight.inputs[1].value.reshape(-1), weight.inputs[0].value.shape[axis])
    return np.asarray(step * LEVELS.high, FLOAT)


class Builder(Interpreter):
    """Writes each op in the form that Paddle's own exports have, which its passes look for.

    PIR's ``dequantize_linear`` computes the wrong function, so int8 is spelled out in arithmetic.
    Scales that are ``trained`` go in the fake-quantization ops, where a reader finds them again.
    """

    is_legacy = False

    def __init__(self, graph: Graph, inputs: Sequence[Tensor], trained: bool) -> None:
        super().__init__(graph, inputs)
        self.trained = trained
        self.parameters: dict[str, Array] = {}
        self._done: dict[Node, Tensor] = dict(self.inputs)
        self._taken = {node.attrs["name"] for node in graph.inputs}

    def parameter(self, array: Array, layer: str = "", role: str = "w") -> Tensor:
        """Named as Paddle would, so that the layer's name survives another import."""
        stem = re.sub(r"[^\w.]", "_", layer, flags=re.ASCII) or "constant"
        count = len(self.parameters) if f"{stem}.{role}_0" in self._taken else 0
        self._taken.add(name := f"{stem}.{role}_{count}")
        self.parameters[name] = array
        return pir.parameter(name, array)

    def is_written_by_its_users(self, node: Node) -> bool:
        def writes(user: Node) -> bool:
            is_weight = user.op in ops.WEIGHT_OPS and (node.is_const or node is user.inputs[1])
            return (_is_fixed_norm(user) or is_weight) and node is not user.inputs[0]

        stored = node.is_const or is_quantized_weight(node)
        return (
            stored and node not in self.graph.outputs and all(map(writes, self.graph.users(node)))
        )

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
        self._done[node] = result = self._built(node, operands)
        return result

    def values(self, nodes: Sequence[Node], given: Any) -> list[Tensor]:
        self._done.update(given)
        return super().values(nodes, given)

    def _built(self, node: Node, operands: list[Tensor]) -> Tensor:
        if node.is_const:
            return self._constant(node)
        if node.dtype == DOUBLE and node.op in (ops.absolute, ops.sqrt, ops.tanh):
            raise GraphqError(
                f"Paddle's predictor computes a wrong {node.op.name} of float64, as in {node!r}; "
                "cast its operand to float32 in the model, or use graphq.save."
            )
        if (equal := onednn.respelled(node, self.is_legacy)) is not node:
            return self.computed_as(equal, node, operands)
        if node.op in ops.WEIGHT_OPS:
            return self._typed(node, self._weight_op(node))
        if padding := paddles_padding(node):
            attrs = {**node.attrs, "padding": padding}
            return self._typed(node, FUNCTIONS[node.op.name](*operands, **attrs))
        if _is_fixed_norm(node):
            return self._batch_norm(node)
        if is_rounding(node):
            simulated = self.activation(node)
            if simulated is not None:
                return simulated
        if shifted := _with_number(node, ops.add):
            x, factor = _with_number(shifted[0], ops.mul) or (shifted[0], 1.0)
            return self.affine(self._done[x], factor, shifted[1])
        if scaled := _with_number(node, ops.mul):
            return paddle.scale(self._done[scaled[0]], scaled[1])
        return super().compute(node, operands)

    def _constant(self, node: Node) -> Tensor:
        is_single = node.dtype.itemsize != 1 and node.dtype != DOUBLE  # as the op's attribute is
        if node.value.size == 1 and is_single and abs(node.value.item()) < 2**24:
            return paddle.full(list(node.shape), node.value.item(), node.dtype.name)
        users = self.graph.users(node) if node in self.graph.network else []
        return self.parameter(node.value, users[0].layer if users else "")

    def _weight_op(self, node: Node) -> Tensor:
        _, weight, bias = node.inputs
        stored = weight.is_const or is_quantized_weight(weight)
        transposed = node.op is ops.linear and stored
        w = self._done[weight]
        if stored:
            w = self.weight(permuted(weight, (1, 0)) if transposed else weight, node)
        b = self._done[bias]
        if bias.is_const:
            b = self.parameter(self.bias(node), node.layer, "b") if bias.value.any() else None
        if not transposed:
            return FUNCTIONS[node.op.name](self.operand(node), w, b, **self._attrs(node))
        y = paddle.matmul(self.operand(node), w)
        return y if b is None else y + b

    def _batch_norm(self, node: Node) -> Tensor:
        x, scale, shift = node.inputs
        arrays = (np.zeros_like(scale.value), np.ones_like(scale.value), scale.value, shift.value)
        tensors = [self.parameter(array, node.layer) for array in arrays]
        return paddle._C_ops.batch_norm(
            self._done[x], *tensors, True, 0.9, 0.0, "NCHW", True, False
        )[0]

    def bias(self, node: Node) -> Array:
        """Stored in the shape that it is added in, which saves a reshape."""
        shape = [-1] if node.op is ops.linear else [1, -1, *[1] * (node.rank - 2)]
        return node.inputs[2].value.reshape(shape)

    def affine(self, x: Tensor, factor: float, shift: float) -> Tensor:
        return paddle.scale(x, factor, shift)

    def operand(self, node: Node) -> Tensor:
        """The data that a weight op reads."""
        return self._done[node.inputs[0]]

    def weight(self, weight: Node, user: Node) -> Tensor:
        if weight.is_const:
            return self.parameter(weight.value, user.layer)
        levels, step, zero = (x.value for x in weight.inputs)
        w = paddle.cast(self.parameter(levels, user.layer), "float32")
        if self.trained and (axis := weight_axis(weight)) is not None:
            largest = self.parameter(largest_weights(weight, axis), user.layer)
            return paddle._C_ops.fake_channel_wise_dequantize_max_abs(
                w, [largest], [LEVELS.bits], axis, 1
            )
        if zero.any():
            w = w - self.parameter(zero.astype(FLOAT), user.layer, "b")
        return w * self.parameter(step, user.layer)

    def factor(self, step: Node) -> Tensor:
        return self._done[step]

    def activation(self, node: Node) -> Tensor | None:
        """``dequantize(quantize(x))``, or None to have the two written apart."""
        quantized = node.inputs[0]
        if not is_per_tensor_rounding(node):
            return None
        if self.trained and (found := symmetric_rounding(node)):
            source, largest, round_type = found
            return paddle._C_ops.fake_quantize_dequantize_moving_average_abs_max(
                self._done[source],
                self.parameter(largest, "scale"),
                *(None, None, 0.9, LEVELS.bits, True, round_type),
            )[0]
        x, step, zero = quantized.inputs
        encoding, middle = Encoding.of_dtype(zero.dtype), zero.value.item()
        levels = paddle.round(self._done[x] / self.factor(step))
        levels = paddle.clip(levels, encoding.low - middle, encoding.high - middle)
        shift = float(middle - node.inputs[2].value.item())
        return paddle.scale(levels, node.inputs[1].value.item(), shift, bias_after_scale=False)
