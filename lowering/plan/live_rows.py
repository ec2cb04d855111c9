"""Ops on packed sequences, whose live positions follow one another with no padding between.

``LIVE`` counts those positions. A schedule makes room for all, live or not, and kernels read the
true count from memory, so another count needs no new schedule.
"""

from __future__ import annotations

from typing import Any

from graphq.ir import INT64, Dim, Op, TensorType
from graphq.ir.node import Needs
from graphq.ir.size import Atom, Size
from graphq.lowering.runtime.executable import LIVE_ROWS

LIVE = Size({(Atom(LIVE_ROWS),): 1})  # by a name that no symbol of a model can have


def _numbers_type(
    needs: Needs, starts: TensorType, lengths: TensorType, *, steps: tuple[Dim, Dim], longest: Dim
) -> TensorType:
    return TensorType(INT64, (LIVE,))


row_numbers = Op("row_numbers", _numbers_type)
"""For each live row: the number of its example and its position, times ``steps``, added up."""


def _attention_type(needs: Needs, q: TensorType, *others: TensorType, **attrs: Any) -> TensorType:
    return TensorType(q.dtype, (*attrs["heads"], q.shape[-2], others[1].shape[-1]))


packed_attention = Op("packed_attention", _attention_type)
"""Attention within each example, whose ``starts`` and ``lengths`` are its last two operands.

The keys and values are packed, the queries may be, and the mask is not. ``heads`` are the result's
leading sizes, and ``longest`` bounds an example's queries and keys.
"""
