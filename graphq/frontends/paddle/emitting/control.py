"""Loops and branches as the ``while`` and ``if`` of a program that Paddle is building."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base.libpaddle.pir import build_if_op, build_while_op, cf_yield

from graphq.errors import GraphqError
from graphq.frontends.paddle import pir
from graphq.ir import Node, const, ops
from graphq.ir.blocks import Flows
from graphq.ir.size import symbols

if TYPE_CHECKING:
    from graphq.frontends.paddle.emitting.interpreter import Interpreter

Tensor = Any


def built_flow(emitter: Interpreter, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
    flow, types = Flows()[node], node.attrs["results"]
    condition, *initial = operands[: len(flow.starts)]
    reads = dict(zip(flow.reads, operands[len(flow.starts) :], strict=True))
    if node.op is ops.branch:
        op = build_if_op(condition)
        for block, way in zip((op.true_block, op.false_block), flow.blocks, strict=True):
            with block(), emitter.nested():
                cf_yield(list(map(_typed, emitter.values(way.results, reads), types)))
        op.update_output()
        return _results(op.results()[0].get_defining_op())

    # A stack is one more part of the state, which each pass makes longer. It starts with a spare
    # row, as oneDNN fails on an empty tensor.
    [body], count, state = flow.blocks, len(initial), node.attrs["state"]
    for x in body.results[1 + count :]:
        if any(symbols(size) & flow.symbols for size in x.shape):
            raise GraphqError(f"A Paddle program cannot stack {x!r}, whose size a loop decides.")
        initial += emitter.values([ops.expand(const(0, x.dtype), shape=(1, *x.shape))], {})
    op = build_while_op(
        _unshared(condition, next(emitter.loops)), list(map(_typed, initial, types))
    )
    with op.body() as block, emitter.nested():
        arguments = block.args()
        for type_, tensor in zip(state, arguments, strict=False):
            emitter.note_axes(type_.shape, tensor)
        given = reads | {x: arguments[x.attrs["index"]] for x in flow.carried}
        again, *following = emitter.values(body.results, given)
        for at in range(count, len(types)):
            following[at] = paddle.concat([arguments[at], paddle.unsqueeze(following[at], 0)])
        cf_yield([again, *map(_typed, following, types)])
    results = _results(op.as_operation())
    return [*results[:count], *map(_without_first, results[count:])]


def _without_first(x: Tensor) -> Tensor:
    return paddle.gather(
        x, paddle.arange(1, paddle.cast(paddle.shape(x)[0], "int64"), dtype="int64")
    )


def _unshared(condition: Tensor, number: int) -> Tensor:
    """A loop overwrites its condition. This copy differs from any other, so no pass merges them."""
    base = paddle.full([], number, "int64")
    return paddle.less_than(base, paddle.add(paddle.cast(condition, "int64"), base))


def _results(op: Any) -> list[Tensor]:
    """The predictor loads only the parameters that lie outside all blocks."""
    for inner in list(pir.nested(op)):
        if inner.name() == "builtin.parameter":
            inner.move_before(op)
    return list(op.results())


def _typed(x: Tensor, type_: Any) -> Tensor:
    """A copy that declares the sizes of all the values that may stand in its place."""
    pir.set_shape(copy := paddle.assign(x), type_.shape)
    return copy
