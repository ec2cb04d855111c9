"""Each elementwise primitive op as vector code. The lowering has no other table of them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphq.lowering.jit import math
from graphq.lowering.jit.values import Number, Value, call, fma, maximum, minimum, where


@dataclass(frozen=True)
class VectorForm:
    """``write`` takes the op's operands. Unless it ``takes_doubles``, those run in NumPy."""

    write: Callable[..., Value]
    takes_doubles: bool = True


def _with_any_nan(bound: Callable[[Value, Number], Value], a: Value, b: Number) -> Value:
    result = bound(a, b)
    if a.dtype.kind != "f":
        return result
    other, bits = result.like(b), np.dtype(f"i{a.dtype.itemsize}")
    is_nan = -(~other.equals(other)).cast(bits)
    return (result.view(bits) | is_nan).view(a.dtype)


larger = functools.partial(_with_any_nan, maximum)
smaller = functools.partial(_with_any_nan, minimum)
"""Both pass on a NaN in either operand."""


VECTOR_FORMS = {
    "add": VectorForm(operator.add),
    "sub": VectorForm(operator.sub),
    "mul": VectorForm(operator.mul),
    "div": VectorForm(operator.truediv),
    "fma": VectorForm(fma),
    "floor_div": VectorForm(math.floor_div),
    "maximum": VectorForm(larger),
    "minimum": VectorForm(smaller),
    "neg": VectorForm(operator.neg),
    "absolute": VectorForm(abs),
    "floor": VectorForm(lambda x: call("floor", x)),
    "rint": VectorForm(lambda x: call("rint", x)),
    "sqrt": VectorForm(lambda x: call("sqrt", x)),
    "exp": VectorForm(math.exp, takes_doubles=False),
    "log": VectorForm(math.log, takes_doubles=False),
    "sin": VectorForm(math.sin, takes_doubles=False),
    "cos": VectorForm(math.cos, takes_doubles=False),
    "tanh": VectorForm(math.tanh, takes_doubles=False),
    "erf": VectorForm(math.erf, takes_doubles=False),
    "rough_sigmoid": VectorForm(lambda x: math.rough_gate(1, x), takes_doubles=False),
    "rough_silu": VectorForm(lambda x: math.rough_gate(x, x), takes_doubles=False),
    "rough_gelu": VectorForm(math.rough_gelu, takes_doubles=False),
    "rough_gelu_tanh": VectorForm(math.rough_gelu_tanh, takes_doubles=False),
    "equal": VectorForm(Value.equals),
    "less": VectorForm(operator.lt),
    "less_equal": VectorForm(operator.le),
    "logical_and": VectorForm(operator.and_),
    "logical_or": VectorForm(operator.or_),
    "logical_not": VectorForm(operator.invert),
    "where": VectorForm(where),
}
"""By the op's name. ``cast``, ``quantize`` and ``dequantize`` are not here: they change types."""
