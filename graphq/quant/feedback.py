"""GPTQ's error feedback: each weight's rounding error is made up for by those rounded after it.

Where inputs are alike, errors of opposite sign on them cancel in the sum. It costs nothing at run
time, and each weight stays within a step or two of its value.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, Array, Encoding

_MOST_TAPS = 512
_WEAKEST_CORRELATION, _STRONGEST_CORRELATION = 0.1, 0.9
_DAMPING = 0.02
_MOST_CHANNELS, _MOST_COARSE_CHANNELS = 512, 2048  # that make up for one another
_BETWEEN_UPDATES = 32  # channels
_LONGEST_ROW = 2  # times the median one's length


@dataclass(frozen=True)
class Inputs:
    """What is known of the values that a weight multiplies.

    ``correlation`` is that of neighbours under the ``window``. ``rows`` is a sample with a column
    for each channel, less the mean that the bias takes care of.
    """

    window: tuple[int, ...] = ()
    correlation: float = 0
    rows: Array | None = None


def levels(exact: Array, encoding: Encoding, inputs: Inputs) -> Array:
    """Whole numbers for ``exact``, which is (groups, outputs, channels, window) and is used up."""
    groups, outputs, channels, taps = exact.shape
    along = _along_window(inputs)
    rows = inputs.rows
    size = 0 if rows is None else min(channels, _MOST_CHANNELS, len(rows))
    if rows is None or size < 2:
        if along is None:
            return np.rint(exact, out=exact).clip(encoding.low, encoding.high, out=exact)
        windows = np.ascontiguousarray(exact.reshape(-1, taps).T)
        return _in_window(windows, encoding, along).T.reshape(exact.shape)
    # The channels are cut into blocks, which are all worked on at once. Spare places hold zeros.
    blocks = -(-channels // size)
    size = -(-channels // blocks)
    spare = (0, blocks * size - channels)
    rows = np.pad(_evened(rows).reshape(len(rows), groups, channels), ((0, 0), (0, 0), spare))
    order, across = _across_channels(rows.reshape(len(rows), -1, size).transpose(1, 2, 0))
    exact = np.pad(exact.transpose(0, 2, 3, 1), ((0, 0), spare, (0, 0), (0, 0)))
    exact = exact.reshape(-1, size, taps * outputs)
    ranked = np.arange(len(exact))[:, None], order
    exact[ranked] = _in_blocks(exact[ranked], encoding, across, along)
    return exact.reshape(groups, -1, taps, outputs)[:, :channels].transpose(0, 3, 1, 2)


def multiples(exact: Array, steps: Array, encoding: Encoding, rows: Array | None) -> Array:
    """A matrix ``exact`` as levels times its values' own ``steps``. Steps so coarse are worth
    larger blocks."""
    if rows is None:
        return np.asarray(np.rint(exact / steps).clip(encoding.low, encoding.high) * steps)
    channels = exact.shape[1]
    blocks = -(-channels // _MOST_COARSE_CHANNELS)

    def cut(matrix: Array, fill: int) -> Array:
        padded = np.pad(matrix.T, ((0, -channels % blocks), (0, 0)), constant_values=fill)
        return padded.reshape(blocks, -1, len(matrix))

    order, across = _across_channels(cut(_evened(rows), 0))
    result, ranked = cut(exact, 0), (np.arange(blocks)[:, None], order)
    result[ranked] = _in_blocks(result[ranked], encoding, across, None, cut(steps, 1)[ranked])
    return result.reshape(-1, len(exact))[:channels].T


def _in_blocks(
    wanted: Array,
    encoding: Encoding,
    across: Array,
    along: Array | None,
    steps: Array | None = None,
) -> Array:
    """``wanted`` is (blocks, channels, window and outputs). It is rounded in place."""
    errors = np.empty_like(wanted)
    for start in range(0, wanted.shape[1], _BETWEEN_UPDATES):
        run = slice(start, min(start + _BETWEEN_UPDATES, wanted.shape[1]))
        wanted[:, run] -= across[:, run, :start] @ errors[:, :start]
        for at in range(start, run.stop):
            own = wanted[:, at] - (across[:, at, None, start:at] @ errors[:, start:at])[:, 0]
            if steps is not None:
                whole = np.rint(own / steps[:, at]).clip(encoding.low, encoding.high) * steps[:, at]
            elif along is None:
                whole = np.rint(own).clip(encoding.low, encoding.high)
            else:
                windows = own.reshape(len(own), len(along), -1).swapaxes(0, 1).copy()
                whole = _in_window(windows.reshape(len(along), -1), encoding, along)
                whole = whole.reshape(windows.shape).swapaxes(0, 1).reshape(own.shape)
            wanted[:, at], errors[:, at] = whole, own - whole
    return wanted


def _in_window(taps: Array, encoding: Encoding, shares: Array) -> Array:
    """``taps`` has a window in each column. It is rounded in place."""
    errors = np.empty_like(taps)
    for tap, values in enumerate(taps):
        wanted = values - shares[tap, :tap] @ errors[:tap]
        taps[tap] = np.rint(wanted).clip(encoding.low, encoding.high)
        errors[tap] = wanted - taps[tap]
    return taps


def _along_window(inputs: Inputs) -> Array | None:
    """The shares for a covariance that is modelled from the correlation, not measured."""
    if not 1 < math.prod(inputs.window) <= _MOST_TAPS or inputs.correlation <= _WEAKEST_CORRELATION:
        return None
    correlation = min(inputs.correlation, _STRONGEST_CORRELATION)
    distances = [abs(np.subtract.outer(range(size), range(size))) for size in inputs.window]
    covariance = functools.reduce(np.kron, [correlation**distance for distance in distances])
    return _shares(covariance + _DAMPING * np.eye(len(covariance)))


def _across_channels(samples: Array) -> tuple[Array, Array]:
    """Each block's order, loudest first, and its shares. ``samples`` is (blocks, channels, rows).

    A small sample shows correlations that are not there, so its diagonal is given more weight.
    """
    _, size, count = samples.shape
    power = np.square(samples, dtype=np.float64).sum(2)
    order = np.argsort(-power, 1, kind="stable")
    samples = np.take_along_axis(samples, order[..., None], 1).astype(np.float64)
    power = np.take_along_axis(power, order, 1)
    typical = power.mean(1, keepdims=True)
    added = power * size / (2 * count) + np.where(typical, typical * _DAMPING, 1)
    return order, _shares(samples @ samples.swapaxes(1, 2) + added[..., None] * np.eye(size))


def _evened(rows: Array) -> Array:
    """No row counts for much more than another. One that did could be read from the errors."""
    lengths = np.sqrt(np.square(rows, dtype=np.float64).sum(1, keepdims=True))
    longest = _LONGEST_ROW * np.median(lengths) or np.inf
    return np.asarray(rows / np.maximum(lengths, longest), FLOAT)


def _shares(covariance: Array) -> Array:
    """How much of each earlier error is taken from each later value."""
    factor = np.linalg.cholesky(np.linalg.inv(covariance))
    return np.asarray(factor / factor.diagonal(0, -2, -1)[..., None, :], FLOAT)
