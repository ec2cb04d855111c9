"""Answering again, by the slow path, the examples that the range guard has found."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.forking import NO_FORK
from graphq.guard.ranges import RangeGuard, Verdict
from graphq.ir import Array, Graph, Node
from graphq.ir.batches import batch_axis, batch_symbols
from graphq.lowering import Program

_log = logging.getLogger("graphq")
_HOW = {
    Verdict.SMALLER: "only values far smaller than",
    Verdict.FAINT: "only values far nearer to those of a blank input than",
    Verdict.LARGER: "values far outside",
}
_UNSURE = (
    " Do not rely on those answers: the weights are still rounded, and on such inputs a deep "
    "network may amplify that until nothing of the float model's answer is left."
)


def is_inside(results: list[Array], verdicts: int) -> bool:
    """Whether the last so many ``results`` find nothing. If so, they are taken off the list."""
    for verdict in results[-verdicts:]:
        if verdict.tobytes().strip(b"\0"):  # a fifth of the time of any NumPy reduction
            return False
    del results[-verdicts:]
    return True


class Once:
    """True for the first to ask, in any thread. A model's parts share one; a copy has its own.

    What is grave is said even after something that was not.
    """

    def __init__(self) -> None:
        self._left = {False: True, True: True}

    def take(self, is_grave: bool) -> bool:
        is_first = self._left.pop(False, False)
        return self._left.pop(True, False) if is_grave else is_first

    def __reduce__(self) -> tuple[Any, ...]:
        return Once, ()


class Rerouter:
    """``fast`` gives the outputs of ``graph`` and then the verdicts."""

    def __init__(self, graph: Graph, guard: RangeGuard, fast: Program) -> None:
        self._graph, self._guard, self._fast = graph, guard, fast
        self._batches = batch_symbols(graph)
        self._slow: dict[Verdict, Program] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may find one taken

    def __call__(self, arrays: Sequence[Array], results: list[Array], warning: Once) -> list[Array]:
        """The outputs, from the ``results`` of the fast path."""
        count = len(self._graph.outputs)
        answers, each = results[:count], [verdicts.ravel() for verdicts in results[count:]]
        if len({len(verdicts) for verdicts in each}) > 1:
            each = [verdicts.max(keepdims=True, initial=0) for verdicts in each]
        verdicts, fast = np.max(each, 0), list(answers)
        far = [(verdict, chosen) for verdict in _HOW if (chosen := verdicts == verdict).any()]
        for verdict, chosen in reversed(far):
            # Rows of zeros, which pad a batch or warm a model up, are no reason to recalibrate.
            is_real = any(x.any() for x in self._rows(arrays, chosen))
            if is_real and warning.take(verdict is Verdict.LARGER):
                self._warn(verdict, each)
        for verdict, chosen in far:
            slow = self._program(verdict)
            if chosen.all():
                answers = slow(arrays)
            elif self._guard.is_separable and len(chosen) == len(arrays[0]):
                found = slow(self._rows(arrays, chosen))
                answers = [
                    _with_rows(*pair, chosen, 0) for pair in zip(answers, found, strict=True)
                ]
            else:
                answers = self._entangled(arrays, chosen, slow, fast, answers)
        return answers

    def _entangled(
        self,
        arrays: Sequence[Array],
        chosen: Array,
        slow: Callable[[Sequence[Array]], list[Array]],
        fast: Sequence[Array],
        answers: Sequence[Array],
    ) -> list[Array]:
        """Rows may interact. One keeps its answer if that does not depend on those ``chosen``."""
        others = np.where(chosen, chosen.argmin(), np.arange(len(chosen)))
        probed = self._fast(self._rows(arrays, others))
        merged = slow(arrays)
        for index, node in enumerate(self._graph.outputs):
            ours, axis = fast[index], self._axis_of(node, fast[index], len(chosen))
            shapes = {x[index].shape for x in (fast, probed, merged, answers)}
            if axis is not None and len(shapes) == 1:
                differs = np.moveaxis(ours != probed[index], axis, 0).reshape(len(chosen), -1)
                kept = ~(chosen | differs.any(1))
                rows = answers[index].compress(kept, axis)
                merged[index] = _with_rows(merged[index], rows, kept, axis)
        return merged

    def _rows(self, arrays: Sequence[Array], index: Array) -> list[Array]:
        """``index`` applied to each input that has a row for each of its values."""
        pairs = zip(self._graph.inputs, arrays, strict=True)
        axes = [self._axis_of(node, x, len(index)) for node, x in pairs]
        rows = np.flatnonzero(index) if index.dtype == bool else index
        return [x if at is None else x.take(rows, at) for x, at in zip(arrays, axes, strict=True)]

    def _axis_of(self, node: Node, x: Array, examples: int) -> int | None:
        axis = batch_axis(node, self._batches)
        return axis if x.ndim and x.shape[axis] == examples else None

    def _program(self, verdict: Verdict) -> Program:
        with NO_FORK:
            from graphq.guard.fallback import without_ranges

        # Only a smaller example is near zero where the layers read it, and has biases of its own.
        verdict = verdict if verdict is Verdict.SMALLER else Verdict.LARGER
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if verdict not in self._slow:
                self._slow[verdict] = Program(without_ranges(self._graph, self._guard, verdict))
            return self._slow[verdict]

    def _warn(self, verdict: Verdict, each: Sequence[Array]) -> None:
        pairs = zip(self._guard.bounds, each, strict=True)
        layer = next(bounds.layer[0] for bounds, found in pairs if (found == verdict).any())
        _log.warning(
            "graphq: An example gave %s %s what calibration saw. Such examples are answered in "
            "float, without ranges but slower.%s Check that inputs are preprocessed as the "
            "calibration data was, or recalibrate: quantize again with inputs like this one in "
            "calibration=. This is said only once.",
            f"layer {layer!r}" if layer else "the model",
            _HOW[verdict],
            _UNSURE if verdict is Verdict.LARGER else "",
        )


def _with_rows(x: Array, rows: Array, chosen: Array, axis: int) -> Array:
    x = x.copy()
    x.swapaxes(0, axis)[chosen] = rows.swapaxes(0, axis)
    return x
