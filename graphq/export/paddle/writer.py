"""A graph as an inference program that stock Paddle runs, in PIR or in the legacy format."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from graphq.errors import GraphqError
from graphq.export.activations import finer_scales, is_per_tensor_rounding, is_rounding
from graphq.export.paddle import onednn
from graphq.export.paddle.legacy import to_legacy
from graphq.export.paddle.zero_points import has_int8_kernel, without_zero_points
from graphq.export.wide_layers import with_wide_layers_in_float
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters.views import is_quantized_weight, permuted
from graphq.frontends.paddle.emitting.functions import FUNCTIONS, Tensor
from graphq.frontends.paddle.emitting.interpreter import Interpreter
from graphq.frontends.paddle.saved.parameters import parameter_bytes
from graphq.frontends.paddle.saved.source import parameter_values
from graphq.ir import DOUBLE, FLOAT, Array, Encoding, Graph, Node, ops
from graphq.ir.ops.spellings import has_run_time_padding, padded_apart
from graphq.ir.ops.whole_layers import with_whole_layers

_OTHER_FORMAT = {".json": ".pdmodel", ".pdmodel": ".json"}
_LEVELS = Encoding(signed=True)
"""Of the legacy quantize and dequantize ops, whose scale is the value of the highest."""


def export_program(
    graph: Graph,
    path: str | os.PathLike[str],
    output_names: Sequence[str],
    *,
    sources: Collection[Path] = (),
    overwrite: bool = False,
) -> dict[Path, bytes]:
    """What to write for ``path``, a .json or a .pdmodel: the parameters, then the program."""
    path = Path(path)
    legacy = path.suffix.lower() == ".pdmodel"
    graph = with_whole_layers(with_wide_layers_in_float(graph))
    graph = graph.rebuild(lambda _, x: padded_apart(x, legacy) if has_run_time_padding(x) else x)
    graph = _without_mirrored_products(without_zero_points(graph)) if legacy else graph
    program = paddle.pir.Program()
    with pir.building(program):
        inputs = [pir.data(node.attrs["name"], node.type) for node in graph.inputs]
        builder = (_LegacyBuilder if legacy else _Builder)(graph, inputs)
        stored = dict.fromkeys(filter(builder.is_written_by_its_users, graph.nodes))
        for index, (name, value) in enumerate(zip(output_names, builder.run(stored), strict=True)):
            paddle._C_ops.fetch(value, name, index)
        _drop_dead_ops(program.global_block())
        onednn.plain_products(program.global_block())
        if not legacy:
            onednn.plain_yields(program.global_block())
            onednn.keep_shared_values(program)
        if not parameter_values(program):  # the predictor refuses a program with none
            builder.parameter(np.zeros(1, FLOAT))
    parameters = {name: builder.parameters[name] for name in parameter_values(program)}
    if legacy:
        data, parameters = to_legacy(program, parameters)
    else:
        data = pir.to_json(program)
    files = {path.with_suffix(".pdiparams"): b"".join(parameter_bytes(parameters)), path: data}
    if not overwrite:
        _check_targets(path, files, sources)
    return files


def _without_mirrored_products(graph: Graph) -> Graph:
    """The predictor's passes crash on two matmuls that read the same two variables."""
    seen: set[frozenset[Node]] = set()

    def distinct(_: Node, node: Node) -> Node:
        if node.op is not ops.matmul:
            return node
        if frozenset(node.inputs) in seen:
            return node.with_inputs(-node.inputs[0], -node.inputs[1])
        seen.add(frozenset(node.inputs))
        return node

    return graph.rebuild(distinct)


def _check_targets(path: Path, files: dict[Path, bytes], sources: Collection[Path]) -> None:
    fix = "choose another name, or pass overwrite=True"
    for target in filter(Path.exists, files):
        if any(source.exists() and target.samefile(source) for source in sources):
            raise GraphqError(f"{target} is part of the model that this one was made from; {fix}.")
    other, shared = path.with_suffix(_OTHER_FORMAT[path.suffix.lower()]), next(iter(files))
    if other.is_file() and shared.is_file() and shared.read_bytes() != files[shared]:
        raise GraphqError(f"Writing {path} would replace the parameters of {other}; {fix}.")


def _drop_dead_ops(block: Any) -> None:
    for op in reversed(block.ops):
        kept = op.name() in ("pd_op.data", "pd_op.fetch") or op.name().endswith("_")
        if not kept and not op.num_regions() and all(x.use_empty() for x in op.results()):
            op.erase()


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


class _Builder(Interpreter):
    """Writes each op in the form that Paddle's own exports have, which its passes look for.

    PIR's ``dequantize_linear`` computes the wrong function, so int8 is spelled out in arithmetic.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        super().__init__(graph, inputs)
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
        if (equal := onednn.respelled(node, isinstance(self, _LegacyBuilder))) is not node:
            return self.computed_as(equal, node, operands)
        if node.op in ops.WEIGHT_OPS:
            return self._typed(node, self._weight_op(node))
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
        if zero.any():
            w = w - self.parameter(zero.astype(FLOAT), user.layer, "b")
        return w * self.parameter(step, user.layer)

    def activation(self, node: Node) -> Tensor | None:
        """``dequantize(quantize(x))``, or None to have the two written apart."""
        quantized = node.inputs[0]
        if not is_per_tensor_rounding(node):
            return None
        x, step, zero = quantized.inputs
        encoding, middle = Encoding.of_dtype(zero.dtype), zero.value.item()
        levels = paddle.round(self._done[x] / self._done[step])
        levels = paddle.clip(levels, encoding.low - middle, encoding.high - middle)
        shift = float(middle - node.inputs[2].value.item())
        return paddle.scale(levels, node.inputs[1].value.item(), shift, bias_after_scale=False)


class _LegacyBuilder(_Builder):
    """With symmetric quantize and dequantize ops that the predictor turns into int8 kernels."""

    def compute(self, node: Node, operands: list[Tensor]) -> Tensor:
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
        top: int = _LEVELS.high,
    ) -> Tensor:
        """The int8 kernels read only ``largest``. Without them, the op rounds to ``top`` steps."""
        scale = self.parameter(largest.astype(FLOAT).reshape(-1), layer or "scale")
        zero = self.parameter(np.zeros(largest.size, FLOAT), layer or "zero_point", "b")
        levels = _LEVELS.bits, -top - 1, top
        return op(x, scale, zero, scale, scale, axis, *levels, 0, True, False)[0]

    def operand(self, node: Node) -> Tensor:
        """The predictor wants a pair of its own in front of each op."""
        x = node.inputs[0]
        if not (is_per_tensor_rounding(x) and has_int8_kernel(node)):
            return self._done[x]
        _, step, zero = x.inputs
        encoding, middle = Encoding.of_dtype(zero.dtype), zero.value.item()
        top = max(middle - encoding.low - 1, encoding.high - middle)
        largest = step.value * top
        levels = self._linear_op(paddle._C_ops.quantize_linear, self._done[x], largest, -1, top=top)
        return self._linear_op(paddle._C_ops.dequantize_linear, levels, largest, -1, top=top)

    def activation(self, node: Node) -> Tensor:
        """Other readers get the float tensor."""
        quantized = node.inputs[0]
        if not is_per_tensor_rounding(node):
            raise finer_scales(self.graph, node, "Paddle's int8 kernels do not take")
        ratio = node.inputs[1].value.item() / quantized.inputs[1].value.item()
        x = self._done[quantized.inputs[0]]
        return x if ratio == 1 else paddle.scale(x, ratio)

    def weight(self, weight: Node, user: Node) -> Tensor:
        if weight.is_const:
            return super().weight(weight, user)
        levels, step, zero = (x.value for x in weight.inputs)
        along = [len(levels), *[1] * (levels.ndim - 1)]
        fits = all(n in (1, m) for n, m in zip(step.shape, along, strict=False))
        if zero.any() or levels.dtype != _LEVELS.dtype or not fits or not has_int8_kernel(user):
            return super().weight(weight, user)
        stored = paddle.cast(self.parameter(levels, user.layer), "float32")
        largest = np.broadcast_to(step, along) * _LEVELS.high
        return self._linear_op(paddle._C_ops.dequantize_linear, stored, largest, 0, user.layer)
