"""The plain callable that stands for a program or a loaded file. It imports no framework."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from graphq.caching import cached_property
from graphq.errors import GraphqError, explains_no_memory
from graphq.frameworks import Engine
from graphq.frameworks.floats import as_input
from graphq.frameworks.original import Original
from graphq.frameworks.signature import Signature, flat_signature, write_back
from graphq.ir import FLOAT, Array, Graph, TensorType
from graphq.lowering import Program


class Plain:
    """Takes NumPy arrays or either framework's tensors, and answers in the kind it was given.

    ``sources`` are the files that it was made from, which an export must not replace unasked.
    """

    def __init__(self, engine: Engine, signature: Signature, sources: Sequence[Path] = ()) -> None:
        self._sources = sources
        self._engine = engine
        self._signature = signature

    @cached_property
    def _dtypes(self) -> list[np.dtype[Any]]:
        engine: Any = self._engine
        return [node.dtype for node in engine.graph.inputs]

    @explains_no_memory
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self._signature.flatten(args, kwargs)
        results = self._engine(list(map(as_array, given, self._dtypes)))
        restore = _maker(given[0]) if given else np.asarray
        results = [restore(result) for result in results]
        if self._signature.updates:
            write_back(given, results, self._signature.updates)
        return self._signature.unflatten(results)

    def __repr__(self) -> str:
        return f"<graphq model of ({', '.join(self._signature.arguments)})>"


class FloatPlain(Plain):
    """A float graph as a plain callable. Kernels are generated at the first call."""

    def __init__(self, graph: Graph, signature: Signature, sources: Sequence[Path] = ()) -> None:
        super().__init__(_LazyEngine(graph), signature, sources)
        self._graph = graph

    def on_arrays(self, arrays: Sequence[Array]) -> list[Array]:
        return self._engine(arrays)


@dataclass(frozen=True)
class _LazyEngine:
    graph: Graph
    notes: None = None

    @cached_property
    def program(self) -> Program:
        return Program(self.graph)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self.program(arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return _LazyEngine, (self.graph,)


@dataclass(frozen=True)
class TracedProgram:
    """A graph whose inputs are given in order or by name, as ``graphq.frameworks.Traced``."""

    graph: Graph
    sources: Sequence[Path] = ()
    original: Original | None = None

    @property
    def layers(self) -> Mapping[str, type]:
        return {}

    @property
    def names(self) -> list[str]:
        return [node.attrs["name"] for node in self.graph.inputs]

    @property
    def signature(self) -> Signature:
        return flat_signature(self.names, len(self.graph.outputs))

    def arrays(self, batch: Any) -> list[Array]:
        return named_arrays({x.attrs["name"]: x.type for x in self.graph.inputs}, batch)

    @property
    def wrap(self) -> Callable[[Engine], Plain]:
        return partial(Plain, signature=self.signature, sources=self.sources)

    def emit(self, graph: Graph) -> FloatPlain:
        return FloatPlain(graph, self.signature, self.sources)


def named_arrays(types: Mapping[str, TensorType], batch: Any) -> list[Array]:
    """An array for each name in ``types``. Whatever else the batch holds is taken for labels."""
    names = list(types)
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Mapping):
        batch = batch[0]
    if isinstance(batch, Mapping):
        given = [batch[name] for name in names if name in batch]
        held = f"has the keys {list(batch)}"
    else:
        given = list(batch) if isinstance(batch, tuple | list) else [batch]
        held = f"holds {len(given)} value(s)"
    if len(given) < len(names):
        raise GraphqError(
            f"The program takes ({', '.join(names)}) but the example or batch {held}; give a "
            "tuple in that order, or a mapping with those names."
        )
    return [as_array(value, types[name].dtype) for name, value in zip(names, given, strict=False)]


def as_array(value: Any, wanted: np.dtype[Any] = FLOAT) -> Array:
    """An array or a tensor in NumPy, for an input of the ``wanted`` type."""
    if not isinstance(value, np.ndarray):
        framework = _framework_of(value)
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


def _framework_of(value: Any) -> str | None:
    for name in ("torch", "paddle"):
        if isinstance(value, getattr(sys.modules.get(name), "Tensor", ())):
            return name
    return None


def _maker(like: Any) -> Callable[[Array], Any]:
    framework = None if isinstance(like, np.ndarray) else _framework_of(like)
    if framework is None:
        return np.asarray
    maker: Callable[[Array], Any] = getattr(sys.modules[framework], _MAKERS[framework])
    return maker


_MAKERS = {"torch": "from_numpy", "paddle": "to_tensor"}
