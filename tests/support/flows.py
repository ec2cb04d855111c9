"""Graphs with loops and branches, each beside the NumPy code that it stands for."""

import numpy as np

from graphq.ir import FLOAT, INT64, Graph, const, ops
from graphq.ir.flow import Pass, branch_results, loop_results
from tests.store.samples import N, floats, fresh_sizes, given

X, STEPS = given("x", N, 8), given("steps", dtype=INT64)
WEIGHT, BIAS = floats(8, 8) / 3, floats(8)


def layer(x, name="fc"):
    return ops.linear(x, WEIGHT, BIAS).named(name)


def counted(initial, step, depth=0, fresh=None):
    """A loop of ``STEPS`` passes. ``step`` gives the next state and what to stack."""

    def body(state):
        following, stacked = step(*state[1:])
        return Pass(ops.less(state[0] + 1, STEPS), [state[0] + 1, *following], stacked)

    start = ops.less(0, STEPS)
    return loop_results(start, [const(0), *initial], body, depth, fresh or fresh_sizes())[1:]


def recurrence():
    def step(h):
        h = ops.tanh(layer(h, "state") + layer(X, "invariant"))
        return [h], [h * 2]

    def expected(x, steps):
        h, every = x, np.zeros((0, *x.shape), FLOAT)
        for _ in range(steps):
            h = np.tanh(h @ WEIGHT.T + BIAS + x @ WEIGHT.T + BIAS)
            every = np.concatenate([every, 2 * h[None]])
        return [h, every]

    return counted([X], step), expected


def growing():
    """The state gains a row in each pass, and the body reads its length."""

    def step(rows):
        ramp = ops.cast(ops.arange(count=rows.shape[0]), dtype=FLOAT)
        new = ops.mean(layer(rows) * ops.reshaped(ramp, (-1, 1)), axes=(0,))
        return [ops.concat(rows, ops.tanh(new), axis=0)], []

    def expected(rows, steps):
        for _ in range(steps):
            new = ((rows @ WEIGHT.T + BIAS) * np.arange(len(rows), dtype=FLOAT)[:, None]).mean(0)
            rows = np.concatenate([rows, np.tanh(new)[None]])
        return [np.maximum(rows, 0)]

    return [ops.relu(counted([X], step)[0])], expected


def uneven_branch():
    """One way needs three rows, and the two give different sizes."""
    yes, no = (ops.captured(X, depth=0, body=body) for body in range(2))
    three = layer(ops.slice_(yes, axis=0, start=0, stop=3))
    has_three = ops.less(2, ops.size(value=N))

    def expected(x, steps):
        return [(x[:3] @ WEIGHT.T + BIAS if len(x) > 2 else x) + 1]

    return [branch_results(has_three, [three], [no], 0, fresh_sizes())[0] + 1], expected


def nested():
    """A branch on data in a loop in a loop, and then another loop."""
    fresh = fresh_sizes()

    def innermost(h):
        yes, no = (ops.captured(h, depth=2, body=body) for body in range(2))
        is_high = ops.reshaped(ops.less(0.0, ops.reduce_sum(h, axes=(0, 1))), ())
        return branch_results(is_high, [ops.tanh(layer(yes)) - 1], [no + 0.75], 2, fresh), []

    [h] = counted([X], lambda h: (counted([h / 2], innermost, 1, fresh), []), 0, fresh)

    def expected(h, steps):
        for _ in range(steps):
            h = h / 2
            for _ in range(steps):
                h = np.tanh(h @ WEIGHT.T + BIAS) - 1 if h.sum() > 0 else h + 0.75
        return [h * np.float32(1 + steps)]

    return counted([h], lambda total: ([total + h], []), 0, fresh), expected


FLOWS = {
    build.__name__: (Graph((X, STEPS), tuple(outputs)), expected)
    for build in (recurrence, growing, uneven_branch, nested)
    for outputs, expected in [build()]
}


def assert_computes(run, expected):
    for rows, steps in ((4, 3), (2, 0), (1, 1), (4, 2)):
        arrays = [floats(rows, 8), np.array(steps)]
        for found, wanted in zip(run(arrays), expected(*arrays), strict=True):
            np.testing.assert_allclose(np.asarray(found), wanted, 1e-4, 1e-5, strict=True)
