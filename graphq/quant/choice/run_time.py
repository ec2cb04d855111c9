"""Scales that are taken at run time, and so never clip."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from graphq.ir import FLOAT, ops
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.noise import Noise
from graphq.quant.choice.schemes import OfMap, PerRow
from graphq.quant.choice.sharings import has_rows
from graphq.quant.placement import Site

FEW_ROWS = 1024
"""Fewer than this do not show how far each of many channels reaches."""

_MIGRATION_STRENGTHS = (0.35, 0.5, 0.65)
_STRENGTH_FOR_NIBBLES = 0.25  # error feedback already spares the loud channels
_ONE_SIDED = (ops.relu, ops.gelu, ops.gelu_tanh, ops.silu, ops.hardswish, ops.mish)
_SHARES_BELOW_ZERO = (1 / 4, 1 / 8, 1 / 32)
_POSITIONS_FOR_CHANNEL = 2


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
    strengths = (_STRENGTH_FOR_NIBBLES,) if site.config.weight_bits == 4 else _MIGRATION_STRENGTHS
    steps = (spread**alpha / np.sqrt(noise.gain) ** (1 - alpha) for alpha in strengths)
    encoding = replace(site.config.activation_encoding, sharing="row")
    kind = PerRow if site.layers[0].op is ops.linear else OfMap
    plain = [kind(encoding, (x / x.max()).astype(FLOAT), np.zeros((), FLOAT)) for x in steps]
    schemes = list(plain)
    if kind is PerRow:  # centring narrows a row, but a sparse one is better with its zeros exact
        schemes += [replace(scheme, centre=noise.centre) for scheme in plain]
    if site.tensor.op in _ONE_SIDED and not site.config.activation_symmetric:
        pairs = itertools.product(plain, _SHARES_BELOW_ZERO)
        schemes += [replace(scheme, below=share) for scheme, share in pairs]
    return min(schemes, key=noise.of_rows)
