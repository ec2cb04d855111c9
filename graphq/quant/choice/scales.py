"""Choosing each tensor's scales."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from graphq.ir import FLOAT, Array
from graphq.quant.calibration.profiles import Profile, observed_range
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.noise import Noise
from graphq.quant.choice.run_time import FEW_ROWS, is_deep, smoothed_rows
from graphq.quant.choice.schemes import Scheme, Static
from graphq.quant.choice.sharings import has_rows, sharings
from graphq.quant.config import QConfig
from graphq.quant.placement import Site
from graphq.quant.ranges import NARROWEST_SHARE, WIDE_HEADROOM, blended

_BLEND_EXPONENTS = (0.25, 0.5, 0.75, 0.9, 1)
_EVEN_EXPONENTS = (0, 0.25, 0.5)
_HEADROOM_FACTORS = (1, 1.2, 1.5, 2)
_WIDE_HEADROOM_FACTORS = (WIDE_HEADROOM, 2 * WIDE_HEADROOM, 4 * WIDE_HEADROOM)
_CAUTIOUS_EXPONENT, _SOME_EXAMPLES = 0.25, 8
_FEWEST_STEPS = 2
_NEGLIGIBLE_NOISE, _MOST_NOISE_IN_ROW = 10 ** (-38 / 10), 10 ** (-24 / 10)

_Shaping = Callable[[Array, Array, float], tuple[Array, Array]]


def choose_scheme(site: Site, statistics: Statistics, has_few_examples: bool) -> Scheme:
    """The best scheme that the site's settings allow. Few examples are trusted less."""
    allowed, noise = sharings(site), Noise(site, statistics)
    if "tensor" in allowed:
        return _static(site, statistics, noise, has_few_examples, _whole, (0,))[1]
    by_row = "row" in allowed
    is_little = has_few_examples or statistics.count < FEW_ROWS
    # Fixed scales would move more of the channels' unevenness into the weights than 4 bits bear.
    if by_row and ("channel" not in allowed or is_little or site.config.weight_bits == 4):
        return smoothed_rows(site, noise)
    exponents = _exponents(site.config)
    cost, static = _static(site, statistics, noise, has_few_examples, _blended, exponents)
    if (by_row or has_rows(site)) and noise.in_typical_row(static) > _MOST_NOISE_IN_ROW:
        return smoothed_rows(site, noise)
    if by_row and cost > _NEGLIGIBLE_NOISE:
        rows = smoothed_rows(site, noise)
        if noise.of_rows(rows) < cost / 1.5:
            return rows
    if statistics.observer is not None or not noise.profile.has_common_values:
        return static
    return _aligned(static, statistics.modes)


def _exponents(config: QConfig) -> Sequence[float]:
    """With levels to spare, even steps clip least. Uneven ones may still help 8-bit weights."""
    if not config.activation_encoding.is_wide:
        return _BLEND_EXPONENTS
    return _EVEN_EXPONENTS if config.weight_encoding.is_wide else (0, *_BLEND_EXPONENTS)


def equalizing_factors(site: Site, statistics: Statistics, has_few_examples: bool) -> Array:
    """What to multiply each channel by, so that one scale suits them all."""
    noise = Noise(site, statistics)
    exponents = (0, *_BLEND_EXPONENTS)
    step = _static(site, statistics, noise, has_few_examples, _proportional, exponents)[1].step
    return np.asarray(step.max() / step)


def _static(
    site: Site,
    statistics: Statistics,
    noise: Noise,
    has_few_examples: bool,
    shaping: _Shaping,
    exponents: Sequence[float],
) -> tuple[float, Static]:
    """The fixed scales of least noise, and that noise.

    How much unseen data will be clipped is judged by holding out each channel's most extreme
    example: ranges made without it, in the same way, are charged for what they cut off it.
    """
    low, high = _seen_ranges(statistics, noise.profile)
    held_out = _held_out_ranges(statistics, noise.profile)
    is_wide = site.config.activation_encoding.is_wide
    headrooms: Sequence[float] = _WIDE_HEADROOM_FACTORS if is_wide else _HEADROOM_FACTORS
    if statistics.observer is not None:
        headrooms = (1,)
    elif has_few_examples and (statistics.examples < _SOME_EXAMPLES or is_deep(statistics)):
        exponents, headrooms = (min(max(exponents), _CAUTIOUS_EXPONENT),), (max(headrooms),)
    elif has_few_examples:
        # Made-up pictures tell an early map's channels apart. Noise that reaches further than
        # they do is headroom already.
        share = np.quantile((held_out[1] - held_out[0]) / (high - low), 0.9)
        headrooms = (next(x for x in headrooms[1:] if x >= min(share, 1) * max(headrooms)),)

    def candidate(exponent: float, headroom: float) -> tuple[float, Static]:
        limits = shaping(low * headroom, high * headroom, exponent)
        scheme = Static.spanning(*limits, site.config)
        clipping = noise.of_clipping(
            *shaping(held_out[0] * headroom, held_out[1] * headroom, exponent)
        )
        return noise.of_static(scheme) + clipping, scheme

    candidates = itertools.starmap(candidate, itertools.product(exponents, headrooms))
    return min(candidates, key=lambda pair: pair[0])


def _held_out_ranges(statistics: Statistics, profile: Profile) -> list[Array]:
    """The runners-up, with the margin that rounding gave the extremes."""
    sides = (statistics.low, statistics.high), statistics.runners_up, (profile.low, profile.high)
    return [
        second * rounded / np.where(first, first, 1)
        for first, second, rounded in zip(*sides, strict=True)
    ]


def _seen_ranges(statistics: Statistics, profile: Profile) -> tuple[Array, Array]:
    low, high = profile.low, profile.high
    if statistics.observer is not None:
        least, most = observed_range(statistics)
        low = np.where(low == low.min(), least, np.maximum(low, least))
        high = np.where(high == high.max(), most, np.minimum(high, most))
    # A channel that never fired may yet: it gets a typical range, or failing that [0, 1].
    if (dead := low == high).all():
        return low, high + 1
    return np.where(dead, np.median(low[~dead]), low), np.where(dead, np.median(high[~dead]), high)


def _whole(low: Array, high: Array, exponent: float) -> tuple[Array, Array]:
    return low.min(), high.max()


def _blended(low: Array, high: Array, exponent: float) -> tuple[Array, Array]:
    return -blended(-low, exponent), blended(high, exponent)


def _proportional(low: Array, high: Array, exponent: float) -> tuple[Array, Array]:
    """Ranges that are multiples of one another, and so share a zero point."""
    share = np.maximum(low / (low.min() or -1), high / (high.max() or 1))
    share = share.clip(NARROWEST_SHARE, 1) ** exponent
    return low.min() * share, high.max() * share


def _aligned(scheme: Static, modes: Array) -> Static:
    """``scheme`` with slightly wider steps, that hit each channel's most common value exactly.

    Padding and plain backgrounds give one value over a whole region. Its rounding error would be
    the same all over, and add up in the next layers where other errors cancel.
    """
    steps = np.floor(abs(modes) / scheme.step + 1e-3)
    wider = abs(modes) / np.maximum(steps, 1)
    return replace(scheme, step=np.where(steps >= _FEWEST_STEPS, wider, scheme.step).astype(FLOAT))
