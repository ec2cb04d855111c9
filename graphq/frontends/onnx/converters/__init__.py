"""What each ONNX op means in graphq's ops. Importing a family fills the table."""

from graphq.frontends.onnx.converters import (
    attention,
    elementwise,
    indexing,
    movement,
    norms,
    products,
    quantization,
    recurrence,
    reductions,
    resizing,
    sequences,
    sources,
    windows,
)
from graphq.frontends.onnx.converters.table import CONVERTERS, LATEST_OPSET, Operand, Use
from graphq.ir import OPS

SPELLINGS = {
    name: tuple(sorted(spelling for spelling, known in CONVERTERS.items() if op in known.means))
    for name, op in OPS.items()
} | {"branch": ("If",), "loop": ("Loop",)}
"""ONNX's names for each of graphq's ops."""
