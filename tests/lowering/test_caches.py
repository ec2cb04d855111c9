import numpy as np
import pytest

from graphq import GraphqError
from graphq.ir.ops.caches import appended, step_attention
from graphq.lowering import Program


@pytest.mark.parametrize(
    ("new", "past", "by_query"), [(1, 37, False), (3, 2, True), (21, 70, True)]
)
def test_a_step_attends_to_the_cache_and_to_its_own_rows(draft, target, new, past, by_query):
    capacity, depth = past + new + draft.choose(0, 11), draft.choose(8, 20, 64)
    q = draft.floats(2, 2, 3, new, depth, free=[3])
    start = draft.given(np.array([past]))
    keys, values = (
        appended(
            draft.floats(2, 2, 1, capacity, width, free=[3]),
            draft.floats(2, 2, 1, new, width, free=[3]),
            start,
        )
        for width in (depth, 24)
    )
    mask = draft.normal(2, 1, 1, new if by_query else 1, capacity)
    mask[0, ..., :3] = -np.inf
    mask = draft.given(mask, free=[3, 4] if by_query else [4])
    draft.check(target, step_attention(q, keys, values, mask, start, scale=0.3, causal=True))


@pytest.mark.parametrize("new", [1, 21])
def test_keys_and_values_may_be_words(draft, target, new):
    count, depth = draft.choose(5, 70), draft.choose(8, 20, 64)
    keys, values = (
        draft.given((draft.normal(2, 3, count, width) * 2).astype(np.int16), free=[2])
        for width in (depth, 24)
    )
    q, mask = draft.floats(2, 3, new, depth, free=[2]), draft.floats(2, 1, 1, count, free=[3])
    start = draft.given(np.array([0]))
    draft.check(target, step_attention(q, keys, values, mask, start, scale=0.1, causal=False))


def test_rows_go_into_the_callers_cache_and_never_past_its_end(draft):
    cache, rows = draft.floats(2, 5, 4), draft.floats(2, 2, 4)
    program = Program(draft.graph(appended(cache, rows, draft.given(np.array([3]))) + 1))
    kept, added, _ = draft.arrays
    before = kept.copy()
    program(draft.arrays)
    np.testing.assert_array_equal(kept, np.concatenate([before[:, :3], added], 1))
    for start in (4, -1):
        with pytest.raises(GraphqError, match="out of range"):
            program([kept, added, np.array([start])])
