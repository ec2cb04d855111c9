"""What the quantizer and the rules ask about fusion, so that they need not guess at it."""

from __future__ import annotations

from collections.abc import Iterator

from graphq.ir import Graph, Node, ops
from graphq.lowering.plan.expressions import Expr
from graphq.lowering.plan.fusion.fuser import Fuser
from graphq.lowering.plan.fusion.fusions import Fusion
from graphq.lowering.plan.outlining import call_bodies, outlined
from graphq.lowering.plan.regions import Region, stages
from graphq.lowering.plan.simplify import simplified
from graphq.lowering.plan.views import same_points


def passed_between_kernels(graph: Graph) -> set[Node]:
    """The nodes that one kernel computes for another to read. It fuses ``graph`` to find them."""
    regions = _regions(outlined(simplified(graph)))
    return {graph.nodes[at] for region in regions for at in _passed_positions(region)}


def _regions(graph: Graph) -> Iterator[Graph]:
    for stage in stages(graph):
        if isinstance(stage, Region):
            yield stage.graph
        elif stage.op is call_bodies:
            for body in stage.attrs["bodies"].graphs:
                yield from _regions(body)


def _passed_positions(region: Graph) -> Iterator[int]:
    fuser = Fuser(region)
    fusions: dict[Node, Fusion | None] = {}
    results: dict[int, tuple[Node, Expr]] = {}
    for node in region.nodes:
        if value := fuser.visit(node):
            fusions[node] = fuser.builder.open_fusion(value, node.shape)
            # Of the nodes that one of the user's became, the last to compute gives its result.
            if node.origin.position is not None and (fusions[node] or node.op.elementwise):
                results[node.origin.position] = node, value
    for position, (node, value) in results.items():
        # What could end a main op's kernel counts, though in float it is left to its one reader.
        fusion = fusions[node]
        is_made = fusion and (value.view or fusion.kind != "map")
        if is_made and any(fusions[user] is not fusion for user in region.users(node)):
            yield position


def can_be_epilogue(node: Node, operand: Node) -> bool:
    """Whether a weight op's kernel computes ``node`` too, if that ``operand`` is computed last."""
    fits = node.op.elementwise and same_points(operand.shape, node.shape)
    return fits and operand.op in ops.WEIGHT_OPS
