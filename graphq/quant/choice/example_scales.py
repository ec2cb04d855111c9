"""A scale for each example, where they differ widely in size: loud and quiet clips, dark frames.

Fixed scales suit the loudest, and an example of a tenth its size loses 20 dB at every layer.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np

from graphq.ir import FLOAT, ops
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.scales import choose_scheme
from graphq.quant.choice.schemes import OfMap, Scheme, Static
from graphq.quant.choice.sharings import sharings
from graphq.quant.placement import Site

_FAR_BELOW, _BELOW = 4, 3  # octaves, from the loudest example's
_MINORITY = 0.1
_FEWEST_VALUES = 128  # the largest of fewer differs widely by chance
_SHARES_BELOW_ZERO = np.array([1 / 32, 1 / 8, 1 / 4, 1 / 2])


def are_uneven(seen: Statistics) -> bool:
    """Whether a model's inputs differ so much in size that scales at run time pay."""
    return seen.positions * len(seen.low) >= _FEWEST_VALUES and differ_widely(seen.sizes)


def differ_widely(sizes: Counter[int]) -> bool:
    """``sizes`` counts the examples in each octave."""
    return _quiet_share(sizes, _FAR_BELOW) > 0 or _quiet_share(sizes, _BELOW) >= _MINORITY


def follows_examples(site: Site, seen: Statistics, are_inputs_uneven: bool) -> bool:
    """Whether ``site`` is to be as accurate for a quiet example as for a loud one."""
    config = site.config
    if "tensor" in sharings(site) or site.returned or not (site.axis == 1 or _is_linear(site)):
        return False
    if config.activation_granularity == "example":
        return True
    is_open = config.activation_observer == "auto" and (
        config.activation_granularity == "auto" or sharings(site) == ("row",)
    )
    return is_open and are_inputs_uneven and _quiet_share(seen.sizes, _BELOW) > 0


def example_scheme(site: Site, seen: Statistics, has_few_examples: bool) -> Scheme:
    """The channels' steps keep the proportions that they would have had. No centre is taken off,
    since its rounding would drown a quiet example."""
    granularity = "row" if _is_linear(site) else "channel"
    config = replace(site.config, activation_granularity=granularity)  # type: ignore[arg-type]
    usual = choose_scheme(replace(site, config=config, others=()), seen, has_few_examples)
    centre = np.zeros((), FLOAT)
    if not isinstance(usual, Static):
        return replace(usual, centre=centre)
    low, high = usual.limits
    reach = np.maximum(-low, high)
    below, above = (-low / reach).max(), (high / reach).max()
    share = _SHARES_BELOW_ZERO[abs(_SHARES_BELOW_ZERO - below / (below + above)).argmin()]
    encoding = replace(usual.encoding, sharing="example")
    return OfMap(encoding, (reach / reach.max()).astype(FLOAT), centre, float(share))


def _is_linear(site: Site) -> bool:
    return bool(site.layers) and all(layer.op is ops.linear for layer in site.layers)


def _quiet_share(sizes: Counter[int], octaves: int) -> float:
    loudest = max(sizes, default=0)
    quiet = sum(count for size, count in sizes.items() if size <= loudest - octaves)
    return quiet / (sizes.total() or 1)
