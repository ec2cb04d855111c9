"""How far to climb. The ladder's estimates propose, and a measurement of the model decides."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from graphq.pipeline.climb.ladder import Ladder
from graphq.quant.rungs import Step, Steps

FLOOR_DB = 20.0
_FLOOR_OF_NIBBLES_DB = 12.0  # one layer of 4-bit weights alone has little over 20
_GOAL_DB = 30.0
_GOAL_FOR_TEXT_DB = 33.0  # each token is chosen from the logits, and all the later ones follow it
_SPARE_TIME = 0.1
_SPARE_NIBBLES = 0.06  # the share of the 4-bit weights that may stay at 8 above the floor
_SURE_DB = 3.0  # by which an estimate may be off
_MARGIN_DB = 1.0  # aimed for beyond the floor, since a miss costs another compilation
_FLATTERY_DB = 3.0  # by which variations of what calibration saw do better than new data
_LEAST_GAIN_DB = 0.5
_LEAST_GAIN_BELOW_FLOOR_DB = 3.0

Measure = Callable[[Steps], float | None]
"""The typical example's ratio after some steps, if there is one to take."""


class _Result(NamedTuple):
    steps: Steps
    db: float


class _Aim(NamedTuple):
    """To get ``beyond`` the ``floor`` at any cost, and toward the ``goal`` within a budget."""

    floor: float
    beyond: float
    goal: float
    budget: float | None = None


def climb(
    measure: Measure,
    ranked: Callable[[], Ladder],
    floor: float | None,
    is_made_up: bool = False,
    writes_text: bool = False,
) -> tuple[Steps, tuple[str, ...]]:
    """The steps to take, and a warning if they do not reach ``floor``.

    What ``measure`` tries ``is_made_up`` if no real example was held out for it. With no ``floor``
    the usual one holds for all but the rounding of 4-bit weights, which has a lower one.
    """
    goal = _GOAL_FOR_TEXT_DB if writes_text else _GOAL_DB
    aim = _Aim(FLOOR_DB if floor is None else floor, _FLATTERY_DB * is_made_up, goal)
    if not aim.floor or (start := measure({})) is None or start >= max(aim.floor, goal):
        return {}, ()
    ladder, first = ranked(), _Result({}, start)
    if not (in_bytes := dict.fromkeys(ladder.byte_steps, f"to get nearer {aim.floor:g} dB")):
        return _from(first, ladder, measure, aim)
    now, then = ladder.estimate(()), ladder.estimate(in_bytes)
    # Unless 4 bits are plainly all that is wrong, the rest climbs first, as it would without them.
    wanted = max(aim.floor - start, 0) + _SURE_DB
    if then.harm >= now.harm * 10 ** (-wanted / 10) and (plain := measure(in_bytes)) is not None:
        steps, warnings = _from(_Result(in_bytes, plain), ladder, measure, aim)
        if warnings:
            return steps, warnings
        if others := {step: purpose for step, purpose in steps.items() if step not in in_bytes}:
            first = _Result(others, measure(others) or 0)
    lower = _FLOOR_OF_NIBBLES_DB if floor is None else floor
    budget = _SPARE_NIBBLES * (then.cost - now.cost)
    return _from(first, ladder, measure, aim._replace(floor=lower, budget=budget))


def _from(
    start: _Result, ladder: Ladder, measure: Measure, aim: _Aim
) -> tuple[Steps, tuple[str, ...]]:
    floor = aim.floor
    tried = _to_floor(ladder, measure, start, floor, aim.beyond)
    if (best := max(result.db for result in tried)) >= floor:
        enough = next(result for result in tried if result.db >= max(floor, best - _MARGIN_DB))
        return _with_spare_time(ladder, measure, enough, aim), ()
    kept = next(result for result in tried if result.db > best - _LEAST_GAIN_BELOW_FLOOR_DB)
    return kept.steps, (
        f"The result has {kept.db:.1f} dB, short of min_sqnr={floor:g}, and more bits do not get "
        "it there: the rest of the error comes from widths or scales that were given, or the "
        "model's own answer is that unstable. Check the model's accuracy.",
    )


def _to_floor(
    ladder: Ladder, measure: Measure, start: _Result, floor: float, beyond: float
) -> list[_Result]:
    """All that was tried. The last is so far ``beyond`` the floor, or at the top of the ladder."""
    tried, waiting = [start], ladder.after(start.steps)
    while (last := tried[-1]).db < floor + beyond:
        # The margin doubles with each miss, so poor estimates cost few compilations.
        wanted = floor + beyond - last.db + _MARGIN_DB * 2 ** (len(tried) - 1)
        steps = _gaining(ladder, last.steps, waiting, wanted, f"to reach {floor:g} dB")
        if len(steps) == len(last.steps) or (reached := measure(steps)) is None:
            break
        tried.append(_Result(steps, reached))
    return tried


def _with_spare_time(ladder: Ladder, measure: Measure, start: _Result, aim: _Aim) -> Steps:
    if start.db >= aim.goal:
        return start.steps
    before = ladder.estimate(start.steps)
    cheap = ladder.after(
        start.steps, _SPARE_TIME * before.cost if aim.budget is None else aim.budget
    )
    purpose = f"to get nearer {aim.goal:g} dB at little cost"
    steps = _gaining(ladder, start.steps, cheap, aim.goal - start.db, purpose)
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
