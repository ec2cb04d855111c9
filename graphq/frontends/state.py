"""Finding what a model carries from one call to the next, which a graph would freeze."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from graphq.check.agreement import distance
from graphq.check.inputs import has_free_integers, sample, varied
from graphq.errors import Untraceable
from graphq.frontends.twins import SEQUENCES, Twins
from graphq.ir import Array, Graph

_SAME = 1e-5  # threads may add in another order each time
_LONG_HISTORY = 256
_MOST_SUSPECTS, _NAMED = 16, 3


def written_by(
    name: str,
    twins: Twins,
    fresh: Callable[[], Any],
    call: Callable[[Any, Sequence[Array]], list[Array]],
    graph: Graph,
    example: Sequence[Array],
) -> set[str]:
    """What calls of the model ``name`` write and no later answer depends on, such as a cache.

    ``fresh`` makes a twin. Any other change between calls is ``Untraceable``, which keeps the code
    that makes it in its framework.
    """

    def answer(twin: Any, arrays: Sequence[Array]) -> list[Array] | None:
        try:
            return call(twin, arrays)
        except Exception:  # a made-up input or a scrambled value may make anything go wrong
            return None

    def differ(a: list[Array] | None, b: list[Array] | None) -> bool:
        return (a is None) != (b is None) or distance(a or [], b or []) > _SAME

    def reads(names: Collection[str]) -> bool:
        """Whether a later answer would show those values, however many calls that takes."""
        answer(twin := fresh(), first)
        answer(twin, second)
        for key, value in list(twins.contents(twin)):
            if key in names:
                _scramble(twins, value)
        return differ(expected, answer(twin, first))

    model = fresh()
    before = _snapshot(twins, model)
    first: Sequence[Array] = sample(graph, example)
    if (expected := answer(model, first)) is None:
        expected = call(model := fresh(), first := example)
    second = varied(first, integers=has_free_integers(graph))
    once = _snapshot(twins, model)
    if not (written := _changed(before, once)) and _is_telling(first):
        return written
    later = answer(model, second)
    # A cache of what follows from the sizes has settled by now, and state has not.
    moving = _changed(once, _snapshot(twins, model))
    if not (written := written | moving):
        return written
    carried = [key for key in sorted(moving) if isinstance(once.get(key), numbers.Number)]
    if differ(answer(fresh(), second), later) or (moving and reads(moving)):
        suspects = sorted(moving or written)
        carried += [key for key in suspects[:_MOST_SUSPECTS] if reads([key])] or suspects
    if carried:
        names = " and ".join(map(repr, list(dict.fromkeys(carried))[:_NAMED]))
        raise Untraceable(
            f"Cannot trace {name}: each call changes its {names}, which later calls may depend "
            "on. Pass that state in as an argument and return the new one."
        )
    return written


def refuse_changed_objects(
    name: str, twins: Twins, arguments: Any, call: Callable[[Any], object]
) -> None:
    """An argument that is no tensor is a constant of the graph, unlike a cache that calls fill.

    ``call`` runs the model ``name`` on a copy of the ``arguments``.
    """
    before = _snapshot(twins, copy := twins.of(arguments))
    call(copy)
    if _changed(before, _snapshot(twins, copy)):
        raise Untraceable(
            f"Cannot trace {name}: it changes an object that it is given, such as a cache. Leave "
            "that out of the example."
        )


def updated(
    names: Sequence[str], given: Sequence[Array], after: Sequence[Array], known: Sequence[int]
) -> list[Array]:
    """The new values of the inputs that the graph is ``known`` to change, which must be all."""
    for index, (name, old, new) in enumerate(zip(names, given, after, strict=True)):
        if index not in known and not np.array_equal(old, new, equal_nan=old.dtype.kind == "f"):
            raise Untraceable(
                f"The model changes its input {name!r} in a way that tracing does not see; change "
                "a copy of it, or return the new value."
            )
    return [after[index] for index in known]


def _is_telling(arrays: Sequence[Array]) -> bool:
    """An example of zeros may leave a state of zeros as it was."""
    return all(x.size > 1 and x.min() < x.max() for x in arrays[:1])


def _snapshot(twins: Twins, model: Any) -> dict[str, Hashable]:
    def mark(value: Any) -> Hashable:
        if issubclass(type(value), twins.tensor) or type(value) is np.ndarray:
            data = value if type(value) is np.ndarray else twins.bytes_of(value)
            return tuple(value.shape), 0 if data.dtype.hasobject else zlib.crc32(
                data.ravel().view("B").data
            )
        if type(value) in (*SEQUENCES, set):
            return type(value).__name__, len(value)
        return repr(value) if value != value else value

    plain = (type(None), bool, int, float, str, set, *SEQUENCES, np.ndarray)
    return {
        name: mark(value)
        for name, value in twins.contents(model)
        if type(value) in plain or issubclass(type(value), twins.tensor | np.generic)
    }


def _changed(before: Mapping[str, Hashable], after: Mapping[str, Hashable]) -> set[str]:
    return {name for name, _ in before.items() ^ after.items()}


def _scramble(twins: Twins, value: Any) -> None:
    if type(value) in SEQUENCES:
        value.extend(list(value) * (_LONG_HISTORY // max(len(value), 1)))
    elif type(value) is np.ndarray and value.dtype.kind in "biuf":
        value[...] = value + 1000 if value.dtype.kind == "f" else value == 0
    elif issubclass(type(value), twins.tensor):
        twins.scramble(value)
