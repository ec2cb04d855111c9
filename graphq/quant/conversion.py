"""From a calibrated float graph to the quantized one, with notes on what was done."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import Graph, Node, ops
from graphq.notes import LayerNote, Notes
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.calibration.padding import has_zero_rows
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.equalization import equalized
from graphq.quant.choice.example_scales import are_uneven, example_scheme, follows_examples
from graphq.quant.choice.run_time import FEW_ROWS, is_deep, map_scheme
from graphq.quant.choice.scales import choose_scheme
from graphq.quant.choice.schemes import Scheme, Static
from graphq.quant.choice.sharings import is_open_map
from graphq.quant.config import QConfig
from graphq.quant.groups import why_not_nibbles
from graphq.quant.guard.sites import first_sites
from graphq.quant.insertion import Int8Layer, Operands, SiteKey, insert, int8_layer
from graphq.quant.measurement import distribution, layer_errors, output_range
from graphq.quant.placement import Placement, Site, embedding_tables, is_imported
from graphq.quant.recurrence import int8_recurrence
from graphq.quant.rungs import Steps, climbed, widening_reason
from graphq.quant.tables import Int8Table, int8_table
from graphq.quant.ties import tied_table, ties

_ENOUGH_EXAMPLES = 8
_UNEVEN = (
    "Some calibration examples are over ten times smaller than others, and the fixed scales that "
    "qconfig asks for serve those poorly. Leave activation_granularity and activation_observer at "
    "'auto', or normalize each input."
)
_WHY = {
    "per tensor": "one fixed scale for its input",
    "per channel": "a fixed scale for each input channel",
    "per row": "a scale for each input row, taken at run time",
    "per example": "a scale for each example, taken at run time",
    "per state row": "a scale for each row of its state, taken at each step",
    "imported": "it came with its own scales",
    "per table row": "an embedding table, with a scale for each row",
}


@dataclass(frozen=True)
class Converted:
    """The quantized ``graph`` after ``steps``. ``images`` maps the float graph's nodes to its."""

    graph: Graph
    images: Mapping[Node, Node]
    placement: Placement
    operands: Operands
    steps: Steps


class Conversion:
    """Scales and weights are worked out once for each width, so that a step costs little."""

    def __init__(self, calibrator: Calibrator) -> None:
        calibrator, self.held_out = calibrator.settled()
        self.calibrator = calibrator = equalized(calibrator)
        self._extremes = dict(
            zip(calibrator.portable_convs, map(np.copy, calibrator.extremes), strict=True)
        )
        self.placement = self._usable(calibrator)
        # By each layer, and by the tensor for its first site, which has the other readers.
        self._sites: dict[SiteKey, tuple[Site, Statistics]] = {}
        for site, seen in zip(calibrator.placement.sites, calibrator.statistics, strict=True):
            for reader in (*site.layers, None):
                self._sites.setdefault((site.tensor, reader), (site, seen))
        first = first_sites(self.placement.graph, self.placement.sites)
        self._uneven = [site for site in first if are_uneven(self.seen(site))]
        # A map that has no fixed range is stored in float.
        sites = (
            replace(site, others=()) if self._has_no_range(site) else site
            for site in self.placement.sites
        )
        self.placement = replace(self.placement, sites=tuple(sites)).without({})
        self._schemes: dict[tuple[Site, int, int], Scheme] = {}
        self._layers: dict[tuple[Node, int, int], Int8Layer] = {}
        self._tables: dict[tuple[Node, Node | None], Int8Table] = {}
        self.ties = ties(self.placement)

    def scheme(self, site: Site, config: QConfig | None = None) -> Scheme:
        """For ``site`` at its own widths, or at those of ``config``."""
        config = config or site.config
        whole, seen = self._sites[_key(site)]
        key = whole, config.activation_encoding.bits, config.weight_encoding.bits
        if key not in self._schemes:
            if self._is_unknown(site):
                self._schemes[key] = map_scheme(replace(whole, config=config, others=()), seen)
            else:
                choose = example_scheme if self._follows_examples(site) else choose_scheme
                is_few = self.calibrator.has_few_examples
                self._schemes[key] = choose(replace(whole, config=config), seen, is_few)
        return self._schemes[key]

    def seen(self, site: Site) -> Statistics:
        return self._sites[_key(site)][1]

    def corrects_bias(self, site: Site) -> bool:
        """Not for rows of zeros or quiet examples, which the correction would drown."""
        whole, _ = self._sites[_key(site)]
        is_exact = has_zero_rows(whole) or self._follows_examples(site)
        return site.config.bias_correction and not is_exact

    def _follows_examples(self, site: Site) -> bool:
        return follows_examples(*self._sites[_key(site)], bool(self._uneven))

    def _has_no_range(self, site: Site) -> bool:
        return self._follows_examples(site) or self._is_unknown(site)

    def _is_unknown(self, site: Site) -> bool:
        """Whether ``site`` is a map whose range neither the data nor made-up pictures tell."""
        whole, seen = self._sites[_key(site)]
        if self.calibrator.has_only_example:
            return is_open_map(whole) and (is_deep(seen) or not self.calibrator.unseen_pictures)
        return is_open_map(whole) and is_deep(seen) and seen.count < FEW_ROWS

    def operands(self, placement: Placement) -> Operands:
        sites = {layer: site for site in placement.sites for layer in site.layers}
        schemes = {_key(site): self.scheme(site) for site in placement.sites}
        schemes |= {(site.tensor, layer): self.scheme(site) for layer, site in sites.items()}
        layers, recurrences = {}, {}
        for node, config in placement.choices.items():
            if not isinstance(config, QConfig):
                continue
            if node.op is ops.recurrent:
                recurrences[node] = int8_recurrence(node, config)
            elif node.op is not ops.take:
                layers[node] = self._layer(node, config, sites.get(node))
        tables = {
            node: self._table(node, config, layers.get(self.ties.get(node, node)))
            for node, config in placement.choices.items()
            if node.op is ops.take and isinstance(config, QConfig)
        }
        return Operands(schemes, layers, {**tables, **recurrences})

    def _table(self, lookup: Node, config: QConfig, tied: Int8Layer | None) -> Int8Table:
        key = lookup, tied.weight if tied else None
        if key not in self._tables:
            shared = tied_table(lookup, config, tied.weight) if tied else None
            self._tables[key] = shared or int8_table(lookup, config)
        return self._tables[key]

    def _layer(self, layer: Node, config: QConfig, site: Site | None) -> Int8Layer:
        scheme = self.scheme(site) if site else None
        key = layer, id(scheme), config.weight_encoding.bits
        if key not in self._layers:
            seen = None
            if site is not None:
                seen = self.seen(site)
                config = replace(config, bias_correction=self.corrects_bias(site))
            self._layers[key] = int8_layer(layer, config, scheme, seen)
        return self._layers[key]

    @staticmethod
    def _usable(calibrator: Calibrator) -> Placement:
        """The placement without the sites for which calibration gave no range."""
        reasons: dict[Node, str] = {}
        sites = []
        for site, seen in zip(calibrator.placement.sites, calibrator.statistics, strict=True):
            if seen.masked:
                reasons |= dict.fromkeys(site.layers, "its input holds a mask's huge values")
            elif not seen.count:
                reasons |= dict.fromkeys(site.layers, "no calibration data reached it")
            else:
                sites.append(site)
        return replace(calibrator.placement, sites=tuple(sites)).without(reasons)

    def after(self, steps: Steps) -> Converted:
        placement = climbed(self.placement, steps)
        operands = self.operands(placement)
        return Converted(*insert(placement, operands), placement, operands, steps)

    def notes(self, converted: Converted) -> Notes:
        """With each layer's error measured."""
        placement, images = converted.placement, converted.images
        source = placement.graph
        examples = [*self.held_out, *self.calibrator.kept]
        example = examples and self.calibrator.examples_of(examples[0])[0]
        errors = layer_errors(source, images, list(placement.choices), example) if example else {}
        notes = [
            self._note(node, converted, *errors.get(node, (None, None)))
            for node in placement.choices
        ]
        schemes = (converted.operands.schemes.get(_key(site)) for site in self._uneven)
        is_poor = any(isinstance(x, Static) and not x.encoding.is_wide for x in schemes)
        return Notes(tuple(notes), messages=self._little_data(placement) + (_UNEVEN,) * is_poor)

    def _note(
        self, node: Node, converted: Converted, alone: float | None, accumulated: float | None
    ) -> LayerNote:
        if isinstance(choice := converted.placement.choices[node], str):
            return LayerNote(node.layer, choice, accumulated_db=accumulated)
        if node.op is ops.take or is_imported(node.inputs[0]):
            scales = "per table row" if node.op is ops.take else "imported"
            return LayerNote(node.layer, _WHY[scales], scales, alone, accumulated)
        if node.op is ops.recurrent:
            reason = _WHY["per state row"] + self._widths(node, converted.steps)
            return LayerNote(node.layer, reason, "per row", alone, accumulated)
        key = node.inputs[0], node
        scheme, seen = converted.operands.schemes[key], self._sites[key][1]
        spread = distribution(scheme, seen)
        scales = f"per {scheme.encoding.sharing}"
        extremes = output_range(self._extremes.get(node), seen)
        reason = _WHY[scales] + self._widths(node, converted.steps)
        return LayerNote(node.layer, reason, scales, alone, accumulated, *spread, extremes)

    def _widths(self, node: Node, steps: Steps) -> str:
        """Why it has a wider operand than usual or than asked for, as an addition to its note."""
        given = self.placement.choices[node]
        is_set = isinstance(given, QConfig) and 16 in (given.activation_bits, given.weight_bits)
        reason = widening_reason(node, steps) + "; qconfig sets its 16 bits" * is_set
        if getattr(self.calibrator.layers[node.layer], "weight_bits", None) == 4:
            why = why_not_nibbles(node, embedding_tables(self.placement.graph))
            reason += f"; {why}" * bool(why)
        return reason

    def _little_data(self, placement: Placement) -> tuple[str, ...]:
        examples = self.calibrator.examples
        static = any(isinstance(self.scheme(site), Static) for site in placement.sites)
        if not static or (examples >= _ENOUGH_EXAMPLES and not self.calibrator.has_only_example):
            return ()
        source = (
            "the example alone"
            if self.calibrator.has_only_example
            else f"only {examples} example(s)"
        )
        return (
            f"Ranges were estimated from {source}; for better accuracy, pass about 100 real "
            "inputs as calibration=.",
        )


def _key(site: Site) -> SiteKey:
    return site.tensor, site.layers[0] if site.layers else None
