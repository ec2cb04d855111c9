"""The steps up: a weight from 4 bits to 8, an input or a weight to 16, or layers to float."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from graphq.ir import Node
from graphq.quant.config import QConfig
from graphq.quant.placement import Placement, Site

_OUTCOMES = {
    "byte": "weight stays at 8 bits",
    "input": "input has 16 bits",
    "weight": "weight has 16 bits",
}


@dataclass(frozen=True)
class Step:
    """The ``site`` that ``layers`` read goes to 16 bits, or their weights do, or all go to float.

    A ``byte`` step takes 4-bit weights to 8. So does a wide input, which no 4-bit kernel reads.
    An embedding has no site, and a feature map that is only stored has no layers.
    """

    kind: Literal["byte", "input", "weight", "float"]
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
        in_bytes = is_input_wide or all(("byte", layer) in layers for layer in readers)
        if config.weight_bits == 4 and in_bytes:
            config = replace(config, weight_bits=8)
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
    """Why ``layer`` has a wider operand, as an addition to its note; or nothing."""
    own = ((step, purpose) for step, purpose in steps.items() if layer in step.layers)
    return "".join(f"; its {_OUTCOMES[step.kind]} {purpose}" for step, purpose in own)
