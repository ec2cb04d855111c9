"""An ONNX model is called as any program is, and its results are plain callables."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.programs import TracedProgram
from graphq.ir import Array


@dataclass(frozen=True)
class TracedOnnx(TracedProgram):
    """``defaults`` are the initializers that are also inputs, and are constants in the graph."""

    defaults: Collection[str] = ()

    def arrays(self, batch: Any) -> list[Array]:
        refuse_overrides(self.defaults, batch)
        return super().arrays(batch)


def refuse_overrides(defaults: Collection[str], batch: Any) -> None:
    """onnxruntime would use such a value, and graphq would take it for a label."""
    for name in batch if isinstance(batch, Mapping) else ():
        if name in defaults:
            raise GraphqError(
                f"{name!r} has an initializer, so graphq takes it for a constant; leave it out of "
                "the inputs, or remove that initializer from the model."
            )
