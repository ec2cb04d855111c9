"""A tensor's values in all the passes of a loop, in bounded memory."""

from __future__ import annotations

import numpy as np

from graphq.ir import FLOAT, Array
from graphq.quant.calibration.statistics import as_rows

_MOST_VALUES = 2**21


class Passes:
    """Channels lie along ``axis``, or there is only one.

    Where the values are too many, it keeps evenly spaced passes, and from the others the rows that
    hold a channel's extremes.
    """

    def __init__(self, axis: int | None) -> None:
        self._axis, self._count, self._stride = axis, 0, 1
        self._kept: list[Array] = []
        self._extremes: list[Array] = []
        self._held = 0

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, 1) if self._axis is None else as_rows(values, self._axis)
        if self._count % self._stride:
            self._drop(rows)
        else:
            self._kept.append(rows)
            self._held += rows.size
        self._count += 1
        if self._held > _MOST_VALUES and len(self._kept) > 1:
            for dropped in self._kept[1::2]:
                self._drop(dropped)
                self._held -= dropped.size
            self._kept, self._stride = self._kept[::2], 2 * self._stride

    def joined(self) -> Array:
        """With the channels still along ``axis``, and the rows along the one after it."""
        rows = [*self._kept, *self._extremes] or [np.empty((0, 1), FLOAT)]
        return np.concatenate(rows).T[(None,) * (self._axis or 0)]

    def _drop(self, rows: Array) -> None:
        if rows.size:
            self._extremes = [_extreme_rows(np.concatenate([*self._extremes, _extreme_rows(rows)]))]


def _extreme_rows(rows: Array) -> Array:
    return np.asarray(rows[np.union1d(rows.argmin(0), rows.argmax(0))])
