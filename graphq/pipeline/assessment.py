"""How a quantized model does against the user's own, for the report: its error and its speed."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphq.check.fidelity import Powers, powers, spread, typical_and_worst
from graphq.check.inputs import has_free_integers, largest_tensor, sample, varied, within_columns
from graphq.check.original import Original
from graphq.check.streams import Stream
from graphq.errors import GraphqError
from graphq.ir import Array, Graph
from graphq.model import Runner
from graphq.notes import Notes, Speed
from graphq.quant.calibration.padding import real_positions, visibilities
from graphq.signature import Carried

_FEWEST = 4
# Where the examples' figures differ so much, a few hard inputs hold most of the error, and a small
# sample has none of them.
_UNEVEN_DB, _FOR_UNEVEN = 4, 64
_POOR_DB = 12
_LONG_RUN = 64
_TIMED_VALUES = 2**22  # in one tensor


@dataclass(frozen=True)
class Examples:
    """Inputs that did not set the ranges: those ``held_out``, and others made from those ``seen``.

    ``graph`` is the float graph, if the model is one.
    """

    held_out: Sequence[Sequence[Array]]
    seen: Sequence[Sequence[Array]]
    graph: Graph | None = None

    def variations(self) -> Iterator[Sequence[Array]]:
        integers = self.graph is not None and has_free_integers(self.graph)
        sources = self.held_out if len(self.held_out) >= _FEWEST else self.seen
        for seed, example in enumerate(itertools.cycle(sources), 1):
            other = varied(example, seed, integers)
            yield within_columns(other, sources, seed) if len(sources) >= _FEWEST else other

    def unseen(self) -> list[Sequence[Array]]:
        """All that are held out, and variations where those are few."""
        missing = max(0, _FEWEST - len(self.held_out))
        return [*self.held_out, *itertools.islice(self.variations(), missing)]


@dataclass(frozen=True)
class Fidelity:
    """``continuous_db`` is that of the last floats before any labels or chosen boxes."""

    typical_db: float
    worst_db: float
    measured_on: str
    continuous_db: float | None = None

    @property
    def is_poor(self) -> bool:
        return self.typical_db < _POOR_DB


def fidelity(original: Original, runner: Runner, examples: Examples) -> Fidelity | None:
    """Both models get the same inputs in the same order, so that any state of theirs is alike."""
    exact = original.start()
    found: list[list[Powers]] = []

    def measure(inputs: Iterable[Sequence[Array]]) -> None:
        for arrays in inputs:
            with contextlib.suppress(GraphqError):  # either may refuse what is made up
                with original.seeded():
                    expected = exact(arrays)
                with original.seeded():
                    answers = runner(arrays)
                found.append(_powers(examples.graph, arrays, expected, answers))

    measure(examples.held_out)
    held, variations = len(found), examples.variations()
    measure(itertools.islice(variations, max(0, _FEWEST - held)))
    if (ratios := typical_and_worst(found)) is None:
        return None
    if held and spread(found) > _UNEVEN_DB:
        measure(itertools.islice(variations, _FOR_UNEVEN))
        ratios = min(ratios, typical_and_worst(found) or ratios)  # made-up ones may be easier
    sources = {"held-out calibration example": held, "made-up variation": len(found) - held}
    if held < _FEWEST <= len(examples.seen):
        # Variations are quieter than their sources, which some models find much easier.
        found.clear()
        measure(examples.seen[:_FEWEST])
        ratios = min(ratios, typical_and_worst(found) or ratios)
    counts = (f"{n} {what}{'s' * (n > 1)}" for what, n in sources.items() if n)
    return Fidelity(*ratios, " and ".join(counts))


def over_time(
    exact: Runner, near: Runner, carried: Sequence[Carried], seen: Sequence[Sequence[Array]]
) -> Fidelity | None:
    """Of the later calls in a long run, where each runner's errors come back in its own state.

    ``seen`` are the first batches of the calibration, each with its state.
    """
    count, found = len(carried), []
    shapes = [x.shape for x in seen[0]]
    chunks = [batch[:-count] for batch in seen if [x.shape for x in batch] == shapes]
    streams = [Stream(runner, carried, seen[0][-count:]) for runner in (exact, near)]
    with contextlib.suppress(GraphqError):  # a model need not run for so long
        for seed, chunk in zip(range(_LONG_RUN), itertools.cycle(chunks)):
            arrays = varied(chunk, seed, integers=False)
            found.append(list(map(powers, *(stream(arrays) for stream in streams))))
    ratios = typical_and_worst(found[len(found) // 2 :])
    return ratios and Fidelity(*ratios, f"a made-up run of {len(found)} calls")


def with_fidelity(notes: Notes, found: Fidelity | None) -> Notes:
    if found is None:
        return notes
    return replace(
        notes,
        sqnr_db=found.typical_db,
        worst_sqnr_db=found.worst_db,
        measured_on=found.measured_on,
        messages=(*notes.messages, *_poor_result(found)),
    )


def output_masks(graph: Graph, arrays: Sequence[Array]) -> list[Any]:
    """For each output, an index that leaves out the positions that an attention mask hides."""
    real = real_positions(graph, visibilities(graph), arrays)
    return [real.get(output.shape[:2], ...) for output in graph.outputs]


def _powers(
    graph: Graph | None, arrays: Sequence[Array], exact: Sequence[Array], near: Sequence[Array]
) -> list[Powers]:
    masks = [...] * len(exact) if graph is None else output_masks(graph, arrays)
    triples = zip(exact, near, masks, strict=False)
    return [powers(a[m], b[m]) if a.shape == b.shape else Powers() for a, b, m in triples]


def _poor_result(found: Fidelity) -> tuple[str, ...]:
    if not found.is_poor:
        return ()
    if found.continuous_db is not None and found.continuous_db >= _POOR_DB:
        return (
            f"The result has only {found.typical_db:.0f} dB, as a small error can change which "
            f"labels or boxes are chosen, or their order. The values that they are chosen by have "
            f"{found.continuous_db:.0f} dB. To hold the model to its own score, use evaluate=.",
        )
    return (
        f"On a typical example the int8 result is {10 ** (-found.typical_db / 20):.0%} off the "
        "float one. Check the model's accuracy; min_sqnr=, or evaluate= with max_drop=, gives the "
        "most harmful layers more bits.",
    )


def with_speed(notes: Notes, original: Original, model: Any, graph: Graph | None) -> Notes:
    """On the example, or on its first rows if it is large. ``model`` is called many times."""
    if original.timed is None or (arrays := original.example) is None:
        return notes
    if graph is not None:
        arrays = sample(graph, arrays) if largest_tensor(graph, arrays) > _TIMED_VALUES else arrays
    try:
        seconds = original.timed(None, arrays), original.timed(model, arrays)
    except Exception:  # the user's code may raise anything at being called again and again
        return notes
    return replace(notes, speed=Speed(*seconds, tuple(x.shape for x in arrays)))
