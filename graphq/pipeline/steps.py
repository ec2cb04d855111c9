"""The last steps, which end in a model: the fused float one, or the quantized one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphq.check.inputs import sample
from graphq.check.original import Original
from graphq.frontend import Traced
from graphq.ir import Graph, Node, ops
from graphq.model import Compiled, FloatWrapper, Runner
from graphq.notes import LayerNote, Notes
from graphq.pipeline.assessment import Examples, with_fidelity, with_speed
from graphq.pipeline.preparation import Preparation, rewrite_notes
from graphq.pipeline.tuning import tune
from graphq.pipeline.verification import verified
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.conversion import Conversion
from graphq.rewrite import RuleSet

_log = logging.getLogger("graphq")
_UNTRACED = "it is outside the parts of the model that could be traced"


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
    preparation: Preparation, evaluate: Callable[[Any], float] | None = None, max_drop: float = 0
) -> Any:
    """The quantized model. With ``evaluate``, its score is at most ``max_drop`` below float's."""
    pieces = list(preparation.pieces.values())
    conversions = [Conversion(piece.calibrator) for piece in pieces]
    in_float: Mapping[Node, str] = {}
    tuned: tuple[str, ...] = ()
    if evaluate is not None:
        in_float, tuned = tune(preparation, conversions, evaluate, max_drop)
    results, notes = [], []
    for piece, conversion in zip(pieces, conversions, strict=True):
        graph, found = conversion.finished(in_float)
        layers = _with_merged(found.layers, conversion.placement.choices, piece.notes.before)
        messages = (*piece.notes.messages, *found.messages, *tuned)
        results.append(piece.compiled(graph))
        notes.append(replace(piece.notes, layers=layers, messages=messages))
    notes[0] = _assessed(notes[0], preparation, pieces[0].calibrator, conversions[0], results)
    for message in dict.fromkeys(message for own in notes for message in own.messages):
        _log.log(logging.INFO if message in tuned else logging.WARNING, "graphq: %s", message)
    return preparation.model(map(Compiled.with_notes, results, notes))


def _assessed(
    notes: Notes,
    preparation: Preparation,
    calibrator: Calibrator,
    conversion: Conversion,
    results: Sequence[Compiled],
) -> Notes:
    """The first piece's ``notes``, with what is known of the whole model."""
    original, parts, graph = preparation.original, preparation.parts, None
    if parts is None:
        # The float graph has been checked against the model, so it can stand in for a lost one.
        original = original or Original("the model", lambda: calibrator.answers, None)
        batches = calibrator.kept[: 1 if calibrator.has_only_example else None]
        seen = [sample(calibrator.graph, x) for x in batches]
        seen = [example for batch in seen for example in calibrator.examples_of(batch)]
        examples = Examples(conversion.held_out, seen, graph := calibrator.graph)
    else:
        left = (LayerNote(name, _UNTRACED, multiply_adds=n) for name, n in parts.left.items())
        notes = replace(notes, layers=(*notes.layers, *left))
        if original is None or original.example is None:
            return notes
        examples = Examples((), preparation.seen or [original.example])
    model = preparation.model(results)
    runner = results[0] if parts is None else parts.runner(model)
    return with_speed(with_fidelity(notes, original, runner, examples), original, model, graph)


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
