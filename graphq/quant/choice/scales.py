"""Choosing each tensor's scales."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from graphq.ir import FLOAT, Array, ops
from graphq.quant.calibration.profiles import Profile, observed_range
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.noise import Noise
from graphq.quant.choice.schemes import PerRow, Scheme, Static
from graphq.quant.placement import Site, is_imported

_OWN = (0.25, 0.5, 0.75, 0.9, 1)  # how far a channel's range is its own, and not the widest one
_ROOM = (1, 1.2, 1.5, 2)
_THIN_OWN, _THIN_ROOM = 0.25, 2
_NARROWEST = 1 / 256
_FEWEST_STEPS = 2
_MOVED = (0.35, 0.5, 0.65)  # how much of the channels' unevenness moves into the weights
_GOOD_ENOUGH, _DROWNED = 10 ** (-38 / 10), 10 ** (-24 / 10)
_FEW_ROWS = 1024
_NORMS = (ops.layer_norm, ops.rms_norm)

_Shaping = Callable[[Array, Array, float], tuple[Array, Array]]


def choose_scheme(site: Site, statistics: Statistics, thin: bool) -> Scheme:
    """The best scheme that the site's settings allow. ``thin`` data is trusted less."""
    wanted = site.config.activation_granularity
    noise = Noise(site, statistics)
    # Channel scales are folded into the weights, which imported weights do not allow.
    fixed = any(is_imported(layer.inputs[1]) for layer in site.layers)
    if wanted == "tensor" or site.axis is None or fixed:
        return _static(site, statistics, noise, thin, _whole, (0,))[1]
    by_row = bool(site.layers) and all(layer.op is ops.linear for layer in site.layers)
    by_row &= not (site.others or site.returned)
    # Whoever picks an observer wants the ranges that it gives.
    by_row &= wanted == "row" or (wanted == "auto" and statistics.observer is None)
    # After a norm, a row's scale comes for free. Elsewhere it costs a pass over the tensor.
    free = site.tensor.op in _NORMS
    if by_row and (wanted == "row" or thin or free or statistics.count < _FEW_ROWS):
        return _per_row(noise)
    cost, static = _static(site, statistics, noise, thin, _blended, _OWN)
    if by_row and noise.in_typical_row(static) > _DROWNED:
        return _per_row(noise)
    if by_row and cost > _GOOD_ENOUGH and noise.of_rows(row := _per_row(noise)) < cost / 1.5:
        return row
    if statistics.observer is not None or not noise.profile.has_common_values:
        return static
    return _aligned(static, statistics.modes)


def equalizing_factors(site: Site, statistics: Statistics, thin: bool) -> Array:
    """What to multiply each channel by, so that one scale suits them all."""
    noise = Noise(site, statistics)
    step = _static(site, statistics, noise, thin, _proportional, (0, *_OWN))[1].step
    return np.asarray(step.max() / step)


def _static(
    site: Site,
    statistics: Statistics,
    noise: Noise,
    thin: bool,
    shaping: _Shaping,
    owns: Sequence[float],
) -> tuple[float, Static]:
    """The fixed scales of least noise, and that noise.

    How much unseen data will be clipped is judged by holding out each channel's most extreme
    example: ranges made without it, in the same way, are charged for what they cut off it.
    """
    low, high = _seen_ranges(statistics, noise.profile)
    held_out = _held_out_ranges(statistics, noise.profile)
    rooms: Sequence[float] = _ROOM
    if statistics.observer is not None:
        rooms = (1,)
    elif thin:
        owns, rooms = (min(max(owns), _THIN_OWN),), (_THIN_ROOM,)

    def candidate(own: float, room: float) -> tuple[float, Static]:
        limits = shaping(low * room, high * room, own)
        scheme = Static.spanning(*limits, site.config.activation_symmetric)
        clipping = noise.of_clipping(*shaping(held_out[0] * room, held_out[1] * room, own))
        return noise.of_static(scheme) + clipping, scheme

    candidates = itertools.starmap(candidate, itertools.product(owns, rooms))
    return min(candidates, key=lambda pair: pair[0])


def _held_out_ranges(statistics: Statistics, profile: Profile) -> list[Array]:
    """The runners-up, with the room that rounding gave the extremes."""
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


def _whole(low: Array, high: Array, own: float) -> tuple[Array, Array]:
    return low.min(), high.max()


def _blended(low: Array, high: Array, own: float) -> tuple[Array, Array]:
    def blend(reach: Array) -> Array:
        widest = reach.max()
        return np.asarray(np.maximum(reach, widest * _NARROWEST) ** own * widest ** (1 - own))

    return -blend(-low), blend(high)


def _proportional(low: Array, high: Array, own: float) -> tuple[Array, Array]:
    """Ranges that are multiples of one another, and so share a zero point."""
    share = np.maximum(low / (low.min() or -1), high / (high.max() or 1)).clip(_NARROWEST, 1) ** own
    return low.min() * share, high.max() * share


def _aligned(scheme: Static, modes: Array) -> Static:
    """``scheme`` with slightly wider steps, that hit each channel's most common value exactly.

    Padding and plain backgrounds give one value over a whole region. Its rounding error would be
    the same all over, and add up in the next layers where other errors cancel.
    """
    steps = np.floor(abs(modes) / scheme.step + 1e-3)
    wider = abs(modes) / np.maximum(steps, 1)
    return Static(np.where(steps >= _FEWEST_STEPS, wider, scheme.step).astype(FLOAT), scheme.zero)


def _per_row(noise: Noise) -> PerRow:
    """Loud channels are turned down. Quiet ones are not turned up: in new data they may be loud."""
    spread = np.sqrt(np.maximum(noise.variance, np.median(noise.variance)))
    steps = (spread**moved / np.sqrt(noise.gain) ** (1 - moved) for moved in _MOVED)
    # Centring narrows a row, but a sparse one is better left with its zeros exact.
    pairs = itertools.product(steps, (np.zeros_like(noise.centre), noise.centre))
    schemes = (PerRow((step / step.max()).astype(FLOAT), centre) for step, centre in pairs)
    return min(schemes, key=noise.of_rows)
