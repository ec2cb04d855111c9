"""The inputs on which a float graph is run against the user's model, and what counts as wrong."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from graphq.caching import cached_property
from graphq.check.agreement import TOLERANCE, distance
from graphq.check.inputs import has_free_integers, nudged, sample, second_inputs, suits
from graphq.check.original import Original, Unavailable
from graphq.check.stand_ins import stand_ins, usual_shapes
from graphq.errors import GraphqError, Untraceable
from graphq.ir import Array, Graph, Node, ops, reference
from graphq.model import Runner

_ROUNDINGS = 16  # how far a half-precision model's own errors add up, in steps of its type
_FAKE_QUANTIZED = 0.1  # a value on the edge between two levels may fall either way, and spreads
_NUDGES, _MARGIN = 2, 4
_FLIPS = 0.01
_TILT, _TILT_MARGIN = 1 + 2**-14, 2
_STEPS = (ops.floor, ops.ceil, ops.rint, ops.floor_div, ops.host)
_SIDES = (64, 96, 48, 32, 224, 640)


@dataclass(frozen=True)
class _Trial:
    original: Original
    arrays: Sequence[Array]
    expected: Sequence[Array]

    @cached_property
    def sensitivity(self) -> float:
        """How far rounding alone moves the model's answer, which no graph can be held to."""
        original, moves = self.original, [0.0]
        again = distance(self.expected, _ask(original, self.arrays))
        if again > max(TOLERANCE, original.precision):
            raise Untraceable(
                f"Cannot trace {original.name}: it answers the same input differently each time. "
                "Pass its state in as an argument, and draw random numbers with tensor ops."
            )
        for seed in range(_NUDGES):
            with contextlib.suppress(GraphqError):
                near = nudged(self.arrays, seed, original.precision)
                moves.append(distance(self.expected, _ask(original, near)))
        return max(moves)


class Trials:
    """The example, or as much of it as is cheap to run, and one input made from that."""

    def __init__(self, original: Original, graph: Graph) -> None:
        self.original = original
        if (example := original.example) is None:
            found = self._accepted(_made_up(graph), required=True)
        else:
            found = self._accepted([sample(graph, example), example], required=True)
        self._trials = found + (found and self._accepted(second_inputs(graph, found[0].arrays)))
        is_rounded = any(node.op is ops.quantize for node in graph.nodes)
        self._tolerance = max(
            TOLERANCE, _ROUNDINGS * original.precision, _FAKE_QUANTIZED * is_rounded
        )
        self._rounded = graph if is_rounded else None
        self._flips = _FLIPS if any(map(_is_step, graph.nodes)) else 0

    @property
    def inputs(self) -> list[Sequence[Array]]:
        return [trial.arrays for trial in self._trials]

    def fault(self, runner: Runner, graph: Graph) -> str:
        """How ``runner``, which computes ``graph``, is wrong; or nothing."""
        for trial, which in zip(self._trials, ("the example", "a second input"), strict=False):
            try:
                with self.original.seeded():
                    found = runner(trial.arrays)
            except GraphqError as error:
                if trial is self._trials[0] and self.original.example is not None:
                    return f"it fails on the example ({str(error).rstrip('.')})"
                continue  # to refuse a made-up input is no wrong answer
            names = graph.output_names or [f"output {i}" for i in range(len(found))]
            if len(found) != len(trial.expected):
                return f"on {which} it gives {len(found)} tensors, not {len(trial.expected)}"
            for name, a, b in zip(names, trial.expected, found, strict=False):
                off = distance([a], [b], self._flips)
                if off > self._tolerance and not self._is_rounding(off, trial):
                    how = f"is {off:.2%} off" if a.shape == b.shape else f"has shape {b.shape}"
                    return f"on {which}, {name!r} {how}"
        return ""

    def _is_rounding(self, off: float, trial: _Trial) -> bool:
        if off <= _MARGIN * trial.sensitivity:
            return True
        return self._rounded is not None and off <= _TILT_MARGIN * self._spread

    @cached_property
    def _spread(self) -> float:
        """How far a few values that fall to the next level move a graph with trained scales.

        A nudge to the input cannot show that, as the first rounding undoes it.
        """

        def tilted(_: Node, node: Node) -> Node:
            is_data = node.op is ops.quantize and not node.inputs[0].is_const
            return node.with_inputs(node.inputs[0] * _TILT, *node.inputs[1:]) if is_data else node

        def answer(graph: Graph, trial: _Trial) -> list[Array]:
            with self.original.seeded():
                return reference.run(graph, trial.arrays)

        assert self._rounded is not None
        plain, other, moves = self._rounded, self._rounded.rebuild(tilted), [0.0]
        for trial in self._trials:
            with contextlib.suppress(GraphqError):
                moves.append(distance(answer(plain, trial), answer(other, trial)))
        return max(moves)

    def refusal(self, fault: str) -> Untraceable:
        return Untraceable(
            f"The graph traced from {self.original.name} does not compute what the model does: "
            f"{fault}. Look for code that runs differently while it is traced."
        )

    def _accepted(self, inputs: Iterable[Sequence[Array]], required: bool = False) -> list[_Trial]:
        """The first of ``inputs`` that the model takes."""
        refusal = None
        for arrays in inputs:
            try:
                return [_Trial(self.original, arrays, _ask(self.original, arrays))]
            except Untraceable:
                raise
            except GraphqError as error:
                refusal = error
        is_given = self.original.example is not None
        if required and refusal and (is_given or isinstance(refusal, Unavailable)):
            raise refusal
        return []


def _ask(original: Original, arrays: Sequence[Array]) -> list[Array]:
    with original.seeded():
        return original(arrays)


def _is_step(node: Node) -> bool:
    """Whether the last bit of an operand can change the result by much."""
    from_floats = any(x.dtype.kind == "f" and not x.is_const for x in node.inputs)
    return from_floats and (node.op in _STEPS or node.dtype.kind != "f")


def _made_up(graph: Graph) -> Iterator[list[Array]]:
    """For a program that came with no example. Ones are safe as lengths and as indices."""
    sides = itertools.chain(zip(_SIDES, _SIDES, strict=True), itertools.product(_SIDES, [320]))
    for shapes in dict.fromkeys(tuple(usual_shapes(graph, *pair)) for pair in sides):
        arrays = stand_ins(graph, shapes)
        if not has_free_integers(graph):
            arrays = [x if x.dtype.kind not in "iu" else x * 0 + 1 for x in arrays]
        if suits(graph, arrays):
            yield arrays
