"""A model that is a graph already, with named inputs and no class of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from graphq.frontend import Traced
from graphq.ir import Array, Graph, TensorType
from graphq.model import Compiled, Runner
from graphq.plain import FloatPlain, Plain, as_array
from graphq.signature import Signature, Slot, flat_signature


class TracedProgram(Traced):
    """A graph whose inputs are given in order or by name."""

    @property
    def signature(self) -> Signature:
        return flat_signature(self.graph)

    def arrays(self, batch: Any) -> list[Array]:
        return named_arrays({x.attrs["name"]: x.type for x in self.graph.inputs}, batch)

    @property
    def wrap(self) -> Callable[[Runner], Plain]:
        return partial(Plain, self.signature, [node.dtype for node in self.graph.inputs])

    def emit(self, graph: Graph) -> FloatPlain:
        return FloatPlain.of(Compiled(graph, self.signature, sources=self.sources))


def named_arrays(types: Mapping[str, TensorType], batch: Any) -> list[Array]:
    """An array for each name in ``types``, from a batch that may hold labels too."""
    signature = Signature(tuple(types), {name: Slot(i) for i, name in enumerate(types)}, None)
    leaves = signature.batch_leaves(batch)
    return [as_array(x, tensor.dtype) for x, tensor in zip(leaves, types.values(), strict=True)]
