"""The result of compiling a model, and the wrappers that hand it to the user."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from graphq import lowering
from graphq.caching import cached_property
from graphq.ir import Array, Graph
from graphq.notes import Notes
from graphq.signature import Signature

Runner: TypeAlias = Callable[[Sequence[Array]], list[Array]]
"""From a graph's inputs to its outputs. It raises ``GraphqError`` for an input that it refuses."""


@dataclass(frozen=True, eq=False, repr=False)
class Compiled:
    """All that a .graphq file holds, as a ``Runner``. It never changes.

    With no ``signature``, each input is one argument. ``sources`` are the files that it was made
    from, which an export must not replace unasked; they are not saved.
    """

    graph: Graph
    signature: Signature | None = None
    notes: Notes | None = None
    sources: tuple[Path, ...] = ()

    @cached_property
    def program(self) -> lowering.Program:
        return lowering.Program(self.graph)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self.program(arrays)

    def ready(self) -> Compiled:
        """With its kernels generated now, and not at the first call."""
        _ = self.program
        return self

    def with_notes(self, notes: Notes) -> Compiled:
        return replace(self, notes=notes).running(self.program)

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
