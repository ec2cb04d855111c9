"""The plain callable that stands for a program or a loaded file. It imports no framework."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from graphq.errors import GraphqError, explains_no_memory
from graphq.ir import FLOAT, Array
from graphq.ir.floats import as_input
from graphq.kinds import framework_of, maker
from graphq.model import Compiled, FloatWrapper, Runner, Wrapper
from graphq.signature import Signature, flat_signature, write_back


class Plain(Wrapper):
    """Takes NumPy arrays or either framework's tensors, and answers in the kind it was given."""

    def __init__(
        self, signature: Signature, dtypes: Sequence[np.dtype[Any]], runner: Runner
    ) -> None:
        self._signature, self._dtypes, self._runner = signature, dtypes, runner

    @classmethod
    def of(cls, model: Compiled) -> Self:
        signature = model.signature or flat_signature(model.graph)
        return cls(signature, [node.dtype for node in model.graph.inputs], model)

    @explains_no_memory
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._signature.flatten(args, kwargs)
        results = self._runner(list(map(as_array, given, self._dtypes)))
        restore = maker(given[0]) if given else np.asarray
        results = [restore(result) for result in results]
        if self._signature.updates:
            write_back(given, results, self._signature.updates)
        return self._signature.unflatten(results)

    def __repr__(self) -> str:
        return f"<graphq model of ({', '.join(self._signature.arguments)})>"


class FloatPlain(Plain, FloatWrapper):
    """A float graph as a plain callable. Kernels are generated at the first call."""

    _runner: Compiled

    @property
    def _compiled(self) -> Compiled:
        return replace(self._runner, notes=self._notes)


def as_array(value: Any, wanted: np.dtype[Any] = FLOAT) -> Array:
    """An array or a tensor in NumPy, for an input of the ``wanted`` type."""
    if not isinstance(value, np.ndarray):
        framework = framework_of(value)
        if framework and value.dtype == sys.modules[framework].bfloat16:  # which NumPy lacks
            value = value.to(sys.modules[framework].float32)
        if framework == "torch":
            value = value.numpy(force=True)
        elif not hasattr(value, "__array__"):
            raise GraphqError(
                f"An input is a {type(value).__name__}; give a NumPy array or a tensor."
            )
        value = np.asarray(value)
    return as_input(value, wanted)
