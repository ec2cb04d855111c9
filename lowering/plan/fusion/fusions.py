"""A fusion is the work of one kernel: a main op, if any, and the elementwise ops fused with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphq.ir import LEVEL_DTYPES, Shape
from graphq.ir.ops.movement import with_size
from graphq.lowering.plan.expressions import Expr, parts, views_of
from graphq.lowering.plan.views import View

_LARGEST_UNROLLED_EPILOGUE = 14


@dataclass(eq=False)
class Fusion:
    """``kind`` is the main op's name, or ``"map"`` where there is none.

    Vectors run along ``axis``; a map that reduces nothing leaves the choice to its kernel.
    ``origins`` are the positions, in the user's graph, of the nodes that it computes, and ``main``
    is that of the main op. Attention ``in_words`` multiplies 16-bit integers.
    """

    kind: str
    shape: Shape
    axis: int | None = None
    operands: Sequence[Expr] = ()
    attrs: Mapping[str, Any] = field(default_factory=dict)
    main: int | None = None
    origins: set[int] = field(default_factory=set)
    size: int = 0
    in_words: bool = False
    stores: list[tuple[View, Expr]] = field(default_factory=list)

    def operand_view(self, position: int) -> View:
        view = self.operands[position].view
        assert view, "the operand was not stored"
        return view

    @property
    def bits(self) -> int:
        """Of the widest levels that it multiplies or, having no weights, reads and writes.

        It is 0 if there are floats among them.
        """
        if self.in_words:
            return 16
        if "filter" in self.attrs:
            return int(self.attrs["filter"].bits)
        dtypes = [view.buffer.dtype for view in self.views if view.writers]
        if not all(dtype in LEVEL_DTYPES for dtype in dtypes):
            return 0
        return 8 * max((dtype.itemsize for dtype in dtypes), default=1)

    @property
    def views(self) -> list[View]:
        """What it writes, and then what it reads."""
        return [*(view for view, _ in self.stores), *views_of([*self.results, *self.operands])]

    @property
    def result_shape(self) -> Shape:
        """Empty only if there is nothing to do: the sum of an empty row is still a value."""
        reduces = self.kind == "map" and self.axis is not None
        return with_size(self.shape, self.axis or 0, 1) if reduces else self.shape

    @property
    def results(self) -> list[Expr]:
        return [expr for _, expr in self.stores]

    @property
    def is_cheap(self) -> bool:
        """Whether its elementwise work is short enough to write out for each row of a tile."""
        return sum(bool(expr.args) for expr in parts(self.results)) <= _LARGEST_UNROLLED_EPILOGUE
