"""Ops in simpler ones, for the corners that other runtimes lack or get wrong."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from graphq.ir.node import Node
from graphq.ir.ops.elementwise import maximum
from graphq.ir.ops.movement import pad, slice_
from graphq.ir.size import Dim, smaller


def floor_padding(node: Node) -> list[tuple[Dim, Dim]]:
    """The padding that gives a pool the same windows without ``ceil_mode``."""
    window, stride, padding = (node.attrs[key] for key in ("window", "stride", "padding"))
    if not node.attrs["ceil_mode"]:
        return list(padding)
    axes = zip(window, stride, padding, node.attrs.get("dilation", [1] * len(window)), strict=True)
    return [(a, smaller(b + step - 1, (k - 1) * gap)) for k, step, (a, b), gap in axes]


def padded_for_max(node: Node) -> Node:
    """A max pool's input inside its ``floor_padding``."""
    lowest: Any = -np.inf if node.dtype.kind == "f" else np.iinfo(node.dtype).min
    return pad(node.inputs[0], padding=((0, 0), (0, 0), *floor_padding(node)), value=lowest)


def spelled_max_pool(node: Node) -> Node:
    """The largest of one slice for each position in the window, an axis at a time."""
    x = padded_for_max(node)
    axes = zip(*(node.attrs[key] for key in ("window", "stride", "dilation")), strict=True)
    for axis, (size, step, gap) in enumerate(axes, 2):
        span = (node.shape[axis] - 1) * step + 1
        starts = range(0, size * gap, gap)
        taps = [slice_(x, axis=axis, start=at, stop=at + span, step=step) for at in starts]
        x = functools.reduce(maximum, taps)
    return x


def whole_factors(node: Node) -> list[int] | None:
    """How many times larger a resize makes each axis, if that is a whole number."""
    factors = []
    for old, new in zip(node.inputs[0].shape[2:], node.shape[2:], strict=True):
        factor = new // old if old != 0 else None
        if not isinstance(factor, int) or factor * old != new:
            return None
        factors.append(factor)
    return factors if node.attrs["factors"] in (None, tuple(factors)) else None
