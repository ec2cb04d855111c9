"""A float64 example that the model only casts to float32 stands for a float32 input.

NumPy makes float64 by default, and an export should not ask for it on that account.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from graphq.check.original import Original
from graphq.frontends.doubles import narrowed
from graphq.ir import DOUBLE, FLOAT, Graph, Node, ops
from graphq.ir.floats import as_input


def in_working_types(graph: Graph, original: Original) -> tuple[Graph, Original]:
    """``graph``, which has the model's own types, ``narrowed`` and with such inputs in float32."""
    example, retrace = original.example, original.retrace
    assert example is not None
    assert retrace is not None
    dtypes = [FLOAT if _is_only_rounded(node, graph) else node.dtype for node in graph.inputs]

    def retyped(traced: Graph) -> Graph:
        singles = {
            node: node.with_inputs(type=replace(node.type, dtype=dtype))
            for node, dtype in zip(traced.inputs, dtypes, strict=True)
            if node.dtype != dtype
        }
        return narrowed(_with_inputs(traced, singles) if singles else traced)

    return retyped(graph), replace(
        original,
        example=list(map(as_input, example, dtypes)),
        retrace=lambda hosted: retyped(retrace(hosted)),
    )


def _is_only_rounded(node: Node, graph: Graph) -> bool:
    is_returned = node in graph.outputs
    return node.dtype == DOUBLE and not is_returned and all(map(_rounds, graph.users(node)))


def _rounds(node: Node) -> bool:
    return node.op is ops.cast and node.dtype == FLOAT


def _with_inputs(graph: Graph, singles: Mapping[Node, Node]) -> Graph:
    def change(old: Node, new: Node) -> Node:
        if old in singles:
            return ops.cast(singles[old], dtype=DOUBLE)  # for a cast that the check makes a host op
        return singles.get(old.inputs[0], new) if _rounds(old) else new

    inputs = tuple(singles.get(node, node) for node in graph.inputs)
    return replace(graph, inputs=inputs, outputs=graph.rebuild(change).outputs)
