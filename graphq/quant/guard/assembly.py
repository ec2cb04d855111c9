"""The range guard of a calibrated or a trained model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from graphq.guard.ranges import RangeGuard, layer_keys
from graphq.ir import FLOAT, Array, Node
from graphq.quant.conversion import Conversion, Converted
from graphq.quant.guard.bounds import Watched, range_guard
from graphq.quant.guard.offsets import offset_of
from graphq.quant.guard.repairs import Rounding, poor_channels, resting_means
from graphq.quant.guard.sites import first_sites
from graphq.quant.placement import is_imported


def guard_of(conversion: Conversion, converted: Converted) -> RangeGuard | None:
    """Without its repairs, which only the last candidate needs.

    A site that has climbed to float is still watched, for the sake of those after it.
    """
    source, calibrator, watched = conversion.placement.graph, conversion.calibrator, []
    shapes = (
        [x.shape for x in calibrator.examples_of(calibrator.kept[0])[0]] if calibrator.kept else []
    )
    for site in first_sites(source, conversion.placement.sites):
        scheme = converted.operands.schemes.get((site.tensor, site.layers[0]))
        poor = [
            poor_channels(layer, converted.images[layer], _folded_step(converted, layer))
            for layer in site.layers
            if scheme is not None
        ]
        seen, is_few = conversion.seen(site), calibrator.has_few_examples
        offset = offset_of(source, site, shapes)
        watched.append(Watched(site, scheme, seen, is_few, np.any(poor, 0), offset))
    return range_guard(source, converted.graph, converted.images, watched)


def with_repairs(
    guard: RangeGuard | None, conversion: Conversion, converted: Converted
) -> RangeGuard | None:
    if guard is None:
        return None
    placement, keys = converted.placement, layer_keys(converted.graph)
    first, repairs = first_sites(placement.graph, placement.sites), []
    calibrator, resting = conversion.calibrator, {}
    if calibrator.kept:
        zeroed = first_sites(placement.graph, conversion.placement.sites)
        example = calibrator.examples_of(calibrator.kept[0])[0]
        resting = resting_means(placement.graph, placement.sites, zeroed, example)
    for site in placement.sites:
        is_corrected = conversion.corrects_bias(site)
        scheme, seen = converted.operands.scheme(site), conversion.seen(site)
        for layer in (layer for layer in site.layers if not is_imported(layer.inputs[1])):
            image, step = converted.images[layer], _folded_step(converted, layer)
            found = Rounding(layer, image, scheme, step, seen if is_corrected else None)
            repairs.append(found.repair(keys[image], site in first, resting.get(site, np.zeros(1))))
    return replace(guard, repairs=tuple(filter(None, repairs)))


def trained_guard(converted: Converted) -> RangeGuard | None:
    """Training keeps no statistics, so the bounds come from its fixed ranges."""
    source, operands = converted.placement.graph, converted.operands
    sites = first_sites(source, converted.placement.sites)
    watched = [
        Watched(site, operands.scheme(site), offset=offset_of(source, site)) for site in sites
    ]
    return range_guard(source, converted.graph, converted.images, watched)


def _folded_step(converted: Converted, layer: Node) -> Array:
    if not converted.operands.layers[layer].folded:
        return np.ones((), FLOAT)
    return converted.operands.schemes[layer.inputs[0], layer].step
