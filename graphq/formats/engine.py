"""What a quantized model holds, in either framework."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphq.errors import GraphqError
from graphq.formats.document import Document, from_bytes
from graphq.formats.fitting import fitted
from graphq.frameworks.signature import Signature
from graphq.ir import Array, Graph
from graphq.ir.ops import HostCall
from graphq.lowering import Program
from graphq.quant.notes import Notes


class Engine:
    """A graph and its kernels. It never changes, and is pickled as a .graphq file's bytes."""

    def __init__(self, graph: Graph, notes: Notes | None = None) -> None:
        self.graph = graph
        self.notes = notes
        self.program = Program(graph)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self.program(arrays)

    def dump(self, signature: Signature | None = None) -> bytes:
        return Document(self.graph, signature, self.notes).pickled()[0]

    def restored(self, data: bytes, signature: Signature | None = None) -> Engine:
        """The engine that ``data`` holds, if it can stand in for this one.

        A state dict holds no code, so a host op that is not plain data is taken from this engine.
        """
        try:
            document = from_bytes(data, Document(self.graph).pickled()[1])
        except GraphqError as error:
            raise GraphqError(f"Cannot load this state dict. {error}") from error
        graph = fitted(document, Document(self.graph, signature, self.notes))
        return Engine(graph, document.notes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_engine, Document(self.graph, notes=self.notes).pickled()

    def __deepcopy__(self, memo: dict[int, Any]) -> Engine:
        return self


def _unpickle_engine(data: bytes, aside: Sequence[HostCall]) -> Engine:
    """Pickles name this function, so it must stay where it is."""
    document = from_bytes(data, aside)
    return Engine(document.graph, document.notes)
