"""The steps up from 8 bits: an input or a weight to 16, or layers to float."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from graphq.ir import Node
from graphq.quant.config import QConfig
from graphq.quant.placement import Placement, Site


@dataclass(frozen=True)
class Step:
    """The ``site`` that ``layers`` read goes to 16 bits, or their weights do, or all go to float.

    An embedding has no site, and a feature map that is only stored has no layers.
    """

    kind: Literal["input", "weight", "float"]
    layers: tuple[Node, ...]
    site: Site | None = None


Steps: TypeAlias = Mapping[Step, str]
"""The steps taken, each with what it was taken for, such as "to reach 20 dB"."""


def climbed(placement: Placement, steps: Steps) -> Placement:
    """``placement`` after ``steps``, which may also hold those of other graphs."""
    sites = {(step.kind, step.site) for step in steps}
    layers = {(step.kind, layer) for step in steps for layer in step.layers}

    def widened(config: QConfig, is_input_wide: bool, readers: tuple[Node, ...]) -> QConfig:
        if is_input_wide:
            config = replace(config, activation_bits=16)
        if readers and all(("weight", layer) in layers for layer in readers):
            config = replace(config, weight_bits=16)
        return config

    choices = {
        layer: widened(choice, ("input", layer) in layers, (layer,))
        for layer, choice in placement.choices.items()
        if isinstance(choice, QConfig)
    }
    kept = tuple(
        replace(site, config=widened(site.config, ("input", site) in sites, site.layers))
        for site in placement.sites
        if ("float", site) not in sites
    )
    in_float = {
        layer: f"needed in float {purpose}"
        for step, purpose in steps.items()
        if step.kind == "float"
        for layer in step.layers
    }
    return Placement(placement.graph, {**placement.choices, **choices}, kept).without(in_float)


def widening_reason(layer: Node, steps: Steps) -> str:
    """Why ``layer`` has a 16-bit operand, as an addition to its note; or nothing."""
    own = ((step, purpose) for step, purpose in steps.items() if layer in step.layers)
    return "".join(f"; its {step.kind} has 16 bits {purpose}" for step, purpose in own)
