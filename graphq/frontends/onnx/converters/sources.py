"""Ops that make a tensor from attributes and shapes."""

from __future__ import annotations

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.values import ints, scalar, sizes
from graphq.frontends.converting.views import view
from graphq.frontends.onnx.converters.sizes import tensor_of, whole_sizes
from graphq.frontends.onnx.converters.table import Use, converts
from graphq.frontends.spellings import broadcast, typed
from graphq.ir import FLOAT, INT64, Array, Node, TensorType, const, ops
from graphq.ir.size import ceil_div, product
from graphq.store.limits import INTEGER

_OTHER_INTEGERS = "int16 uint16 uint32 uint64"


@converts("Constant")
def _constant(**attrs: object) -> Node:
    """The reader takes a ``value`` for a weight."""
    ((name, value),) = attrs.items()
    dtypes = {"value_float": FLOAT, "value_floats": FLOAT, "value_int": INT64, "value_ints": INT64}
    return const(value, dtypes[name])


@converts("ConstantOfShape")
def _filled(shape: Node, *, value: Array | None = None) -> Node:
    fill = const(0.0) if value is None else const(value.reshape(()), value.dtype)
    return broadcast(fill, sizes(shape))


@converts("Shape", ops.size, dtypes=_OTHER_INTEGERS)
def _shape(x: Node, *, start: int = 0, end: int | None = None, use: Use) -> Node:
    use.facts.lengths.update(x.shape)
    return tensor_of(np.array(x.shape[start:end], object), INT64)


converts("Size", ops.size, dtypes=_OTHER_INTEGERS)(lambda x: scalar(product(x.shape)))


@converts("Range", ops.arange)
def _range(start: Node, limit: Node, delta: Node, *, stash_type: int = 1, use: Use) -> Node:
    start, limit, delta = (view(x, ()) for x in (start, limit, delta))
    require(start.dtype == limit.dtype == delta.dtype and (not delta.is_const or delta.value))
    first, last, step = (
        None if (n := whole_sizes(x)) is None else n.item() for x in (start, limit, delta)
    )
    if first is not None and last is not None and isinstance(step, int):
        span = last - first if step > 0 else first - last
        index = ops.arange(count=use.facts.at_least_zero(ceil_div(span, abs(step))))
    else:
        if start.dtype.kind == "f":
            count = typed(ops.ceil((limit - start) / delta), INT64)
        else:
            count = typed(
                limit - start if step == 1 else -ops.floor_div(start - limit, delta), INT64
            )
        if all(x.is_const for x in (start, limit, delta)):
            index = ops.arange(count=max(*ints(count), 0))
        else:
            results = [TensorType(INT64, (next(use.facts.fresh),))]
            (index,) = ops.items(ops.count_to(ops.maximum(count, 0), most=INTEGER, results=results))
    values = typed(index, start.dtype)
    values = values if step == 1 else values * delta
    return values if first == 0 else values + start
