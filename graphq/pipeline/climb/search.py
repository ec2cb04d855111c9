"""How far to climb. The ladder's estimates propose, and a measurement of the model decides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from graphq.pipeline.climb.ladder import Ladder
from graphq.quant.rungs import Step, Steps

FLOOR_DB = 20.0
_GOAL_DB = 30.0
_SPARE_TIME = 0.1
_MARGIN_DB = 1.0  # aimed for beyond the floor, since a miss costs another compilation
_LEAST_GAIN_DB = 0.5
_LEAST_GAIN_BELOW_FLOOR_DB = 3.0

Measure = Callable[[Steps], float | None]
"""The typical example's ratio after some steps, if there is one to take."""


class _Result(NamedTuple):
    steps: Steps
    db: float


def climb(
    measure: Measure, ranked: Callable[[], Ladder], floor: float
) -> tuple[Steps, tuple[str, ...]]:
    """The steps to take, and a warning if they do not reach ``floor``."""
    if not floor or (start := measure({})) is None or start >= max(floor, _GOAL_DB):
        return {}, ()
    ladder = ranked()
    tried = _to_floor(ladder, measure, _Result({}, start), floor)
    if tried[-1].db >= floor:
        return _with_spare_time(ladder, measure, tried[-1]), ()
    best = max(result.db for result in tried)
    kept = next(result for result in tried if result.db > best - _LEAST_GAIN_BELOW_FLOOR_DB)
    return kept.steps, (
        f"The result has {kept.db:.1f} dB, short of min_sqnr={floor:g}, and more bits do not get "
        "it there: the rest of the error comes from widths or scales that were given, or the "
        "model's own answer is that unstable. Check the model's accuracy.",
    )


def _to_floor(ladder: Ladder, measure: Measure, start: _Result, floor: float) -> list[_Result]:
    """All that was tried. The last has reached ``floor``, or the top of the ladder."""
    tried, waiting = [start], ladder.after(())
    while (last := tried[-1]).db < floor:
        # The margin doubles with each miss, so poor estimates cost few compilations.
        wanted = floor - last.db + _MARGIN_DB * 2 ** (len(tried) - 1)
        steps = _gaining(ladder, last.steps, waiting, wanted, f"to reach {floor:g} dB")
        if len(steps) == len(last.steps) or (reached := measure(steps)) is None:
            break
        tried.append(_Result(steps, reached))
    return tried


def _with_spare_time(ladder: Ladder, measure: Measure, start: _Result) -> Steps:
    if start.db >= _GOAL_DB:
        return start.steps
    before = ladder.estimate(start.steps)
    cheap = ladder.after(start.steps, _SPARE_TIME * before.cost)
    purpose = f"to get nearer {_GOAL_DB:g} dB at little cost"
    steps = _gaining(ladder, start.steps, cheap, _GOAL_DB - start.db, purpose)
    if ladder.estimate(steps).harm >= before.harm * 10 ** (-_LEAST_GAIN_DB / 10):
        return start.steps
    reached = measure(steps)
    return steps if reached is not None and reached >= start.db + _LEAST_GAIN_DB else start.steps


def _gaining(
    ladder: Ladder, start: Steps, waiting: Iterable[Step], gain_db: float, purpose: str
) -> Steps:
    """``start`` and as many of ``waiting`` as should gain so much; all, if no harm is known."""
    steps = dict(start)
    allowed = ladder.estimate(steps).harm * 10 ** (-gain_db / 10)
    for step in waiting:
        steps[step] = purpose
        if ladder.estimate(steps).harm < allowed:
            break
    return steps
