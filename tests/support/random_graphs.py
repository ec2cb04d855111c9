"""Random graphs over the op set, with branches and shared values."""

import numpy as np

from graphq.ir import ops

SAME = {"stride": (1, 1), "dilation": (1, 1), "padding": ((1, 1), (1, 1))}
ACTIVATIONS = (ops.relu, ops.hardswish, ops.silu, ops.gelu, ops.tanh, ops.leaky_relu, ops.sigmoid)


def _weight(draft, *shape):
    return draft.normal(*shape) / np.float32(np.sqrt(np.prod(shape[1:])))


def _conv(draft, x, _):
    channels = x.shape[1]
    groups, outputs = draft.choose((1, 5), (1, 16), (1, channels), (channels, channels))
    weight = _weight(draft, outputs, channels // groups, 3, 3)
    return ops.conv(x, weight, draft.normal(outputs), groups=groups, **SAME)


def _conv_transpose(draft, x, _):
    weight = _weight(draft, x.shape[1], 8, 3, 3)
    return ops.conv_transpose(x, weight, draft.normal(8), output_padding=(0, 0), **SAME)


def _channels_last(function):
    def step(draft, x, _):
        y = function(draft, ops.transpose(x, axes=(0, 2, 3, 1)), x.shape[1])
        return ops.transpose(y, axes=(0, 3, 1, 2))

    return step


def _combine(draft, x, other):
    if other.shape[1] != x.shape[1]:
        other = ops.mean(other, axes=(1,))
    return draft.choose(ops.add, ops.sub, ops.mul, ops.maximum)(x, other)


def _shuffle(draft, x, _):
    batch, channels, *rest = x.shape
    if channels % 2:
        return ops.sliced(x, 1, channels // 2, None)
    halves = ops.reshaped(x, (batch, 2, channels // 2, *rest))
    return ops.reshaped(ops.transpose(halves, axes=(0, 2, 1, 3, 4)), x.shape)


def _attention(draft, x, channels):
    return ops.attention(x, ops.relu(x), x, scale=0.2, causal=draft.choose(True, False))


def _padded_and_cut(draft, x, _):
    mode = draft.choose("constant", "reflect", "replicate")
    padded = ops.pad(x, padding=((0, 0), (0, 0), (1, 0), (0, 2)), mode=mode)
    cut = ops.slice_(padded, axis=2, start=0, stop=x.shape[2])
    return ops.slice_(cut, axis=3, start=2, stop=x.shape[3] + 2)


def _down_and_up(draft, x, _):
    small = ops.avg_pool(x, window=(2, 2), stride=(2, 2), padding=((0, 0), (0, 0)))
    return ops.resize(small, size=x.shape[2:], mode=draft.choose("nearest", "linear"))


STEPS = (
    *(_conv, _conv, _conv_transpose, _combine, _combine, _shuffle, _padded_and_cut, _down_and_up),
    lambda draft, x, _: draft.choose(*ACTIVATIONS)(x),
    lambda draft, x, _: ops.batch_norm(x, draft.normal(x.shape[1]), draft.normal(x.shape[1])),
    lambda draft, x, _: ops.group_norm(x, *draft.normal(2, x.shape[1]), groups=1, eps=1e-2),
    lambda draft, x, _: x * ops.sigmoid(ops.mean(x, axes=(2, 3))),
    lambda draft, x, _: x * 0.5 + 0.25,
    lambda draft, x, _: ops.max_pool(x, window=(3, 3), **SAME),
    lambda draft, x, _: ops.softmax(x, axis=draft.choose(1, 2, 3)),
    lambda draft, x, _: ops.cumsum(x, axis=draft.choose(1, 3)) * 0.3,
    lambda draft, x, _: ops.where(ops.less(x, 0), x * 0.5, x),
    lambda draft, x, other: ops.concat(x, other, axis=1),
    _channels_last(lambda draft, x, n: ops.linear(x, _weight(draft, 12, n), draft.normal(12))),
    _channels_last(lambda draft, x, n: ops.layer_norm(x, *draft.normal(2, n), eps=1e-2)),
    _channels_last(lambda draft, x, n: ops.matmul(x, _weight(draft, n, n))),
    _channels_last(_attention),
)


def random_graph(draft, length=10):
    """Every value is (batch, channels, height, width), so any two can meet."""
    free = draft.choose((), (0, 2, 3))
    values = [draft.floats(2, draft.choose(3, 8, 20), 5, 7, free=free)]
    for _ in range(length):
        step = draft.choose(*STEPS)
        values.append(step(draft, draft.choose(*values[-2:]), draft.choose(*values)))
    return draft.graph(values[-1], draft.choose(*values[1:]))
