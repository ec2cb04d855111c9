"""Long sums of floats. One float32 total drifts as it grows, so runs are added up in double."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from graphq.ir import DOUBLE, FLOAT
from graphq.lowering.jit.function import Variable
from graphq.lowering.jit.values import Index, literal, minimum
from graphq.lowering.kernels.kernel import Kernel

_MOST_TERMS = 256


@contextlib.contextmanager
def runs(
    k: Kernel, reduction: str, total: Variable, count: Index, step: int = 1
) -> Iterator[tuple[Index, Index]]:
    """Loops over the start and length of each run of ``count`` values.

    The body reduces its run into ``total``, ``step`` values at a time.
    """
    length, first = _MOST_TERMS * step, total.get()
    is_short = isinstance(count, int) and count <= length
    if is_short or reduction != "reduce_sum" or first.dtype != FLOAT:
        yield 0, count
        return
    earlier = k.variable(literal(k, 0, DOUBLE, first.lanes))
    with k.loop(0, count, length) as start:
        yield start, minimum(k.index(count - start), length)
        with k.when(count > length):
            earlier.set(earlier.get() + total.get().cast(DOUBLE))
            total.set(first.like(0))
    with k.when(count > length):
        total.set(earlier.get().cast(FLOAT))
