"""A legacy program in PIR, meaning what it means to Paddle's predictor.

Paddle's translator knows only the way that its latest version writes each op, and misreads older
ways without a word. So each op is first put in the latest way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.base import core
from paddle.base.proto.framework_pb2 import ProgramDesc

from graphq.frontends.paddle import pir
from graphq.frontends.paddle.child import apart

_ARITHMETIC = "add sub mul div max min mod floordiv pow"
_COMPARISONS = "equal not_equal less_than less_equal greater_than greater_equal"
_REDUCTIONS = "sum mean max min amax amin prod any all"


def translation(data: bytes, stored: Sequence[str] = ()) -> bytes:
    """A legacy program's JSON, or a ``Failure``. The inputs that are ``stored`` are parameters."""
    return apart(_translated, data, stored)


def _translated(data: bytes, stored: Sequence[str]) -> bytes:
    first = (source := ProgramDesc.FromString(data)).blocks[0]
    for var in first.vars:
        var.persistable |= var.name in stored
    for op in list(first.ops):
        if op.type == "feed" and op.outputs[0].arguments[0] in stored:
            first.ops.remove(op)
    program = core.ProgramDesc(source.SerializeToString())
    for block in map(program.block, range(program.num_blocks())):
        for index in reversed(range(block.op_size())):  # an update may insert an op at its index
            op = block.op(index)
            op.check_attrs()  # gives each omitted attribute its default
            added = _one_rank_in_lists(op, _Position(block, index))
            if op.type() in _UPDATES:
                _UPDATES[op.type()](op, _Position(block, index + added))
    return pir.to_json(paddle.pir.translate_to_pir(program))


@dataclass(frozen=True)
class _Position:
    """Where an op stands."""

    block: Any
    index: int

    def variable(self, names: Sequence[str]) -> Any:
        return self.block.find_var_recursive(names[0].encode())

    def insert(self, like: Any, shape: Sequence[int], kind: str, /, **attrs: Any) -> Any:
        """A new op in front, whose result has the dtype of the variable ``like``."""
        result = self.block.var(f"graphq_{self.block.id}_{self.block.op_size()}".encode())
        result.set_type(like.type())
        result.set_dtype(like.dtype())
        result.set_shape(list(shape))
        op = self.block._insert_op(self.index)
        op.set_type(kind)
        op.set_output("Out", [result.name()])
        _set(op, **attrs)
        return op


def _set(op: Any, **attrs: Any) -> None:
    for name, value in attrs.items():
        op._set_attr(name, value)


def _given(op: Any, slot: str) -> list[str]:
    return list(op.inputs().get(slot, []))


def _becomes(op: Any, kind: str, **attrs: Any) -> None:
    op.set_type(kind)
    _set(op, **attrs)
    op.check_attrs()


def _one_rank_in_lists(op: Any, at: _Position) -> int:
    """A list of sizes may mix scalars with tensors of one element. The count of ops added."""
    count = at.block.op_size()
    for slot, names in op.inputs().items():
        members = [at.variable([name]) for name in names] if "tensor" in slot.lower() else []
        if {len(x.shape()) for x in members} == {0, 1}:
            for index, x in enumerate(members):
                if not x.shape():
                    reshape = at.insert(x, [1], "reshape2", shape=[1])
                    reshape.set_input("X", [x.name()])
                    names[index] = reshape.output("Out")[0]
            op.set_input(slot, names)
    return int(at.block.op_size() - count)


def _reduction(op: Any, at: _Position) -> None:
    """``reduce_all`` overrides the axes, where now no axes stand for all. A scalar result was
    declared with one axis."""
    if op.attr("reduce_all"):
        op._set_int32s_attr("axis" if op.type() == "logsumexp" else "dim", [])
    if len(at.variable(op.output("Out")).shape()) == 1:
        op.infer_shape(at.block)


def _resize(op: Any, _: _Position) -> None:
    """The first versions have one scale for both axes."""
    scale = op.attr("scale")
    op.set_type(f"{op.type()}_v2")
    op.remove_attr("scale")
    op._set_float32s_attr("scale", [scale] * 2 if scale > 0 else [])


def _broadcast(op: Any, at: _Position) -> None:
    """``axis`` is where the operand of lower rank, be it either, starts in the other. Axes of size
    one may reach past the other's end."""
    operands = {slot: at.variable(op.input(slot)) for slot in "XY"}
    slot, other = sorted(operands, key=lambda slot: len(operands[slot].shape()))
    shape, axis = operands[slot].shape(), op.attr("axis")
    rank = len(operands[other].shape()) - axis
    _set(op, axis=-1)
    if axis < 0 or rank == len(shape):
        return
    kept, ones = shape[:rank], [1] * (rank - len(shape))
    reshape = at.insert(operands[slot], [*kept, *ones], "reshape2")
    reshape._set_int32s_attr("shape", [0] * len(kept) + ones)
    reshape.set_input("X", op.input(slot))
    op.set_input(slot, reshape.output("Out"))


def _constant(op: Any, at: _Position) -> None:
    """``str_value`` overrides ``value``, a float32, which rounds a large integer."""
    text, result = op.attr("str_value") if op.has_attr("str_value") else "", op.output("Out")
    if not text or _given(op, "ValueTensor"):
        return
    exact, like = float(text), at.variable(result)
    _set(op, value=exact)
    is_integer = like.dtype() in (core.VarDesc.VarType.INT32, core.VarDesc.VarType.INT64)
    if is_integer and float(np.float32(exact)) != exact:
        source = at.insert(like, [1], "assign_value", dtype=int(like.dtype()))
        source._set_int32s_attr("shape", [1])
        source._set_int64s_attr("int64_values", [min(int(exact), np.iinfo(np.int64).max)])
        op.set_input("ValueTensor", source.output("Out"))


def _flatten(op: Any, at: _Position) -> None:
    """It makes a matrix, whose rows are the axes before ``axis``."""
    x, axis = at.variable(op.input("X")), op.attr("axis")
    if axis in (0, len(x.shape())):
        _becomes(op, "reshape2", shape=[-1, 1] if axis else [1, -1])
        return
    rows, columns = x.shape()[:axis], x.shape()[axis:]
    shape = [*rows, -1 if -1 in columns else math.prod(columns)]
    first = at.insert(x, shape, "flatten_contiguous_range", start_axis=axis, stop_axis=-1)
    first.set_input("X", op.input("X"))
    op.set_input("X", first.output("Out"))
    _becomes(op, "flatten_contiguous_range", start_axis=0, stop_axis=axis - 1)


def _strided_slice(op: Any, at: _Position) -> None:
    """It drops the axes in ``decrease_axis``, though never the last that is left."""
    rank = len(at.variable(op.input("Input")).shape())
    if not (dropped := op.attr("decrease_axis")[: rank - 1]):
        return
    shape = [1 if axis in dropped else -1 for axis in range(rank)]
    whole = at.insert(at.variable(op.output("Out")), shape, op.type())
    result = whole.output("Out")
    whole.copy_from(op)
    whole.set_output("Out", result)
    _only_input(op, result)
    _becomes(op, "squeeze2", axes=dropped)


def _expand(op: Any, _: _Position) -> None:
    op.set_input("RepeatTimes", _given(op, "ExpandTimes"))
    op.set_input("repeat_times_tensor", _given(op, "expand_times_tensor"))
    _becomes(op, "tile", repeat_times=op.attr("expand_times"))


def _fully_connected(op: Any, at: _Position) -> None:
    """What the predictor's passes make of a product, its bias and a ReLU."""
    if op.attr("padding_weights") or op.attr("activation_type") not in ("", "relu"):
        return
    x, axes = at.variable(op.input("Input")), op.attr("in_num_col_dims")
    shape = [*x.shape()[:axes], at.variable(op.input("W")).shape()[-1]]
    last = at.insert(x, shape, "mul", x_num_col_dims=axes, y_num_col_dims=1)
    last.set_input("X", op.input("Input"))
    last.set_input("Y", op.input("W"))
    if bias := _given(op, "Bias"):
        product = last.output("Out")
        last = _Position(at.block, at.index + 1).insert(x, shape, "elementwise_add", axis=-1)
        last.set_input("X", product)
        last.set_input("Y", bias)
    kind = op.attr("activation_type") or "assign"
    for name in op.attr_names():
        op.remove_attr(name)
    _only_input(op, last.output("Out"))
    _becomes(op, kind)


def _only_input(op: Any, names: Sequence[str]) -> None:
    for slot in op.input_names():
        op.remove_input(slot)
    op.set_input("X", names)


def _power(op: Any, _: _Position) -> None:
    if exponent := _given(op, "FactorTensor"):
        op.set_input("Y", exponent)
        _becomes(op, "elementwise_pow")


def _recurrent(op: Any, at: _Position) -> None:
    """The translator fills a state for dropout, in the shape that is declared for it."""
    if state := op.outputs().get("DropoutState"):
        at.variable(state).set_shape([1])


_UPDATES: dict[str, Callable[[Any, _Position], None]] = {
    **{f"elementwise_{name}": _broadcast for name in _ARITHMETIC.split()},
    **dict.fromkeys(_COMPARISONS.split(), _broadcast),
    **{f"reduce_{name}": _reduction for name in _REDUCTIONS.split()},
    **dict.fromkeys(("frobenius_norm", "logsumexp"), _reduction),
    **dict.fromkeys(("nearest_interp", "bilinear_interp"), _resize),
    "crop": lambda op, _: None if _given(op, "Y") else _becomes(op, "crop_tensor"),
    "expand": _expand,
    "fc": _fully_connected,
    "fill_constant": _constant,
    "flatten2": _flatten,
    "pow": _power,
    "strided_slice": _strided_slice,
    "reshape": lambda op, _: _becomes(op, "reshape2"),
    "rnn": _recurrent,
    "top_k": lambda op, _: _becomes(op, "top_k_v2"),
    "transpose": lambda op, _: _becomes(op, "transpose2"),
}
