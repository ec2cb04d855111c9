"""The result of compiling a model, and the wrappers that hand it to the user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from graphq import lowering
from graphq.caching import cached_property
from graphq.guard.ranges import RangeGuard
from graphq.guard.rerouting import Once, Rerouter, is_inside
from graphq.guard.verdicts import with_verdicts
from graphq.ir import Array, Graph
from graphq.notes import Notes
from graphq.signature import Signature

Runner: TypeAlias = Callable[[Sequence[Array]], list[Array]]
"""From a graph's inputs to its outputs. It raises ``GraphqError`` for an input that it refuses."""


@dataclass(frozen=True, eq=False, repr=False)
class Compiled:
    """All that a .graphq file holds, as a ``Runner``. It never changes.

    With no ``signature``, each input is one argument. ``sources`` are the files that it was made
    from, which an export must not replace unasked; they are not saved. Nor is ``warning``, which
    the range guard takes to warn. A candidate that is being measured has none, and is not rerouted.
    """

    graph: Graph
    signature: Signature | None = None
    notes: Notes | None = None
    sources: tuple[Path, ...] = ()
    range_guard: RangeGuard | None = None
    warning: Once | None = field(default_factory=Once)

    @property
    def watched(self) -> Graph:
        """The graph that runs: the range guard's verdicts follow the model's own outputs."""
        return with_verdicts(self.graph, self.range_guard) if self.range_guard else self.graph

    @cached_property
    def program(self) -> lowering.Program:
        return lowering.Program(self.watched)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        results, guard = self.program(arrays), self.range_guard
        if guard is None or is_inside(results, len(guard.bounds)):
            return results
        if self.warning is None:
            return results[: len(self.graph.outputs)]
        return self._rerouter(arrays, results, self.warning)

    @cached_property
    def _rerouter(self) -> Rerouter:
        assert self.range_guard is not None
        return Rerouter(self.graph, self.range_guard, self.program)

    def ready(self) -> Compiled:
        """With its kernels generated now, and not at the first call."""
        _ = self.program
        return self

    def finished(self, notes: Notes, range_guard: RangeGuard | None, warning: Once) -> Compiled:
        """A candidate as the result. ``range_guard`` has its own bounds, and now repairs too."""
        result = replace(self, notes=notes, range_guard=range_guard, warning=warning)
        return result.running(self.program)

    def running(self, program: lowering.Program) -> Compiled:
        """With a ``program`` of its graph that exists already."""
        vars(self)["program"] = program
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Compiled:
        return self


class Wrapper:
    """What is called like the user's model: a torch module, a Paddle layer or a plain callable.

    Its own names start with an underscore, as the others are the user's.
    """

    _runner: Runner

    @property
    def _compiled(self) -> Compiled | None:
        """None for a model that is being calibrated."""
        return self._runner if isinstance(self._runner, Compiled) else None


class FloatWrapper(Wrapper):
    """What ``fuse`` gives. Where its weights can be trained, ``_compiled`` has them as they are."""

    _notes: Notes | None = None

    @property
    def _compiled(self) -> Compiled:
        raise NotImplementedError


def compiled_of(model: Any) -> Compiled | None:
    return model._compiled if isinstance(model, Wrapper) else None
