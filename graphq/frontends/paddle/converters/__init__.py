"""What each Paddle op means in graphq's ops. Importing a family fills the table."""

from graphq.frontends.paddle.converters import (
    anchors,
    elementwise,
    movement,
    positions,
    products,
    quantization,
    recurrence,
    reductions,
    selection,
    sources,
    windows,
)
from graphq.frontends.paddle.converters.table import CONVERTERS, Operand
from graphq.ir import OPS

SPELLINGS = {
    name: tuple(sorted(spelling for spelling, known in CONVERTERS.items() if op in known.means))
    for name, op in OPS.items()
}
"""Paddle's names for each of graphq's ops."""
