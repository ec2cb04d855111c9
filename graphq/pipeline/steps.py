"""The last steps, which end in a model: the fused float one, or the quantized one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from graphq.check.continuous import found_sizes, size_deciders
from graphq.check.original import Original
from graphq.frontend import Traced
from graphq.guard.rerouting import Once
from graphq.ir import Graph, Node, ops
from graphq.ir.size import evaluate, symbols
from graphq.model import FloatWrapper, Runner
from graphq.notes import LayerNote, Notes
from graphq.pipeline.assessment import with_fidelity, with_speed
from graphq.pipeline.candidates import Candidates
from graphq.pipeline.climb.costs import language_head
from graphq.pipeline.climb.search import climb
from graphq.pipeline.preparation import Preparation, rewrite_notes
from graphq.pipeline.tuning import tune
from graphq.pipeline.verification import verified
from graphq.quant.guard.assembly import with_repairs
from graphq.quant.rungs import Steps
from graphq.rewrite import RuleSet

_log = logging.getLogger("graphq")
_UNTRACED = "it is outside the parts of the model that could be traced"
_ALL_IN_FLOAT = (
    "Every layer needs float to be accurate enough, so the result is not quantized. Calibrate on "
    "more inputs like the real ones, or lower min_sqnr."
)


def fused(traced: Traced, rules: RuleSet) -> FloatWrapper:
    """The model after the float rewrites."""

    def build(graph: Graph) -> tuple[FloatWrapper, Runner]:
        emitted = traced.emit(graph)
        return emitted, emitted._runner

    result = verified(traced, rules, build)
    for message in result.messages:
        _log.warning("graphq: %s", message)
    result.model._notes = rewrite_notes(traced, result)
    return result.model


def converted(
    preparation: Preparation,
    min_sqnr: float | None,
    evaluate: Callable[[Any], float] | None = None,
    max_drop: float = 0,
) -> Any:
    """The quantized model. With ``evaluate``, its score is at most ``max_drop`` below float's."""
    candidates = Candidates(preparation)
    is_made_up = not candidates.examples.held_out
    writes_text = any(language_head(x.calibrator) for x in candidates.conversions)
    steps, warnings = climb(
        candidates.decibels, lambda: candidates.ladder, min_sqnr, is_made_up, writes_text
    )
    tuned: tuple[str, ...] = ()
    if evaluate is not None:
        steps, tuned = tune(candidates, steps, evaluate, max_drop)
    final, notes = candidates.after(steps), []
    choices = (choice for each in final.converted for choice in each.placement.choices.values())
    if steps and all(isinstance(choice, str) for choice in choices):
        warnings = (*warnings, _ALL_IN_FLOAT)
    each = zip(candidates.pieces, candidates.conversions, final.converted, strict=True)
    for piece, conversion, result in each:
        found = conversion.notes(result)
        layers = _with_merged(found.layers, conversion.placement.choices, piece.notes.before)
        messages = (*piece.notes.messages, *found.messages, *warnings, *tuned)
        notes.append(replace(piece.notes, layers=layers, messages=messages))
    notes[0] = _assessed(notes[0], candidates, steps)
    for message in dict.fromkeys(message for own in notes for message in own.messages):
        _log.log(logging.INFO if message in tuned else logging.WARNING, "graphq: %s", message)
    bounded = (result.range_guard for result in final.results)
    guards = map(with_repairs, bounded, candidates.conversions, final.converted)
    finals, warning = zip(final.results, notes, guards, strict=True), Once()
    return preparation.model(result.finished(own, guard, warning) for result, own, guard in finals)


def _assessed(notes: Notes, candidates: Candidates, steps: Steps) -> Notes:
    """The first piece's ``notes``, with what is known of the whole model."""
    if (parts := candidates.preparation.parts) is not None:
        left = (LayerNote(name, _UNTRACED, multiply_adds=n) for name, n in parts.left.items())
        notes = replace(notes, layers=(*notes.layers, *left))
    if (original := candidates.original) is None:
        return notes
    notes = _with_work(notes, candidates, original)
    notes = with_fidelity(notes, candidates.fidelity(steps))
    return with_speed(notes, original, candidates.after(steps).model, candidates.examples.graph)


def _with_work(notes: Notes, candidates: Candidates, original: Original) -> Notes:
    """Where a model finds its layers' sizes itself, the report's made-up input would mislead."""
    placement, examples = candidates.conversions[0].placement, candidates.examples
    if not (examples.graph and examples.seen and size_deciders(placement.graph)):
        return notes
    known = found_sizes(placement.graph, examples.seen[0], original.seeded)
    layers = []
    for note, node in zip(notes.layers, placement.choices, strict=True):
        work = ops.multiply_adds(node) if node.op is not ops.take else 0
        is_known = symbols(work) <= known.keys()
        layers.append(replace(note, multiply_adds=evaluate(work, known)) if is_known else note)
    return replace(notes, layers=tuple(layers))


def _with_merged(
    notes: Sequence[LayerNote], nodes: Iterable[Node], before: Graph | None
) -> tuple[LayerNote, ...]:
    products = (*ops.WEIGHT_OPS, ops.matmul)
    weighted = {node.layer for node in (before.nodes if before else ()) if node.op in products}
    return tuple(
        replace(
            note, merged=tuple(n for n in node.origin.fused if n in weighted and n != node.layer)
        )
        for note, node in zip(notes, nodes, strict=True)
    )
