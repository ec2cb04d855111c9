"""Which sizes would do in the place of those that a graph refuses.

Guards are any polynomials, so nothing is solved: sizes are tried, and each one named has passed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from graphq.errors import GraphqError
from graphq.ir.node import Node
from graphq.ir.size import Guard, symbol_name

_Works: TypeAlias = Callable[[int], bool]
_FURTHEST, _LONGEST_PERIOD = 512, 256
_MOST_CHECKS = 300_000  # of a guard, in all; it takes a few microseconds


def size_advice(inputs: Sequence[Node], guards: Sequence[Guard], given: Mapping[str, int]) -> str:
    """A sentence for each of the sizes ``given`` that must change; or nothing, if none is found."""
    trial = _Trial(guards)
    if (fitting := next(filter(trial, _alternatives(trial, given)), None)) is None:
        return ""
    for name, size in given.items():
        if trial(fitting | {name: size}):
            fitting[name] = size
    places = {
        symbol_name(size): f"axis {axis} of input {node.attrs['name']!r}"
        for node in reversed(inputs)
        for axis, size in enumerate(node.shape)
    }

    def sentence(name: str) -> str:
        works = functools.cache(lambda size: size > 0 and trial(fitting | {name: size}))
        rule = _rule(works, given[name], fitting[name])
        return f"The {name} ({places[name]}) is {given[name]}, but {name} {rule}."

    return " ".join(sentence(name) for name in given if fitting[name] != given[name])


class _Trial:
    """Whether sizes meet the guards. The one that failed last is likeliest to fail again."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        self.guards = list({str(guard): guard for guard in guards}.values())
        self._checks = 0

    def __call__(self, sizes: Mapping[str, int]) -> bool:
        known = dict(sizes)
        for position, guard in enumerate(self.guards):
            self._checks += 1
            if self._checks > _MOST_CHECKS or not _holds(guard, known):
                self.guards.insert(0, self.guards.pop(position))
                return False
        return True


def _holds(guard: Guard, known: dict[str, int]) -> bool:
    try:
        return guard.holds(known)
    except GraphqError:  # it divides by zero
        return False


def _alternatives(trial: _Trial, given: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """Other sizes, with those that the failing guards name changed one by one or all together."""
    failing = [guard for guard in trial.guards if not _holds(guard, dict(given))]
    named = [name for name in given if any(name in guard.symbols for guard in failing)]
    names = sorted(named, key=lambda name: name.startswith("batch"))
    sides = (side for guard in failing for side in (guard.left, guard.right))
    landmarks = [*(side for side in sides if isinstance(side, int)), *given.values()]
    landmarks = [size for size in (*landmarks, *(2**n for n in range(24))) if size > 0]
    groups = [[name for name in names if not name.startswith("batch")], names]
    for group in (*([name] for name in groups[0]), *groups):
        for step in range(1, _LONGEST_PERIOD + 1):
            yield {**given, **{name: (given[name] // step + 1) * step for name in group}}
        for size in landmarks:
            yield {**given, **dict.fromkeys(group, size)}


def _nearest(works: _Works, size: int, direction: int, fitting: int) -> int | None:
    """On one side of ``size``. If none is near, it closes in from ``fitting`` in halving steps."""
    near = range(size + direction, size + direction * _FURTHEST, direction)
    if (found := next(filter(works, near), None)) or (fitting - size) * direction < 0:
        return found
    for step in (direction << bit for bit in reversed(range(abs(fitting - size).bit_length()))):
        if abs(step) < abs(fitting - size) and works(fitting - step):
            fitting -= step
    return fitting


def _rule(works: _Works, size: int, fitting: int) -> str:
    below, above = (_nearest(works, size, side, fitting) for side in (-1, 1))
    if above and (period := _period(works, above)):
        up, down = -(-above // period) * period, size // period * period
        least = f", and at least {up}" if up > down + period else ""
        nearest = [n for n in (down, up) if works(n)]
        others = [n for n in (below, above) if n and n not in nearest]
        also = f" ({_either(others)} would do too)" if others else ""
        return f"must be a multiple of {period}{least}: try {_either(nearest)}{also}"
    if below and above:
        period = above - below
        if below % period and works(above + period) and not works(above + 1):
            rule = f"must be {below % period} more than a multiple of {period}"
        else:
            rule = "cannot be that"
        return f"{rule}: try {below} or {above}"
    only, onward = (above, 1) if above else (below or fitting, -1)
    if _nearest(works, only, onward, only - onward) is None:
        return f"must be {only}"
    return f"must be at {'least' if above else 'most'} {only}: try {only}"


def _period(works: _Works, first: int) -> int | None:
    """The least number whose multiples work from ``first`` on, where not every size does."""
    for period in range(2, _LONGEST_PERIOD + 1):
        start = -(-first // period) * period
        if all(works(start + count * period) for count in range(8)):
            return None if all(map(works, range(start, start + period))) else period
    return None


def _either(sizes: Sequence[int]) -> str:
    return " or ".join(map(str, sizes))
