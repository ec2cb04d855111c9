"""The integer inputs that are lengths or offsets, and so suit only their own sizes."""

from __future__ import annotations

from graphq.ir import Dim, Graph, Node, ancestors, ops


def bounding_inputs(graph: Graph) -> dict[Node, Dim]:
    """Each with a value that it can take throughout: as a length, the whole of its sequence."""
    found: dict[Node, Dim] = {}
    for node in graph.nodes:
        if node.op is ops.recurrent:
            bounds, value = node.inputs[4], node.inputs[0].shape[0]
        elif node.op is ops.reduce_segments:
            bounds, value = node.inputs[1], 0
        else:
            continue
        inputs = (x for x in ancestors([bounds]) if x.op is ops.input_ and x.dtype.kind == "i")
        # A packed sequence's batch sizes have an entry for each step.
        found = {x: 1 if x.shape == (value,) else value for x in inputs if x.rank == 1} | found
    return found
