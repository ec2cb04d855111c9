"""The steps between a user's model and its quantized form, for one graph or for several."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphq import frameworks
from graphq.errors import GraphqError
from graphq.formats import Engine
from graphq.frameworks import Traced
from graphq.ir import Array, Graph, Node, ops
from graphq.patterns.loading import RuleSource, chosen
from graphq.quant.calibration import Calibrator
from graphq.quant.conversion import Conversion
from graphq.quant.notes import LayerNote, Notes
from graphq.quant.placement import is_imported
from graphq.quant.selection import Key, Layers, Marks, QConfigs, choose
from graphq.quant.tuning import fewest_in_float, harms
from graphq.report import outline
from graphq.rewrite import Rewritten, rewrite

_log = logging.getLogger("graphq")
_UNTRACED = "it is outside the parts of the model that could be traced"


@dataclass(frozen=True)
class Piece:
    """One traced graph under calibration, with the way back to a model."""

    calibrator: Calibrator
    wrap: Callable[[frameworks.Engine], Any]
    notes: Notes


@dataclass(frozen=True)
class Preparation:
    """A model as one piece under the path ``""``, or as the ``parts`` of it that can be traced."""

    pieces: Mapping[str, Piece]
    parts: Any = None

    def model(self, engines: Iterable[frameworks.Engine]) -> Any:
        """A model like the user's, with an engine for each piece."""
        pairs = zip(self.pieces.items(), engines, strict=True)
        wrapped = {path: piece.wrap(engine) for (path, piece), engine in pairs}
        return wrapped[""] if self.parts is None else self.parts.assemble(wrapped)

    def observing(self) -> Any:
        return self.model(piece.calibrator for piece in self.pieces.values())

    @property
    def examples(self) -> int:
        return max(piece.calibrator.examples for piece in self.pieces.values())


def prepared(
    model: Any, example: Any, qconfig: QConfigs, skip: Collection[Key], rules: RuleSource
) -> tuple[Preparation, Callable[[Any], object]]:
    """The model traced and rewritten, and a function that calibrates it on one batch."""
    rule_set = chosen(rules)
    parts: frameworks.Parts | None
    try:
        whole = frameworks.trace(model, example)
    except frameworks.Untraceable as error:
        parts = frameworks.parts(model, example, error)
        traces, types, arrays = parts.traced, parts.layers, None
    else:
        parts, traces, types, arrays = None, {"": whole}, whole.layers, whole.arrays(example)
    names = {name for t in traces.values() for n in t.graph.nodes for name in (n.layer, *n.fused)}
    marks = _marks(parts or whole, traces.values(), qconfig)
    layers = choose(Layers.of(names, types), qconfig, skip, marks)

    def piece(traced: Traced) -> Piece:
        result = rewrite(traced.graph, rule_set, inputs=arrays, group=lambda n: layers[n.layer])
        outputs = frozenset(getattr(traced, "quantized_outputs", ()))
        notes = replace(_notes(traced, result, arrays), messages=(parts.reason,) if parts else ())
        return Piece(Calibrator(result.graph, layers, outputs), traced.wrap, notes)

    preparation = Preparation({path: piece(traced) for path, traced in traces.items()}, parts)
    if parts is None:
        return preparation, lambda batch: preparation.pieces[""].calibrator(whole.arrays(batch))
    observing = preparation.observing()
    return preparation, lambda batch: parts.run(observing, batch)


def fused(model: Any, example: Any, rules: RuleSource) -> Any:
    """The model after the float rewrites."""
    rule_set = chosen(rules)
    traced = frameworks.trace(model, example)
    arrays = None if example is None else traced.arrays(example)
    result = rewrite(traced.graph, rule_set, inputs=arrays)
    emitted = traced.emit(result.graph)
    vars(emitted)["_notes"] = _notes(traced, result, arrays)
    return emitted


def _notes(traced: Traced, result: Rewritten, arrays: Sequence[Array] | None) -> Notes:
    shapes = tuple(array.shape for array in arrays or ())
    return Notes(rules=dict(result.counts), shapes=shapes, before=outline(traced.graph))


def _marks(owner: Any, traces: Iterable[Traced], qconfig: QConfigs) -> Marks:
    """A model that comes with scales was trained with its other layers in float."""
    nodes = [node for traced in traces for node in traced.graph.nodes]
    weights = any(node.op in ops.WEIGHT_OPS and is_imported(node.inputs[1]) for node in nodes)
    trained = weights and any(
        node.op is ops.quantize and not node.inputs[0].is_const for node in nodes
    )
    return {"": None} if trained and qconfig is None else getattr(owner, "marks", {})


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


def converted(
    preparation: Preparation, evaluate: Callable[[Any], float] | None = None, max_drop: float = 0
) -> Any:
    """The quantized model. With ``evaluate``, its score is at most ``max_drop`` below float's."""
    pieces = list(preparation.pieces.values())
    conversions = [Conversion(piece.calibrator) for piece in pieces]
    in_float: Mapping[Node, str] = {}
    tuned: tuple[str, ...] = ()
    if evaluate is not None:
        in_float, tuned = _tuned(preparation, conversions, evaluate, max_drop)
    engines: list[tuple[Engine, tuple[str, ...]]] = []
    for piece, conversion in zip(pieces, conversions, strict=True):
        graph, found = conversion.finished(in_float)
        messages = (*piece.notes.messages, *found.messages, *tuned)
        layers = _with_merged(found.layers, conversion.placement.choices, piece.notes.before)
        if preparation.parts is not None and not engines:
            layers += tuple(LayerNote(name, _UNTRACED) for name in preparation.parts.left)
        notes = replace(piece.notes, layers=layers, sqnr_db=found.sqnr_db, messages=messages)
        engines.append((Engine(graph, notes), messages))
    for message in dict.fromkeys(message for _, messages in engines for message in messages):
        _log.log(logging.INFO if message in tuned else logging.WARNING, "graphq: %s", message)
    return preparation.model(engine for engine, _ in engines)


def _with_merged(
    notes: Sequence[LayerNote], nodes: Iterable[Node], before: Graph | None
) -> tuple[LayerNote, ...]:
    products = (*ops.WEIGHT_OPS, ops.matmul)
    weighted = {node.layer for node in (before.nodes if before else ()) if node.op in products}
    return tuple(
        replace(note, merged=tuple(n for n in node.fused if n in weighted and n != node.layer))
        for note, node in zip(notes, nodes, strict=True)
    )


def _tuned(
    preparation: Preparation,
    conversions: Sequence[Conversion],
    evaluate: Callable[[Any], float],
    max_drop: float,
) -> tuple[Mapping[Node, str], tuple[str]]:
    def score(graphs: Iterable[Graph]) -> float:
        answer = evaluate(preparation.model(map(Engine, graphs)))
        try:
            return float(answer)
        except (TypeError, ValueError, RuntimeError):
            raise GraphqError(
                f"evaluate gave a {type(answer).__name__}; it must give one number, higher being "
                "better."
            ) from None

    def reasons(layers: Iterable[Node]) -> dict[Node, str]:
        return dict.fromkeys(layers, f"needed in float to meet max_drop={max_drop:g}")

    def drop(layers: Sequence[Node]) -> float:
        reached = score(conversion.graph(reasons(layers)) for conversion in conversions)
        return math.inf if math.isnan(reached) else exact - reached

    def rank() -> list[Node]:
        harm = {layer: value for each in conversions for layer, value in harms(each).items()}
        return sorted(harm, key=harm.__getitem__, reverse=True)

    exact = score(conversion.calibrator.graph for conversion in conversions)
    if not math.isfinite(exact):
        raise GraphqError(
            f"evaluate gave {exact} for the float model; it must give a finite score."
        )
    layers, left = fewest_in_float(rank, drop, max_drop)
    return reasons(layers), (
        f"The score is {exact - left:.6g} against float's {exact:.6g}, with {len(layers)} layer(s) "
        f"returned to float for max_drop={max_drop:g}.",
    )
