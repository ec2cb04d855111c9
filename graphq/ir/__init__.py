"""The graph that both frameworks trace to, its ops, and their NumPy meaning."""

from graphq.ir import ops
from graphq.ir.encoding import ACTIVATION, WEIGHT, Encoding, encoding_of, encodings
from graphq.ir.graph import Graph, expanded, located, rewired
from graphq.ir.node import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT8,
    INT16,
    INT32,
    INT64,
    LEVEL_DTYPES,
    OPS,
    UINT8,
    UINT16,
    Array,
    Node,
    Op,
    TensorType,
    ancestors,
    const,
)
from graphq.ir.origin import Origin
from graphq.ir.size import Dim, Guard, Shape, Size, symbol
