"""Making a model's range guard: the bounds of the tensors that it watches."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from graphq.guard.ranges import Bounds, LayerKey, RangeGuard, layer_keys
from graphq.ir import FLOAT, Array, Graph, Node, ancestors, ops
from graphq.ir.batches import is_separable
from graphq.quant.calibration.profiles import Profile
from graphq.quant.calibration.sites import channel_count
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.schemes import Scheme, Static
from graphq.quant.guard.sites import narrowest_range
from graphq.quant.placement import Site
from graphq.quant.weights import grouped

_MANY_POSITIONS = 16
# Times the range. A lone row's tail is no rarity, and a feature inside a model has a long one.
_MARGIN, _ROW_MARGIN, _INNER_MARGIN, _UNCLIPPED_MARGIN = 1.25, 1.5, 8, 1.5
_SLACK = 4  # more of it, where no 8-bit range lies further on
_GUESSED_HEADROOM = 2
# Of a layer's typical result: the power that clipping may cost, and that an excess may add.
_MOST_LOST, _MOST_ADDED = 0.03, 2
_MOST_LOST_AT_A_LIMIT = 2e-4  # no ordinary example goes past one, so this raises no false alarm
_SPREADS_IN_RANGE = 8
_BELOW_QUIETEST, _BELOW_LOUDEST, _BELOW_GUESSED, _BELOW_TRAINED = 4, 8, 16, 32
_RARITY = 1e6  # of an ordinary example whose few values all happen to be small


@dataclass(frozen=True)
class Watched:
    """A site with its ``scheme``, unless it has gone to float, and what calibration has ``seen``.

    That ``is_guessed`` if it was too little to trust. The weights of the ``poor`` channels are
    right only for the values seen. Inputs of zeros give it the ``offset``.
    """

    site: Site
    scheme: Scheme | None
    seen: Statistics | None = None
    is_guessed: bool = False
    poor: Array | bool = False
    offset: Array | None = None


def range_guard(
    source: Graph, graph: Graph, images: Mapping[Node, Node], watched: list[Watched]
) -> RangeGuard | None:
    """For ``graph``, which has the ``images`` of the nodes of the float ``source``."""
    keys, bounds = layer_keys(graph), []
    for each in watched:
        layer, tensor = images[each.site.layers[0]], images[each.site.tensor]
        bits = narrowest_range(graph, layer)
        # Scales that are taken at run time suit any size, unless calibration has shown one.
        is_open = each.is_guessed or each.seen is None
        is_open |= each.site.config.activation_granularity == "example"
        if bits or isinstance(each.scheme, Static) or not is_open:
            hops, node = 0, layer
            while node is not tensor:
                hops, node = hops + 1, node.inputs[0]
            bounds += _bounds(each, keys[layer], hops, 1 if bits == 8 else _SLACK)
    return RangeGuard(tuple(bounds), is_separable(source)) if bounds else None


def _bounds(watched: Watched, key: LayerKey, hops: int, slack: float) -> list[Bounds]:
    """A range has two rows here: how far each channel reaches below zero, and above."""
    site, scheme, seen = watched.site, watched.scheme, watched.seen
    profile = seen and Profile.of(seen)
    limits = None
    if isinstance(scheme, Static):
        limits = np.broadcast_to(np.abs(scheme.limits).reshape(2, -1), (2, channel_count(site)))
    if profile is not None:
        reach = np.stack([-profile.low, profile.high]).astype(np.float64)
    elif limits is not None:
        reach = limits
    else:
        return []
    is_known = profile is not None and not watched.is_guessed
    widest = float((reach if limits is None else limits).max()) or 1
    variance = profile.variance if profile and is_known else np.zeros(reach.shape[1])
    gain = _gain(site, variance, widest / _SPREADS_IN_RANGE)
    is_inner = any(node.op in ops.WEIGHT_OPS for node in ancestors([site.tensor]))
    has_rows = seen.positions < _MANY_POSITIONS if seen else site.tensor.rank <= 2
    margin: Array | float = _INNER_MARGIN if is_inner else _ROW_MARGIN if has_rows else _MARGIN
    most_lost: Array | float = _MOST_LOST
    if not is_known:
        reach = reach * _GUESSED_HEADROOM
    if limits is None:
        is_tight = watched.poor
        ends = reach * np.where(is_tight, 1, slack * max(_UNCLIPPED_MARGIN, is_inner * margin))
    else:
        is_tight = True
        # What never varied in calibration has no tail to allow for.
        is_constant = is_known and not is_inner and variance == 0
        # Nor has what several examples took to the very same limits, as pictures do.
        is_limited = is_known and not is_inner and not has_rows and _share_limits(seen, reach)
        most_lost = np.where(is_limited, _MOST_LOST_AT_A_LIMIT, most_lost)
        margin = np.where(is_constant | is_limited, 1, margin)
        margin = margin * (_GUESSED_HEADROOM if seen is None else 1)
        ends = np.maximum(limits, reach if is_known else 0) * margin
        if is_known or (scheme and scheme.encoding.is_wide and reach.any()):
            # A range may be far wider than its channel needs, and the next layer's is not.
            ends = np.minimum(ends, slack * (reach * margin + np.sqrt(_MOST_ADDED / gain)))
    gain = np.sqrt(gain / np.where(is_tight, most_lost, _MOST_ADDED))
    low, high, gain = (x.clip(-1e37, 1e37).astype(FLOAT) for x in (-ends[0], ends[1], gain))
    floor = 0 if is_inner else _floor(watched, widest, seen.sizes if seen else ())
    bounds, offset = Bounds(key, hops, low, high, gain, floor), watched.offset
    if offset is None or has_rows or (abs(offset) < floor / _BELOW_QUIETEST).all():
        return [bounds]
    # Calibration knows no example's distance from the offset, but half its span is no more.
    floor = _floor(replace(watched, is_guessed=False), widest, seen.contrasts if seen else ())
    return [bounds, replace(bounds, floor=floor, offset=offset)]


def _share_limits(seen: Statistics | None, reach: Array) -> Array | bool:
    """For each channel, whether a second example has reached each end of its range."""
    return seen is not None and np.asarray((np.abs(seen.runners_up) == reach).all(0))


def _gain(site: Site, variance: Array, guessed_spread: float) -> Array:
    """What a change of one in each channel adds to the power of the readers' typical results."""
    gains = []
    for weight in map(grouped, site.layers):
        power = np.square(weight, dtype=np.float64).sum((1, 3)).ravel()
        gains.append(power / (power @ variance or power.sum() * guessed_spread**2 or 1))
    return np.asarray(np.maximum(np.max(gains, 0), 1e-60))


def _floor(watched: Watched, widest: float, octaves: Collection[int]) -> float:
    """From the ``widest`` range, or else from the examples' ``octaves``, which tell little."""
    site, scheme, seen = watched.site, watched.scheme, watched.seen
    positions = seen.positions if seen else 1 if site.tensor.rank <= 2 else _MANY_POSITIONS
    chance = float(_RARITY ** (1 / (positions * channel_count(site))))
    if not octaves:
        return widest / max(_BELOW_TRAINED, chance)
    if watched.is_guessed and isinstance(scheme, Static) and not scheme.encoding.is_wide:
        return widest / _BELOW_GUESSED / chance
    quietest, loudest = 2.0 ** min(octaves), 2.0 ** max(octaves)
    floor = min(quietest / max(_BELOW_QUIETEST, chance), loudest / _BELOW_LOUDEST)
    return float(2 ** np.floor(np.log2(floor)))
