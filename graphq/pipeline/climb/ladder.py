"""The order in which operands climb: most harm for least cost first."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from graphq.check.continuous import found_sizes
from graphq.check.inputs import cropped
from graphq.check.original import Seeding
from graphq.ir import Array, Node, ops
from graphq.pipeline.climb.costs import (
    FLOAT_BYTES,
    NIBBLE_BYTES,
    Costs,
    language_head,
    stepped_layers,
)
from graphq.pipeline.climb.harms import Operand, harms
from graphq.quant.config import QConfig
from graphq.quant.conversion import Conversion
from graphq.quant.placement import Site, is_imported
from graphq.quant.rungs import Step

_PROBED_VALUES = 2**21  # in one tensor
_MOST_EXAMPLES = 8
_LEFT_IN_BYTES = 0.01  # of a 4-bit weight's harm
_PROBING_COST = 5e11  # of all the runs; it decides how many examples there are time for


class Estimate(NamedTuple):
    harm: float
    cost: int


@dataclass(frozen=True, eq=False)
class Unit:
    """A site with the layers that read it, or a layer with none. Each climbs by itself.

    A table may be ``tied`` to a layer. In float it is stored again.
    """

    site: Site | None
    configs: Mapping[Node, QConfig]
    costs: Costs
    tied: Node | None = None

    @property
    def steps(self) -> list[Step]:
        """Those that the user's settings and imported scales leave open."""
        site, layers = self.site, tuple(self.configs)
        if site is None:
            is_free = layers[0].op is ops.take and self.configs[layers[0]].weight_bits is None
            return [Step("float", layers)] if is_free else []
        if any(is_imported(layer.inputs[1]) for layer in layers):
            return []
        config = site.config
        is_input_free = _is_free(config.activation_bits, config.activation_observer)
        is_input_free &= not site.returned
        is_weight_free = _is_free(config.weight_bits, config.weight_observer)
        found = [Step("byte", (layer,)) for layer in layers] * (config.weight_bits == 4)
        # Portable scales are for other runtimes, which have no 16-bit kernels.
        if config.activation_granularity != "tensor":
            found += [Step("input", layers, site)] * is_input_free
            found += [Step("weight", (layer,)) for layer in layers] * is_weight_free
        return found + [Step("float", layers, site)] * (is_input_free and is_weight_free)

    def estimate(self, taken: Collection[Step], harm: Mapping[Operand, float]) -> Estimate:
        """After its own steps ``taken``."""
        site, kinds = self.site, {step.kind for step in taken}
        wide = {step.layers[0] for step in taken if step.kind == "weight"}
        in_float, is_wide = "float" in kinds, "input" in kinds
        left, cost, width = 0.0, 0, FLOAT_BYTES
        if site is not None:
            if not in_float:
                width = 2 if is_wide else site.config.activation_encoding.dtype.itemsize
                left += harm.get((site, is_wide), 0)
            cost += self.costs.of_tensor(site.tensor, width)
        for layer, config in self.configs.items():
            if in_float and self.tied:
                cost += self.costs.of_second_copy(self.tied)
            elif in_float:
                cost += self.costs.of_layer(layer, FLOAT_BYTES, FLOAT_BYTES)
            elif layer in wide:
                cost += self.costs.of_layer(layer, width, 2)
            elif config.weight_bits == 4:
                is_byte = is_wide or Step("byte", (layer,)) in taken
                cost += self.costs.of_layer(layer, width, 1 if is_byte else NIBBLE_BYTES)
                left += harm.get((layer, False), 0) * (_LEFT_IN_BYTES if is_byte else 1)
            else:
                own = config.weight_encoding.dtype.itemsize
                cost += self.costs.of_layer(layer, width if site else 1, own)
                left += harm.get((layer, is_wide), harm.get((layer, False), 0))
        return Estimate(left, cost)


class RecurrentUnit(Unit):
    """A recurrent op, whose input is its own state."""

    @property
    def steps(self) -> list[Step]:
        [(layer, config)] = self.configs.items()
        is_state_free = config.activation_bits is None
        is_weight_free = _is_free(config.weight_bits, config.weight_observer)
        found = [Step("input", (layer,))] * is_state_free + [
            Step("weight", (layer,))
        ] * is_weight_free
        return found + [Step("float", (layer,))] * (is_state_free and is_weight_free)

    def estimate(self, taken: Collection[Step], harm: Mapping[Operand, float]) -> Estimate:
        [(layer, config)], kinds = self.configs.items(), {step.kind for step in taken}
        if "float" in kinds:
            return Estimate(0, self.costs.of_layer(layer, FLOAT_BYTES, FLOAT_BYTES))
        whole = harm.get((layer, False), 0)
        of_weight = min(harm.get((layer, True), whole / 2), whole)
        left = (whole - of_weight) * ("input" not in kinds) + of_weight * ("weight" not in kinds)
        given = {"input": config.activation_encoding, "weight": config.weight_encoding}
        widths = (2 if kind in kinds else own.dtype.itemsize for kind, own in given.items())
        return Estimate(left, self.costs.of_layer(layer, *widths))


class Ladder:
    """The steps of all of a model's graphs."""

    def __init__(self) -> None:
        self._steps: dict[Unit, list[Step]] = {}
        self._harms: dict[Operand, float] = {}
        self._rest = 0

    def add(
        self,
        conversion: Conversion,
        examples: Sequence[Sequence[Array]],
        calls: int,
        seeded: Seeding = nullcontext,
    ) -> None:
        """Rank the operands of a graph that runs so many ``calls`` for one of the model."""
        graph = conversion.placement.graph
        stepped = stepped_layers(graph) if conversion.calibrator.has_step else ()
        costs = Costs(
            found_sizes(graph, examples[0], seeded),
            calls,
            stepped,
            language_head(conversion.calibrator),
        )
        steps = {unit: unit.steps for unit in _units(conversion, costs)}
        self._steps |= steps
        self._rest += costs.of_rest(graph)
        if not (free := [unit for unit in steps if steps[unit]]):
            return
        sites = [unit.site for unit in free if unit.site]
        tables = [layer for unit in free if not unit.site for layer in unit.configs]
        runs = len(sites) + sum(len(unit.configs) for unit in free)
        small = [cropped(graph, x, _PROBED_VALUES) or x for x in examples[:_MOST_EXAMPLES]]
        probed = _units(conversion, Costs(found_sizes(graph, small[0], seeded), runs))
        count = _PROBING_COST // (1 + sum(unit.estimate((), {}).cost for unit in probed))
        self._harms |= harms(conversion, sites, tables, small[: max(1, int(count))], seeded)

    @property
    def byte_steps(self) -> list[Step]:
        """Those that leave no weight at 4 bits."""
        return [step for steps in self._steps.values() for step in steps if step.kind == "byte"]

    def estimate(self, taken: Collection[Step]) -> Estimate:
        each = [self._estimate(unit, taken) for unit in self._steps]
        return Estimate(sum(x.harm for x in each), self._rest + sum(x.cost for x in each))

    def after(self, start: Collection[Step], budget: float = math.inf) -> Iterator[Step]:
        """The next steps, as far as they add less than ``budget`` to the cost."""
        taken = set(start)
        offers = {unit: self._offers(unit, taken) for unit in self._steps}
        while open_ := [
            (gain.harm / max(gain.cost, 1), step, gain.cost, unit)
            for unit, own in offers.items()
            for step, gain in own.items()
            if gain.cost < budget
        ]:
            _, step, cost, unit = max(open_, key=lambda offer: offer[0])
            yield step
            taken.add(step)
            budget -= cost
            offers[unit] = self._offers(unit, taken)

    def _estimate(self, unit: Unit, taken: Collection[Step]) -> Estimate:
        return unit.estimate([step for step in self._steps[unit] if step in taken], self._harms)

    def _offers(self, unit: Unit, taken: set[Step]) -> dict[Step, Estimate]:
        """The harm that each open step takes away, and the cost that it adds."""
        steps = self._steps[unit]
        if any(step.kind == "float" and step in taken for step in steps):
            return {}
        now = self._estimate(unit, taken)
        then = {step: self._estimate(unit, taken | {step}) for step in steps if step not in taken}
        return {step: Estimate(now.harm - x.harm, x.cost - now.cost) for step, x in then.items()}


def _is_free(bits: int | None, observer: object) -> bool:
    """Whether the user has given neither the width nor, by an observer of their own, the range."""
    return bits is None and isinstance(observer, str)


def _units(conversion: Conversion, costs: Costs) -> list[Unit]:
    placement = conversion.placement
    configs = {x: choice for x, choice in placement.choices.items() if isinstance(choice, QConfig)}
    units = [
        Unit(site, {layer: configs.pop(layer) for layer in site.layers}, costs)
        for site in placement.sites
    ]
    for layer, config in configs.items():
        kind = RecurrentUnit if layer.op is ops.recurrent else Unit
        units.append(kind(None, {layer: config}, costs, conversion.ties.get(layer)))
    return units
