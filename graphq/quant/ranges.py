"""From ranges to steps, for calibration and training alike.

A range reaches ``below`` and ``above`` zero. ``xp`` is the library of the arrays: NumPy, torch or
Paddle.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from graphq.ir import Encoding
from graphq.ir.ops.quantization import SMALLEST_SCALE

NARROWEST_SHARE = 1 / 256
"""The least that a channel's range is taken to be, as a share of the widest one's."""

WIDE_HEADROOM = 4
"""The least factor by which a 16-bit range exceeds what was seen. It costs two of the bits."""


def finest_step(encoding: Encoding, below: Any, above: Any, symmetric: bool, xp: Any = np) -> Any:
    """The least step at which the levels cover the range."""
    if symmetric:
        return symmetric_step(encoding, xp.maximum(below, above), xp)
    return xp.clip((below + above) / encoding.steps, SMALLEST_SCALE, None)


def symmetric_step(encoding: Encoding, reach: Any, xp: Any = np) -> Any:
    return xp.clip(reach / encoding.reach, SMALLEST_SCALE, None)


def blended(reach: Any, exponent: float, xp: Any = np) -> Any:
    """Between each channel's own reach, at an ``exponent`` of 1, and the widest one, at 0."""
    widest = reach.max()
    return xp.maximum(reach, widest * NARROWEST_SHARE) ** exponent * widest ** (1 - exponent)
