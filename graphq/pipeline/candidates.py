"""A calibrated model after any steps of the climb, and how near each comes to the user's."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from graphq.caching import cached_property
from graphq.check.continuous import continuous_outputs
from graphq.check.inputs import sample
from graphq.check.original import Original
from graphq.ir import Array, Graph
from graphq.lowering import Program
from graphq.model import Compiled
from graphq.pipeline.assessment import Examples, Fidelity, fidelity, over_time
from graphq.pipeline.climb.contrast import contrast_steps
from graphq.pipeline.climb.ladder import Ladder
from graphq.pipeline.preparation import Preparation
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.conversion import Conversion, Converted
from graphq.quant.guard.assembly import guard_of
from graphq.quant.rungs import Steps


@dataclass(frozen=True)
class Candidate:
    """A graph for each piece, and the model that runs them."""

    converted: Sequence[Converted]
    results: Sequence[Compiled]
    model: Any


class Candidates:
    """The latest candidate is kept, and every figure, since the last one tried is often final."""

    def __init__(self, preparation: Preparation) -> None:
        self.preparation = preparation
        self.pieces = list(preparation.pieces.values())
        self.conversions = [Conversion(piece.calibrator) for piece in self.pieces]
        self._latest: tuple[Steps, Candidate] | None = None
        self._figures: dict[object, Fidelity | None] = {}
        self.original, self.examples = preparation.original, Examples((), preparation.seen)
        if preparation.parts is None:
            calibrator = self.pieces[0].calibrator
            # The float graph has been checked against the model, so it can stand in for a lost one.
            self.original = self.original or Original("the model", lambda: calibrator.answers, None)
            held_out = self.conversions[0].held_out
            self.examples = Examples(held_out, _seen(calibrator), calibrator.graph)
        elif self.original is None or self.original.example is None:
            self.original = None
        elif not preparation.seen:
            self.examples = Examples((), [self.original.example])

    def after(self, steps: Steps) -> Candidate:
        if self._latest is None or self._latest[0] != steps:
            converted = [x.after({**contrast_steps(x), **steps}) for x in self.conversions]
            guards = map(guard_of, self.conversions, converted)
            results = [
                replace(piece.compiled(each.graph), range_guard=guard, warning=None)
                for piece, each, guard in zip(self.pieces, converted, guards, strict=True)
            ]
            self._latest = steps, Candidate(converted, results, self.preparation.model(results))
        return self._latest[1]

    def fidelity(self, steps: Steps) -> Fidelity | None:
        """Of the model's own outputs."""
        key, parts = frozenset(steps), self.preparation.parts
        if self.original is not None and key not in self._figures:
            candidate = self.after(steps)
            runner = candidate.results[0] if parts is None else parts.runner(candidate.model)
            found = fidelity(self.original, runner, self.examples)
            if found and (state := self.pieces[0].signature.state):
                calibrator = self.pieces[0].calibrator
                later = over_time(calibrator.answers, runner, state, calibrator.kept)
                found = later if later and later.typical_db < found.typical_db else found
            if found and found.is_poor and self._inner:
                found = replace(found, continuous_db=self.decibels(steps))
            self._figures[key] = found
        return self._figures.get(key)

    def decibels(self, steps: Steps) -> float | None:
        """The figure to climb by."""
        if self._inner is None:
            found = self.fidelity(steps)
        else:
            graph, original = self._inner
            converted = self.after(steps).converted[0]
            near = converted.graph.with_outputs(converted.images[x] for x in graph.outputs)
            found = fidelity(original, Program(near), replace(self.examples, graph=graph))
        return found.typical_db if found else None

    @cached_property
    def ladder(self) -> Ladder:
        ladder = Ladder()
        for piece, conversion in zip(self.pieces, self.conversions, strict=True):
            if self.preparation.parts is None:
                examples = self.examples.unseen()
            else:
                examples = Examples((), _seen(piece.calibrator), piece.calibrator.graph).unseen()
            if examples:
                seeded = self.original.seeded if self.original else nullcontext
                ladder.add(conversion, examples, piece.notes.calls, seeded)
        return ladder

    @cached_property
    def _inner(self) -> tuple[Graph, Original] | None:
        """The tensors that stand for discrete outputs, which only the float graph can give."""
        source = self.conversions[0].placement.graph
        outputs = continuous_outputs(source)
        if self.original is None or self.preparation.parts or outputs == source.outputs:
            return None
        program = Program(graph := source.with_outputs(outputs))
        return graph, replace(self.original, start=lambda: program)


def _seen(calibrator: Calibrator) -> list[list[Array]]:
    batches = calibrator.kept[: 1 if calibrator.has_only_example else None]
    samples = (sample(calibrator.graph, batch) for batch in batches)
    examples = [example for batch in samples for example in calibrator.examples_of(batch)]
    return [*examples[:1], *calibrator.unseen_pictures, *examples[1:]]
