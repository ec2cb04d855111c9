"""Climbing until a model's score is within a limit."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphq.errors import GraphqError
from graphq.pipeline.candidates import Candidates
from graphq.quant.rungs import Step, Steps

_PRUNING_CALLS = 4


def tune(
    candidates: Candidates, start: Steps, evaluate: Callable[[Any], float], max_drop: float
) -> tuple[Steps, tuple[str]]:
    """``start`` with the further steps that the score needs, and a message on the score."""

    def score(model: Any) -> float:
        answer = evaluate(model)
        try:
            return float(answer)
        except (TypeError, ValueError, RuntimeError):
            raise GraphqError(
                f"evaluate gave a {type(answer).__name__}; it must give one number, higher being "
                "better."
            ) from None

    def taken(steps: Iterable[Step]) -> Steps:
        return {**start, **dict.fromkeys(steps, f"to meet max_drop={max_drop:g}")}

    def drop(steps: Sequence[Step]) -> float:
        reached = score(candidates.after(taken(steps)).model)
        return math.inf if math.isnan(reached) else exact - reached

    exact = score(candidates.preparation.in_float())
    if not math.isfinite(exact):
        raise GraphqError(
            f"evaluate gave {exact} for the float model; it must give a finite score."
        )
    steps, left = fewest_steps(lambda: candidates.ladder.after(start), drop, max_drop)
    return taken(steps), (
        f"The score is {exact - left:.6g} against float's {exact:.6g}, after {len(steps)} step(s) "
        f"to 16 bits or to float for max_drop={max_drop:g}.",
    )


def fewest_steps(
    rank: Callable[[], Iterable[Step]], drop: Callable[[Sequence[Step]], float], limit: float
) -> tuple[Sequence[Step], float]:
    """The steps to take, and the drop in score that is then left.

    ``rank`` orders the steps, best first. ``drop`` is called about 2 log2(n) + 4 times
    where n of them are needed.
    """
    drops: dict[tuple[Step, ...], float] = {}

    def holds(steps: Sequence[Step]) -> bool:
        drops[tuple(steps)] = value = drop(steps)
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
    # The ranking is by noise, which the score need not follow: some steps may not be needed.
    for step in ranked[: count - 1][::-1][:_PRUNING_CALLS]:
        if holds(fewer := [other for other in chosen if other is not step]):
            chosen = fewer
    return chosen, drops[tuple(chosen)]


def _missed(drops: dict[tuple[Step, ...], float], limit: float) -> str:
    best = min(drops, key=lambda steps: (drops[steps], len(steps)))
    return (
        f"max_drop={limit:g} cannot be met with any layer in integers: the smallest drop reached "
        f"was {drops[best]:.4g}, after {len(best)} step(s). Raise max_drop, or evaluate on "
        "more data if the score is noisy."
    )
