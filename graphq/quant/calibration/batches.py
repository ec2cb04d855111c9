"""Cutting a batch into smaller ones, where the model treats its examples one by one."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.ir import Array, Graph, Node, Size, ops
from graphq.ir.size import symbol_name, symbols


def is_separable(graph: Graph) -> bool:
    """Whether axis 0 of every input and output is a free batch whose examples never meet."""
    ends = [*graph.inputs, *graph.outputs]
    firsts = {node.shape[0] if node.rank else 1 for node in ends}
    if len(firsts) != 1 or not (batch := symbol_name(firsts.pop())):
        return False

    def batch_axes(node: Node) -> set[int]:
        return {axis for axis, size in enumerate(node.shape) if batch in symbols(size)}

    def keeps_apart(node: Node) -> bool:
        if node.op in (ops.size, ops.arange):
            sizes = [size for size in node.attrs.values() if isinstance(size, Size)]
            return not any(batch in symbols(size) for size in sizes)
        if node.op in (ops.roi_align, ops.nms):  # boxes, if many by the batch's symbol, do meet
            return False
        carried = [batch_axes(operand) for operand in node.inputs]
        if not any(carried):
            return len(batch_axes(node)) <= 1
        along = {node.attrs.get("axis"), *([node.rank - 2] if node.op is ops.attention else [])}
        spatial = "window" in node.attrs or "stride" in node.attrs
        crossed = along & carried[0] or (spatial and carried[0] != {0})
        return len(batch_axes(node)) == 1 and not crossed

    guarded = any(batch in symbols(side) for g in graph.guards for side in (g.left, g.right))
    return not guarded and all(map(keeps_apart, graph.nodes))


def split_batch(arrays: Sequence[Array], size: int) -> list[list[Array]]:
    """``arrays`` in batches of at most ``size``."""
    starts = range(0, max(len(arrays[0]), 1), size)
    return [[array[start : start + size] for array in arrays] for start in starts]
