"""One layer of a model as a source of graphs, whose layers have their names in the whole."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from graphq.errors import GraphqError, Untraceable
from graphq.frontend import Parts
from graphq.frontends.calls import Call
from graphq.frontends.eager import example_of
from graphq.frontends.framework import Framework
from graphq.frontends.methods.masks import with_masks
from graphq.frontends.methods.shell import joined
from graphq.frontends.parts import trace_parts
from graphq.frontends.traced import TracedModel, Tracer
from graphq.ir import Array
from graphq.signature import Arguments

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Site:
    """The layer at ``path`` in ``root``. With an ``obstacle``, it is not tried whole."""

    framework: Framework
    tracer: Tracer
    root: Any
    path: str
    obstacle: Untraceable | None = None

    def trace(self, model: Any, example_inputs: Any) -> TracedModel:
        """The graph takes the masks that the model takes, also where the example has none."""
        if self.obstacle:
            raise self.obstacle
        given: Arguments = example_inputs
        if (wider := with_masks(self.framework, model, given)) is not given:
            with contextlib.suppress(GraphqError):
                traced = self._traced(model, wider)
                traced.arrays(given)
                return traced
        return self._traced(model, given)

    def trace_stream(self, model: Any, example_inputs: Any) -> None:
        """Code that was not recorded may have changed the state between the calls."""

    def trace_parts(
        self, model: Any, example_inputs: Any, error: Untraceable, refused: Collection[str]
    ) -> Parts:
        def tracer(layer: Any, call: Call, arrays: list[Array], path: str) -> TracedModel:
            return self.tracer(layer, call, arrays, joined(self.path, path))

        parts = trace_parts(self.framework, tracer, model, example_inputs, error, refused)
        marks, left = self._in_root(parts.marks), self._in_root(parts.left)
        return replace(parts, layers=self.framework.classes(self.root), marks=marks, left=left)

    def _traced(self, model: Any, given: Arguments) -> TracedModel:
        call, arrays = example_of(self.framework, model, given)
        traced = self.tracer(model, call, arrays, self.path)
        marks = self._in_root(self.framework.marks(model, call, arrays))
        return replace(traced, layers=self.framework.classes(self.root), marks=marks)

    def _in_root(self, by_path: Mapping[str, _Value]) -> dict[str, _Value]:
        return {joined(self.path, path): value for path, value in by_path.items()}
