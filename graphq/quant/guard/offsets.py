"""The offset that a model gives its input before the first layer, as in normalizing pixels."""

from __future__ import annotations

import contextlib

import numpy as np

from graphq.check.inputs import suits
from graphq.check.stand_ins import Shapes, usual_shapes
from graphq.errors import GraphqError
from graphq.ir import FLOAT, Array, Graph, ancestors, ops, reference
from graphq.ir.binding import bind_inputs
from graphq.ir.ops.control import ARGUMENT_OPS, FLOW_OPS
from graphq.quant.calibration.sites import site_rows
from graphq.quant.placement import Site

_NOT_FOR_MADE_UP_INPUTS = (ops.host, *ops.WEIGHT_OPS, *ARGUMENT_OPS, *FLOW_OPS)


def offset_of(graph: Graph, site: Site, shapes: Shapes | None = None) -> Array | None:
    """What each channel of ``site`` holds for inputs of zeros, if that is one value all over."""
    before = ancestors([site.tensor])
    if len(before) == 1 or any(node.op in _NOT_FOR_MADE_UP_INPUTS for node in before):
        return None
    pairs = zip(graph.inputs, shapes or usual_shapes(graph), strict=True)
    zeros = {node: np.zeros(shape, node.dtype) for node, shape in pairs}
    if not suits(graph, arrays := list(zeros.values())):
        return None
    with contextlib.suppress(GraphqError):
        [values] = reference.values_of([site.tensor], zeros, bind_inputs(graph, arrays))
        rows = site_rows(site, values)
        if rows.size and np.isfinite(rows[0]).all() and (rows == rows[0]).all():
            return np.array(rows[0], FLOAT)
    return None
