"""Random chains of views, copies and reductions, of any rank. The values are small whole numbers,
so every answer is exact."""

import numpy as np
import pytest

from graphq.ir import FLOAT, INT64, ops, reference
from graphq.ir.size import product
from tests.support.kernels import TARGETS, assert_agrees


def merge(draft, x, axis, _):
    return ops.reshape(
        x, shape=(*x.shape[:axis], product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    )


def split(draft, x, axis, _):
    size = x.shape[axis]
    first = draft.choose(*(n for n in (1, 2, 3, 4) if size % n == 0))
    parts = draft.choose((first, size // first), (size // first, first))
    return ops.reshape(x, shape=ops.with_size(x.shape, axis, *parts)) if x.rank < 5 else x


def stretch(draft, x, axis, _):
    ones = ops.reshape(x, shape=ops.with_size(x.shape, axis, x.shape[axis], 1))
    return ops.expand(ones, shape=ops.with_size(ones.shape, axis + 1, 3)) if x.rank < 5 else x


def take(draft, x, axis, _):
    picks = draft.rng.integers(0, 1000, draft.choose((), (3,), (18,), (2, 2))[: 6 - x.rank])
    index = (
        draft.given(np.asarray(picks))
        if draft.choose(True, False)
        else ops.cast(picks, dtype=INT64)
    )
    size = x.shape[axis]
    taken = ops.take(x, index - ops.floor_div(index, size) * size, axis=axis)
    return taken if taken.rank else x


def combine(draft, x, axis, earlier):
    fitting = [
        y
        for y in earlier
        if y.rank <= x.rank
        and all(b in (a, 1) for a, b in zip(reversed(x.shape), reversed(y.shape), strict=False))
    ]
    return draft.choose(ops.add, ops.sub, ops.maximum)(x, draft.choose(*fitting))


def join(draft, x, axis, earlier):
    rest = ops.with_size(x.shape, axis, 1)
    fitting = [y for y in earlier if y.rank == x.rank and ops.with_size(y.shape, axis, 1) == rest]
    return ops.concat(*draft.choose([x, -x], [draft.choose(*fitting), x], [x + 1, x]), axis=axis)


def with_constant(draft, x, axis, _):
    shape = [size if isinstance(size, int) and draft.choose(True, False) else 1 for size in x.shape]
    return x + np.rint(draft.normal(*shape) * 3)


def reduce(draft, x, axis, _):
    axes = tuple(sorted({axis, int(draft.rng.integers(x.rank))}))
    reduced = draft.choose(ops.reduce_sum, ops.reduce_max, ops.reduce_min)(x, axes=axes)
    return draft.choose(reduced, x - reduced, x - reduced)


def through_bytes(draft, x, axis, _):
    size = x.shape[axis] if isinstance(x.shape[axis], int) else 1
    zero = draft.rng.integers(100, 140, (size, *[1] * (x.rank - axis - 1)), np.uint8)
    return ops.dequantize(ops.quantize(x, np.float32(1), zero), np.float32(1), zero)


STEPS = (
    *(merge, split, stretch, take, combine, combine, join, with_constant, reduce, through_bytes),
    lambda draft, x, axis, _: ops.transpose(x, axes=tuple(draft.rng.permutation(x.rank))),
    lambda draft, x, axis, _: ops.transpose(x, axes=tuple(draft.rng.permutation(x.rank))),
    lambda draft, x, axis, _: ops.sliced(x, axis, x.shape[axis] // 3, None, draft.choose(1, 2)),
    lambda draft, x, axis, _: ops.absolute(x) - 2,
)


@pytest.mark.parametrize("case", range(30))
def test_any_chain_of_views_gives_the_reference(draft, case):
    shape = [draft.choose(1, 2, 3, 4, 6, 17, 20) for _ in range(draft.choose(1, 2, 3, 4))]
    free = [axis for axis in range(len(shape)) if draft.choose(True, False, False)]
    values = [draft.given(draft.rng.integers(-9, 10, shape).astype(FLOAT), free)]
    for _ in range(9):
        x = draft.choose(*values[-2:], values[-1])
        y = draft.choose(*STEPS)(draft, x, int(draft.rng.integers(x.rank)), values)
        if reference.run(draft.graph(y), draft.arrays)[0].size < 50_000:
            values.append(y)
    graph = draft.graph(values[-1], draft.choose(*values))
    assert_agrees(graph, draft.arrays, draft.choose(*TARGETS.values()), tolerance=1e-6)
