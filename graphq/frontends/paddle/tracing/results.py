"""The types of a host op's results.

What a program declares is often wrong: a shape rule is missing, a scalar has one axis, or the sizes
are those of another input. So the op is tried on made-up operands.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from graphq.errors import GraphqError
from graphq.frontends.converting.stand_ins import made_up, stand_in
from graphq.frontends.paddle.child import apart
from graphq.frontends.paddle.host import PaddleCall
from graphq.ir import Array, Dim, Node, TensorType, symbol
from graphq.ir.size import evaluate, symbols

_SAME_SHAPE = {
    *("acos", "acosh", "argsort", "asin", "asinh", "atan", "atanh", "cast", "cosh", "cumprod"),
    *("digamma", "erfinv", "isfinite", "isinf", "isnan", "lgamma", "logit", "lrn", "pow", "scale"),
    *("set_value", "set_value_with_tensor", "sinh", "stanh", "tan", "thresholded_relu", "trunc"),
}
_SECONDS = 20  # a loop may never end on made-up values
_USUAL, _LARGER = {True: 1, False: 64}, {True: 1, False: 32}  # for a batch, and for other sizes


class ResultTypes:
    """``known`` holds sizes that the model is known to take. Each trial has its own of all."""

    def __init__(self, inputs: Sequence[Node], known: Mapping[str, int]) -> None:
        free = [(n, not i) for x in inputs for i, size in enumerate(x.shape) for n in symbols(size)]
        usual = {name: known.get(name, _USUAL[is_batch]) for name, is_batch in free}
        larger = {name: usual[name] + _LARGER[is_batch] for name, is_batch in free}
        self._trials = [usual, larger] if free else [usual]
        self._names = (f"found{count}" for count in itertools.count())

    def of(
        self,
        call: PaddleCall,
        operands: Sequence[Node],
        declared: Sequence[TensorType],
        is_trusted: bool = False,
    ) -> list[TensorType]:
        """``declared`` has -1 for each size that it leaves open."""
        runs = [] if is_trusted else [(n, _tried(call, operands, n)) for n in self._trials]
        types = []
        for index, tensor in enumerate(declared):
            seen = [(sizes, found[index]) for sizes, found in runs if found]
            tensor = _agreed(tensor, [found for _, found in seen])
            if call.name.removesuffix("_v2") in _SAME_SHAPE and tensor.rank == operands[0].rank:
                shape = operands[0].shape
            else:
                shape = tuple(self._size(n, i, seen) for i, n in enumerate(tensor.shape))
            types.append(TensorType(tensor.dtype, shape))
        return types

    def _size(self, size: Dim, axis: int, seen: list[tuple[dict[str, int], TensorType]]) -> Dim:
        if size != -1:
            return size
        name = next(self._names)
        for sizes, found in seen:
            sizes[name] = max(evaluate(found.shape[axis], {}), 1)
        return symbol(name)


def _agreed(declared: TensorType, found: Sequence[TensorType]) -> TensorType:
    """A size that two trials share may still depend on values, so only a declared one is fixed."""
    if not found:
        return declared
    shapes = [tensor.shape for tensor in found if tensor.rank == found[0].rank]
    is_scalar = declared.shape in ((), (1,)) and found[0].shape in ((), (1,))
    if declared.rank == found[0].rank:
        shapes.append(declared.shape)
    elif not is_scalar:
        shapes.append((-1,) * found[0].rank)
    columns = zip(*shapes, strict=True)
    return TensorType(found[0].dtype, tuple(n[0] if len(set(n)) == 1 else -1 for n in columns))


def _tried(
    call: PaddleCall, operands: Sequence[Node], sizes: dict[str, int]
) -> list[TensorType] | None:
    try:
        given = [stand_in(node, sizes) for node in operands]
        return apart(_types, call, given, seconds=_SECONDS)
    except (GraphqError, LookupError, ArithmeticError):
        return None


def _types(call: PaddleCall, operands: Sequence[Array | TensorType]) -> list[TensorType]:
    return [TensorType(y.dtype, y.shape) for y in call.run(made_up(operands))]
