"""Scales that are taken at run time, and so never clip."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from graphq.ir import FLOAT, ops
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.noise import Noise
from graphq.quant.choice.schemes import OfMap, PerRow
from graphq.quant.choice.sharings import NORMS, has_rows
from graphq.quant.placement import Site

FEW_ROWS = 1024
"""Fewer than this do not show how far each of many channels reaches."""

_MIGRATION_STRENGTHS = (0.35, 0.5, 0.65)
_STRENGTH_FOR_WEIGHTS = 0.25  # where only their noise counts; feedback spares the loud channels
_ONE_SIDED = (ops.relu, ops.gelu, ops.gelu_tanh, ops.silu, ops.hardswish, ops.mish)
_SHARES_BELOW_ZERO = (1 / 4, 1 / 8, 1 / 32)
_POSITIONS_FOR_CHANNEL = 2
_TALLEST_SPIKES = (1.75, 2.5)  # times the usual row's peak
_PRICE_OF_TAMING = 1.25  # overstated, as it is paid in the weights, where error feedback lessens it


def is_deep(seen: Statistics) -> bool:
    """Whether a map's channels are many for its size. Such ones answer to things, not to edges.

    A real picture may excite them ten times as much as any made-up one.
    """
    return seen.positions < _POSITIONS_FOR_CHANNEL * len(seen.low)


def map_scheme(site: Site, seen: Statistics) -> PerRow:
    """For a feature map whose range is unknown: by position if it can be, or else by example."""
    scheme = smoothed_rows(site, Noise(site, seen))
    if has_rows(site):
        return scheme
    return replace(scheme, encoding=replace(scheme.encoding, sharing="example"))


def smoothed_rows(site: Site, noise: Noise) -> PerRow:
    """SmoothQuant's migration: some of the channels' unevenness moves into the weights.

    Loud channels are turned down. Quiet ones are not turned up: in new data they may be loud.
    """
    spread = np.sqrt(np.maximum(noise.variance, np.median(noise.variance)))
    config, is_linear = site.config, site.layers[0].op is ops.linear
    has_feedback = is_linear and config.bias_correction and noise.profile.has_correlations
    is_finer = config.activation_encoding.bits > config.weight_encoding.bits
    is_for_weights = config.weight_bits == 4 or (is_finer and has_feedback)
    strengths = (_STRENGTH_FOR_WEIGHTS,) if is_for_weights else _MIGRATION_STRENGTHS
    steps = (spread**alpha / np.sqrt(noise.gain) ** (1 - alpha) for alpha in strengths)
    encoding = replace(site.config.activation_encoding, sharing="row")
    kind = PerRow if is_linear else OfMap
    plain = [kind(encoding, (x / x.max()).astype(FLOAT), np.zeros((), FLOAT)) for x in steps]
    schemes = list(plain)
    if kind is PerRow:  # centring narrows a row, but a sparse one is better with its zeros exact
        schemes += [replace(scheme, centre=noise.centre) for scheme in plain]
    if site.tensor.op in _ONE_SIDED and not site.config.activation_symmetric:
        pairs = itertools.product(plain, _SHARES_BELOW_ZERO)
        schemes += [replace(scheme, below=share) for scheme, share in pairs]
    best = min(schemes, key=noise.of_rows)
    if has_feedback and site.tensor.op in NORMS and not is_finer:
        return _with_spikes_tamed(best, noise)
    return best


def _with_spikes_tamed(scheme: PerRow, noise: Noise) -> PerRow:
    """Turns down the channels that spike in rare rows, if that costs the other rows little.

    After a norm, such a spike drowns the rest of its row. Those rows are mostly attention's sinks,
    such as a text's first token, and their errors reach every other row.
    """
    profile, usual = noise.profile, noise.usual_peak(scheme)
    reach = np.maximum(profile.high - scheme.centre, scheme.centre - profile.low)
    allowed = noise.of_rows(scheme) * _PRICE_OF_TAMING
    for spike in _TALLEST_SPIKES if usual else ():
        step = np.maximum(scheme.step, reach / (spike * usual))
        tamed = replace(scheme, step=(step / step.max()).astype(FLOAT))
        if noise.of_rows(tamed) < allowed:
            return tamed
    return scheme
