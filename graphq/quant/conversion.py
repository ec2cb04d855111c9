"""From a calibrated float graph to the quantized one, with notes on what was done."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from graphq.ir import Graph, Node, ops
from graphq.notes import LayerNote, Notes
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.calibration.padding import has_zero_rows
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.equalization import equalized
from graphq.quant.choice.scales import choose_scheme
from graphq.quant.choice.schemes import Scheme, Static
from graphq.quant.config import QConfig
from graphq.quant.insertion import Int8Layer, Operands, SiteKey, insert, int8_layer
from graphq.quant.measurement import distribution, layer_errors, output_range
from graphq.quant.placement import Placement, is_imported
from graphq.quant.tables import int8_table

_ENOUGH_EXAMPLES = 8
_WHY = {
    "per tensor": "one fixed scale for its input",
    "per channel": "a fixed scale for each input channel",
    "per row": "a scale for each input row, taken at run time",
    "imported": "it came with its own scales",
    "per table row": "an embedding table, with a scale for each row",
}


class Conversion:
    """Scales and int8 weights are worked out once, so that ops can go back to float cheaply."""

    def __init__(self, calibrator: Calibrator) -> None:
        calibrator, self.held_out = calibrator.settled()
        self.calibrator = calibrator = equalized(calibrator)
        self._seen: dict[Node, Statistics] = {}
        self._extremes = dict(
            zip(calibrator.portable_convs, map(np.copy, calibrator.extremes), strict=True)
        )
        self.placement = self._usable(calibrator)
        schemes: dict[SiteKey, Scheme] = {}
        layers: dict[Node, Int8Layer] = {}
        for site, seen in zip(calibrator.placement.sites, calibrator.statistics, strict=True):
            if seen.masked or not seen.count:
                continue
            scheme = choose_scheme(site, seen, calibrator.has_few_examples)
            corrected = site.config.bias_correction and not has_zero_rows(site)
            settings = replace(site.config, bias_correction=corrected)
            for layer in site.layers:
                layers[layer] = int8_layer(layer, settings, scheme, seen)
                schemes[site.tensor, layer], self._seen[layer] = scheme, seen
            schemes.setdefault((site.tensor, None), scheme)
        tables = {}
        for node, config in self.placement.choices.items():
            if isinstance(config, QConfig) and node.op is ops.take:
                tables[node] = int8_table(node, config)
            elif isinstance(config, QConfig) and node not in layers:
                layers[node] = int8_layer(node, config)
        self.operands = Operands(schemes, layers, tables)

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

    def graph(self, in_float: Mapping[Node, str]) -> Graph:
        """The quantized graph, but for the ops ``in_float``."""
        return insert(self.placement.without(in_float), self.operands)[0]

    def finished(self, in_float: Mapping[Node, str]) -> tuple[Graph, Notes]:
        """The same, with each layer's error measured."""
        placement = self.placement.without(in_float)
        source, (graph, images) = placement.graph, insert(placement, self.operands)
        examples = [*self.held_out, *self.calibrator.kept]
        example = examples and self.calibrator.examples_of(examples[0])[0]
        errors = layer_errors(source, images, list(placement.choices), example) if example else {}
        notes = [
            self._note(node, choice, *errors.get(node, (None, None)))
            for node, choice in placement.choices.items()
        ]
        return graph, Notes(tuple(notes), messages=self._little_data(placement))

    def _note(
        self, node: Node, choice: QConfig | str, alone: float | None, accumulated: float | None
    ) -> LayerNote:
        if isinstance(choice, str):
            return LayerNote(node.layer, choice, accumulated_db=accumulated)
        if node.op is ops.take or is_imported(node.inputs[0]):
            scales = "per table row" if node.op is ops.take else "imported"
            return LayerNote(node.layer, _WHY[scales], scales, alone, accumulated)
        scheme = self.operands.schemes[node.inputs[0], node]
        spread = distribution(scheme, self._seen[node])
        scales = f"per {scheme.encoding.sharing}"
        extremes = output_range(self._extremes.get(node), self._seen[node])
        return LayerNote(node.layer, _WHY[scales], scales, alone, accumulated, *spread, extremes)

    def _little_data(self, placement: Placement) -> tuple[str, ...]:
        examples = self.calibrator.examples
        static = any(isinstance(self.operands.scheme(site), Static) for site in placement.sites)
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
