"""A user's model as checked float graphs under calibration: one, or one for each part."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from graphq import frontend
from graphq.check.original import Original
from graphq.check.streams import Stream
from graphq.check.trials import Trials
from graphq.decoding.rereading import SLOW
from graphq.errors import GraphqError, Untraceable
from graphq.frontend import Marks, Source, Traced
from graphq.ir import Array, Graph, ops
from graphq.model import Compiled, Runner
from graphq.notes import Notes, outline
from graphq.patterns.loading import RuleSource, chosen
from graphq.pipeline.verification import Verified, verified
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.placement import is_imported
from graphq.quant.selection import Layers, QConfigs, Selector, choose, layer_names
from graphq.rewrite import RuleSet
from graphq.signature import Signature

_KEPT_BATCHES = 4
_SETTLING_CALLS = 8


@dataclass(frozen=True)
class Piece:
    """One traced graph under calibration, with the way back to a model."""

    calibrator: Calibrator
    wrap: Callable[[Runner], Any]
    notes: Notes
    signature: Signature
    sources: tuple[Path, ...]

    def compiled(self, graph: Graph) -> Compiled:
        return Compiled(graph, self.signature, sources=self.sources)


@dataclass(frozen=True)
class Preparation:
    """A model as one piece under the path ``""``, or as the ``parts`` of it that can be traced.

    ``seen`` holds a few of the calibration batches of a model in parts.
    """

    pieces: Mapping[str, Piece]
    original: Original | None
    parts: frontend.Parts | None = None
    seen: list[Sequence[Array]] = field(default_factory=list)

    def model(self, runners: Iterable[Runner]) -> Any:
        """A model like the user's, with a runner for each piece."""
        pairs = zip(self.pieces.items(), runners, strict=True)
        wrapped = {path: piece.wrap(runner) for (path, piece), runner in pairs}
        return wrapped[""] if self.parts is None else self.parts.assemble(wrapped)

    def observing(self) -> Any:
        return self.model(piece.calibrator for piece in self.pieces.values())

    def in_float(self) -> Any:
        return self.model(x.compiled(x.calibrator.graph) for x in self.pieces.values())

    @property
    def calls_to_settle(self) -> int:
        """How often a lone example is run, as a state at rest says nothing of its range."""
        return _SETTLING_CALLS if any(x.signature.state for x in self.pieces.values()) else 1

    @property
    def examples(self) -> int:
        return max(piece.calibrator.examples for piece in self.pieces.values())


def preparation_of(
    model: Any,
    example: Any,
    qconfig: QConfigs,
    skip: Collection[Selector],
    rules: RuleSource,
    source: Source | None = None,
) -> tuple[Preparation, Callable[[Any], object]]:
    """The model traced, rewritten and checked, and a function that calibrates it on one batch."""
    rule_set, source = chosen(rules), source or frontend.of(model)
    try:
        whole = source.trace(model, example)
        piece, original = _pieces(whole, {"": whole}, qconfig, skip, rule_set)("")
    except Untraceable as error:
        try:
            if stream := source.trace_stream(model, example):
                return _streaming(stream, qconfig, skip, rule_set)
        except Untraceable as unfit:
            error.args = (f"{error} {unfit}".rstrip(),)
        preparation = _in_parts(source, model, example, error, qconfig, skip, rule_set)
        return preparation, _parts_observer(preparation)
    arrays = whole.arrays
    return Preparation({"": piece}, original), lambda batch: piece.calibrator(arrays(batch))


def _streaming(
    traced: Traced, qconfig: QConfigs, skip: Collection[Selector], rules: RuleSet
) -> tuple[Preparation, Callable[[Any], object]]:
    """The state carries on from batch to batch, unless it does not suit the next one."""
    assert traced.carrying is not None
    piece, original = _pieces(traced, {"": traced}, qconfig, skip, rules)("")
    if not traced.carrying.follows(piece.calibrator.answers):
        raise Untraceable("With its state as inputs, its graph drifts from it after some calls.")
    begin = partial(Stream, piece.calibrator, piece.signature.state, traced.carrying.start)
    arrays, stream = traced.arrays, begin()

    def observe(batch: Any) -> None:
        nonlocal stream
        try:
            stream(arrays(batch))
        except GraphqError:
            (stream := begin())(arrays(batch))

    return Preparation({"": piece}, original), observe


def _pieces(
    owner: Traced | frontend.Parts,
    traces: Mapping[str, Traced],
    qconfig: QConfigs,
    skip: Collection[Selector],
    rules: RuleSet,
) -> Callable[[str], tuple[Piece, Original]]:
    """What makes the piece at a path."""
    names = layer_names(traced.graph for traced in traces.values())
    marks = _marks(owner, traces.values(), qconfig)
    aliases = owner.aliases if isinstance(owner, Traced) else {}
    layers = choose(Layers.of(names, owner.layers, aliases), qconfig, skip, marks)

    def piece(path: str) -> tuple[Piece, Original]:
        traced = traces[path]
        outputs = frozenset(traced.quantized_outputs)

        def build(graph: Graph) -> tuple[Calibrator, Runner]:
            calibrator = Calibrator(graph, layers, outputs, holds_out=traced is owner)
            return calibrator, calibrator.answers

        result = verified(traced, rules, build, lambda node: layers[node.layer])
        notes = rewrite_notes(traced, result)
        if (fault := traced.step_fault(result.model.graph)) is not None:
            messages = (*notes.messages, SLOW.format(fault)) if fault else notes.messages
            notes = replace(notes, messages=messages, has_step=not fault)
            result.model.has_step = notes.has_step
        made = Piece(result.model, traced.wrap, notes, traced.signature, traced.sources)
        return made, result.original

    return piece


def _in_parts(
    source: Source,
    model: Any,
    example: Any,
    error: Untraceable,
    qconfig: QConfigs,
    skip: Collection[Selector],
    rules: RuleSet,
) -> Preparation:
    """A part that fails its check gives way to the parts inside it."""
    refused: set[str] = set()
    while True:
        parts = source.trace_parts(model, example, error, refused)
        make, pieces = _pieces(parts, parts.traced, qconfig, skip, rules), {}
        for path in parts.traced:
            try:
                piece, _ = make(path)
            except Untraceable:
                refused.add(path)
                continue
            messages = (parts.reason, *piece.notes.messages)
            notes = replace(piece.notes, messages=messages, calls=parts.calls[path])
            pieces[path] = replace(piece, notes=notes)
        if len(pieces) == len(parts.traced):
            return Preparation(pieces, parts.original, parts.emptied())


def _parts_observer(preparation: Preparation) -> Callable[[Any], None]:
    """The model's state carries on from batch to batch, unless it does not suit the next one."""
    parts = preparation.parts
    assert parts is not None
    runner = parts.runner(preparation.observing())

    def observe(batch: Any) -> None:
        nonlocal runner
        arrays = parts.arrays(batch)
        try:
            runner(arrays)
        except GraphqError:
            (runner := parts.runner(preparation.observing()))(arrays)
        if len(preparation.seen) < _KEPT_BATCHES:
            preparation.seen.append([array.copy() for array in arrays])

    return observe


def rewrite_notes(traced: Traced, result: Verified[Any]) -> Notes:
    shapes = tuple(array.shape for array in result.original.example or ())
    return Notes((), dict(result.counts), shapes, None, result.messages, outline(traced.graph))


def _marks(owner: Traced | frontend.Parts, traces: Iterable[Traced], qconfig: QConfigs) -> Marks:
    """A model that comes with scales was trained with its other layers in float."""
    nodes = [node for traced in traces for node in traced.graph.nodes]
    weights = any(node.op in ops.WEIGHT_OPS and is_imported(node.inputs[1]) for node in nodes)
    trained = weights and any(
        node.op is ops.quantize and not node.inputs[0].is_const for node in nodes
    )
    return {"": None} if trained and qconfig is None else owner.marks


def calibrate(observe: Callable[[Any], object], batches: Iterable[Any]) -> None:
    from tqdm.auto import tqdm  # it takes a tenth of a second, which loading a file should not pay

    with tqdm(batches, "Calibrating", unit="batch", leave=False, delay=1) as bar:
        for position, batch in enumerate(bar):
            try:
                observe(batch)
            except GraphqError as error:
                raise GraphqError(f"Calibration batch {position}: {error}") from error


def merged(first: Preparation, others: Sequence[Preparation]) -> Preparation:
    """A preparation that has seen all that these have. They are left as they are."""
    if any(other.pieces.keys() != first.pieces.keys() for other in others):
        raise GraphqError("The prepared models differ; prepare each from the same model.")
    pieces = {}
    for path, piece in first.pieces.items():
        calibrator = piece.calibrator.merged([other.pieces[path].calibrator for other in others])
        pieces[path] = replace(piece, calibrator=calibrator)
    return replace(first, pieces=pieces)


def resumed(preparation: Preparation) -> Preparation:
    """Without the user's model, if that has been changed since, as by more training."""
    if preparation.original is None or preparation.parts is not None:
        return preparation
    calibrator = preparation.pieces[""].calibrator
    try:
        trials = Trials(preparation.original, calibrator.graph)
        is_same = not trials.fault(calibrator.answers, calibrator.graph)
    except GraphqError:
        is_same = False
    return preparation if is_same else replace(preparation, original=None)
