"""The axis along which a graph takes its examples one by one."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.ir import Array, Graph, Node, Size, ops
from graphq.ir.size import symbol_name, symbols


def is_separable(graph: Graph) -> bool:
    """Whether axis 0 of every input and output is a free batch whose examples never meet."""
    ends = [*graph.inputs, *graph.outputs]
    firsts = {node.shape[0] if node.rank else 1 for node in ends}
    batch = symbol_name(firsts.pop()) if len(firsts) == 1 else None
    return bool(batch and _never_meet(graph, batch))


def batch_symbols(graph: Graph) -> frozenset[str]:
    """Those of the inputs' first axes; or of the second, where a sequence's time comes first."""
    shapes = [[symbol_name(size) for size in node.shape] for node in graph.inputs]
    for first, second, *_ in (shape for shape in shapes if len(shape) > 1):
        if first and second and _is_read_along(graph, first) and _never_meet(graph, second):
            return frozenset([second])
    return frozenset(x for shape in shapes for x in shape if x and x.startswith("batch"))


def batch_axis(node: Node, batches: frozenset[str]) -> int:
    return next((axis for axis, size in enumerate(node.shape) if symbol_name(size) in batches), 0)


def split_batch(arrays: Sequence[Array], size: int) -> list[list[Array]]:
    """``arrays`` in batches of at most ``size``."""
    starts = range(0, max(len(arrays[0]), 1), size)
    return [[array[start : start + size] for array in arrays] for start in starts]


def _axes(node: Node, name: str) -> set[int]:
    return {axis for axis, size in enumerate(node.shape) if name in symbols(size)}


def _is_read_along(graph: Graph, name: str) -> bool:
    """Whether an op takes the positions that ``name`` counts as a sequence."""
    return any(
        _sequence_axes(node) & _axes(node.inputs[0], name) for node in graph.nodes if node.inputs
    )


def _sequence_axes(node: Node) -> set[int]:
    if "window" in node.attrs or "stride" in node.attrs:
        return set(range(1, node.rank))
    if node.op is ops.attention:
        return {node.rank - 2}
    if node.op is ops.softmax and node.rank > 2:  # attention that no rule has found
        return {node.attrs["axis"]}
    return {0} if node.op is ops.recurrent else set()


def _never_meet(graph: Graph, batch: str) -> bool:
    def keeps_apart(node: Node) -> bool:
        if node.op in (ops.size, ops.arange):
            sizes = [size for size in node.attrs.values() if isinstance(size, Size)]
            return not any(batch in symbols(size) for size in sizes)
        if node.op in (ops.roi_align, ops.nms):  # boxes, if many by the batch's symbol, do meet
            return False
        carried = [_axes(operand, batch) for operand in node.inputs]
        if not any(carried):
            return len(_axes(node, batch)) <= 1
        crossed = carried[0] & {node.attrs.get("axis"), *_sequence_axes(node)}
        return len(_axes(node, batch)) == 1 and not crossed

    guarded = any(batch in symbols(side) for g in graph.guards for side in (g.left, g.right))
    return not guarded and all(map(keeps_apart, graph.nodes))
