"""Returning the most harmful layers to float until a model's score is within a limit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from graphq.check.fidelity import decibels
from graphq.errors import GraphqError
from graphq.ir import BOOL, Array, Graph, Node, TensorType, ancestors, ops, rewired
from graphq.lowering import Program
from graphq.pipeline.preparation import Piece, Preparation
from graphq.quant.config import QConfig
from graphq.quant.conversion import Conversion
from graphq.quant.insertion import insert
from graphq.quant.placement import is_imported

_PRUNING_CALLS = 4


def tune(
    preparation: Preparation,
    conversions: Sequence[Conversion],
    evaluate: Callable[[Any], float],
    max_drop: float,
) -> tuple[Mapping[Node, str], tuple[str]]:
    """The layers to leave in float, each with the reason, and a message on the score."""

    def score(graphs: Iterable[Graph]) -> float:
        answer = evaluate(
            preparation.model(map(Piece.compiled, preparation.pieces.values(), graphs))
        )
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
        harm = {layer: value for each in conversions for layer, value in _harms(each).items()}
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


def _harms(conversion: Conversion) -> dict[Node, float]:
    """For each int8 layer, the noise it alone leaves in the outputs, as a share of the signal."""
    placement = conversion.placement
    source, (_, images) = placement.graph, insert(placement, conversion.operands)
    layers = [
        node
        for node, choice in placement.choices.items()
        if isinstance(choice, QConfig) and not is_imported(node.inputs[1])
    ]
    switches = {
        layer: ops.input_(name=f"int8_{position}", type=TensorType(BOOL, ()))
        for position, layer in enumerate(layers)
    }

    # One graph holds every layer in both precisions, so the whole ranking compiles once.
    def switched(old: Node, new: Node) -> Node:
        if old not in switches:
            return new
        done = {images[x]: operand for x, operand in zip(old.inputs, new.inputs, strict=True)}
        for node in ancestors([images[old]], stop=set(done)):
            done[node] = rewired(node, done)
        return ops.where(switches[old], done[images[old]], new)

    outputs = source.rebuild(switched).outputs
    program = Program(Graph((*source.inputs, *switches.values()), outputs, source.guards))

    def run(int8: Node | None) -> list[Array]:
        flags = [np.asarray(layer is int8) for layer in layers]
        return [y for batch in conversion.calibrator.kept for y in program([*batch, *flags])]

    exact = run(None)
    ratios = {layer: decibels(exact, run(layer)) for layer in layers}
    return {layer: 0 if db is None else 10 ** (-db / 10) for layer, db in ratios.items()}


def fewest_in_float(
    rank: Callable[[], Sequence[Node]], drop: Callable[[Sequence[Node]], float], limit: float
) -> tuple[Sequence[Node], float]:
    """The layers to leave in float, and the drop in score that is then left.

    ``rank`` orders the layers, most harmful first. ``drop`` is called about 2 log2(n) + 4 times
    where n of them are needed.
    """
    drops: dict[tuple[Node, ...], float] = {}

    def holds(layers: Sequence[Node]) -> bool:
        drops[tuple(layers)] = value = drop(layers)
        return value <= limit or math.isclose(value, limit)

    if holds(()):
        return (), drops[()]
    ranked = list(rank())
    failed, count = 0, 1
    while not (count < len(ranked) and holds(ranked[:count])):
        if count >= len(ranked) - 1:
            raise GraphqError(_missed(drops, limit))
        failed, count = count, min(2 * count, len(ranked) - 1)
    while count - failed > 1:
        middle = (failed + count) // 2
        failed, count = (failed, middle) if holds(ranked[:middle]) else (middle, count)
    chosen = ranked[:count]
    # The ranking is by noise, which the score need not follow: some layers may not be needed.
    for layer in ranked[: count - 1][::-1][:_PRUNING_CALLS]:
        if holds(fewer := [other for other in chosen if other is not layer]):
            chosen = fewer
    return chosen, drops[tuple(chosen)]


def _missed(drops: dict[tuple[Node, ...], float], limit: float) -> str:
    best = min(drops, key=lambda layers: (drops[layers], len(layers)))
    return (
        f"max_drop={limit:g} cannot be met with any layer in int8: the smallest drop reached was "
        f"{drops[best]:.4g}, with {len(best)} layer(s) in float. Raise max_drop, or evaluate on "
        "more data if the score is noisy."
    )
