"""What attention gathers for a block of queries: their weighted values and their total weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from graphq.ir import FLOAT
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.values import Index, Value, literal, maximum, minimum
from graphq.lowering.kernels.kernel import Kernel
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.products.heads import Range
from graphq.lowering.plan.fusion import Fusion


@dataclass(frozen=True)
class Blends:
    """Scratch for ``width`` queries. When later keys raise a query's highest score, what it has
    so far must shrink."""

    k: Kernel
    fusion: Fusion
    width: int
    pitch: int
    memory: Pointer
    totals: Pointer

    @classmethod
    def of(cls, k: Kernel, fusion: Fusion, width: int) -> Blends:
        features = fusion.shape[-1]
        assert isinstance(features, int)
        pitch = features + -features % k.target.lanes
        return cls(
            k, fusion, width, pitch, k.scratch(FLOAT, width * pitch), k.scratch(FLOAT, width)
        )

    def line(self, query: Index) -> Pointer:
        return self.memory + query * self.pitch

    def groups(self, first: Value, stop: Value) -> Iterator[tuple[Range, int]]:
        """Clears the blends, and loops over the queries: all together, or few a vector at a time.

        It gives the queries and the lanes that hold them.
        """
        k, lanes = self.k, self.k.target.lanes
        with k.loop(0, (stop - first) * self.pitch, lanes) as at:
            (self.memory + at).store(literal(k, 0, FLOAT, lanes))
        with k.when(stop - first > self.width // 2):
            yield (first, stop), self.width
        with k.when(stop - first <= self.width // 2), k.loop(first, stop, lanes) as start:
            yield (k.index(start), minimum(stop, start + lanes)), lanes

    def finish(self, row: Index, count: Value) -> None:
        """The results of ``count`` queries go to the rows from ``row`` on."""
        k, fusion = self.k, self.fusion
        frame = Frame.along(k, fusion.shape, len(fusion.shape) - 1)
        with k.loop(0, count) as query:
            inverse = literal(k, 1, FLOAT) / maximum(self.totals[query], 1)
            for span in k.spans(0, k.size(fusion.shape[-1])):
                blend = (self.line(query) + span.start).load(span.lanes)
                finish(frame, fusion, row + query, span, blend * inverse)
