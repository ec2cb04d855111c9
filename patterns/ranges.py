"""Which constants can leave a weight op's input without making it harder to quantize.

Once ``(x - mean) / std`` is in the weights, ``x`` itself is rounded to 8 bits, on a grid that holds
zero and may serve all its channels. That loses a narrow column beside a wide one, or a year. Rules
see no data, and a float result may be quantized later, so the constants alone decide. One that
stays costs little: it runs in the kernel that quantizes the tensor.
"""

from __future__ import annotations

import numpy as np

from graphq.ir import Array, Node
from graphq.rewrite import require

_MOST_UNEVEN = 1.1  # the largest factor over the smallest, which costs under 1 dB
_LARGEST_FACTOR = 2.0**16  # past this, x may be too small for a scale or too large to square

# How far each activation's result may be moved down. Moving it up only widens its range. The smooth
# ones bend over a few units, against which this much is little; the others have no unit.
_LOWEST_SHIFTS = {
    **dict.fromkeys(("relu", "sigmoid", "hardsigmoid", "softplus"), 0.0),
    **dict.fromkeys(("hardswish", "silu", "mish", "gelu", "gelu_tanh"), -1 / 16),
}


def require_harmless_factor(scale: Array) -> None:
    """Declines unless any ``x`` takes 8 bits as well as ``x * scale`` does."""
    least, most = abs(scale).min(), abs(scale).max()
    alike = most <= least * _MOST_UNEVEN and np.ptp(np.sign(scale)) == 0
    require(alike, "the factor must be alike in all channels, or it may be what evens them out")
    require(1 / _LARGEST_FACTOR <= least <= _LARGEST_FACTOR, "the factor must be moderate")


def require_harmless_shift(x: Node, shift: Array) -> None:
    """Declines unless ``x`` takes 8 bits as well as ``x + shift`` does."""
    while x.op.name == "mul" and x.inputs[1].is_const and x.inputs[1].value.size == 1:
        factor = x.inputs[1].value.item()
        require(factor, "the factor before the shift must not be zero")
        x, shift = x.inputs[0], shift / factor
    lowest = _LOWEST_SHIFTS.get(x.op.name, np.inf)
    require(
        not shift.any() or shift.min() >= lowest,
        "the shift must follow an activation and not lower it, or it may be what centres the input",
    )
