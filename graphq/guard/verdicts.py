"""A verdict on each example, as more outputs of the graph, which the same native call computes."""

from __future__ import annotations

from collections.abc import Iterable

from graphq.guard.ranges import Bounds, RangeGuard, Verdict, keyed_layers
from graphq.ir import FLOAT, Array, Dim, Graph, Node, Origin, ancestors, const, located, ops
from graphq.ir.batches import batch_axis, batch_symbols
from graphq.ir.blocks import Flows
from graphq.ir.ops.control import FLOW_OPS
from graphq.ir.ops.movement import reshaped
from graphq.ir.size import product, symbol_name, symbols

NAME = "range guard"

# One sum tells all: no count of quiet values adds up to a loud one, nor of loud ones to an excess.
_QUIET, _LOUD = 2.0**-64, 2.0**-32
_ROUNDING = 2.0**-20  # of an offset, by which a kernel may differ from the reference


def with_verdicts(graph: Graph, guard: RangeGuard) -> Graph:
    """Each verdict has a value for each example, or one for the whole call."""
    layers, known = keyed_layers(graph), set(graph.nodes)
    verdicts = (_verdict(bounds, layers[bounds.layer], graph) for bounds in guard.bounds)
    return graph.with_outputs(
        [*graph.outputs, *(located(x, known, Origin(NAME)) for x in verdicts)]
    )


def _verdict(bounds: Bounds, layer: Node, graph: Graph) -> Node:
    x = bounds.tensor(layer)
    is_linear = layer.op is ops.linear
    x = reshaped(x, (1, *x.shape)) if x.rank == 1 else x
    axis, batch = _examples(x, range(x.rank - 1) if is_linear else [0], batch_symbols(graph))
    # A line is a row of features, or one channel of a feature map.
    x = x if is_linear else reshaped(x, (*x.shape[:2], product(x.shape[2:])))
    positions = product(x.shape[:-1]) if is_linear else x.shape[0] * x.shape[2]

    def by_channel(values: Array) -> Node:
        return const(values if is_linear else values[:, None], FLOAT)

    if bounds.offset is None:
        low, high = by_channel(bounds.low), by_channel(bounds.high)
        excess = _choice(ops.less(x, low), x - low, _choice(ops.less(high, x), x - high, 0))
        excess *= by_channel(bounds.gain)
        terms = excess * excess
        if bounds.floor:
            terms += _loudness(ops.absolute(x), bounds.floor)
    else:
        size = ops.absolute(x - by_channel(bounds.offset))
        is_zero = ops.less(size, by_channel(abs(bounds.offset) * _ROUNDING))
        terms = _loudness(_choice(is_zero, 0, size), bounds.floor)
    score = ops.reduce_sum(terms, axes=(x.rank - 1,))
    if axis is not None and score.shape[axis] != batch:
        score = reshaped(score, (batch, score.shape[0] // batch, *score.shape[1:]))
    if others := tuple(i for i, size in enumerate(score.shape) if i != axis and size != 1):
        score = ops.reduce_sum(score, axes=others)
    is_quiet = ops.logical_and(ops.less(0, score), ops.less(score, _LOUD if bounds.floor else 0))
    quiet = Verdict.SMALLER if bounds.offset is None else Verdict.FAINT
    verdict = _choice(is_quiet, quiet, Verdict.INSIDE)
    verdict = _choice(ops.less_equal(score * batch, positions), verdict, Verdict.LARGER)
    runs = _whether_it_runs(layer, graph)
    return verdict if runs is None else _choice(runs, verdict, Verdict.INSIDE)


def _loudness(size: Node, floor: float) -> Node:
    return _choice(ops.less(size, floor), size * (_QUIET / floor), _LOUD)


def _whether_it_runs(layer: Node, graph: Graph) -> Node | None:
    """The condition of the outermost body that holds ``layer``, if one does."""
    flows = Flows()
    for node in graph.nodes:
        if node.op in FLOW_OPS and not node.attrs["depth"]:
            for way, block in enumerate(flows[node].blocks):
                if layer in block.nodes:
                    return ops.logical_not(node.inputs[0]) if way else node.inputs[0]
    return None


def _choice(condition: Node, *choices: Node | float) -> Node:
    return ops.where(condition, *(x if isinstance(x, Node) else const(x, FLOAT) for x in choices))


def _examples(x: Node, axes: Iterable[int], names: frozenset[str]) -> tuple[int | None, Dim]:
    """Which of ``axes`` runs over the examples, if any does, and their number.

    Axis 0 may hold several positions of each in turn, as where a clip's frames make a batch.
    """
    before = ancestors([x])
    batches = [
        node.shape[batch_axis(node, names)]
        for node in before
        if node.op is ops.input_ and node.rank
    ]
    for axis in axes:
        if x.shape[axis] in batches and (axis == 0 or symbols(x.shape[axis])):
            return axis, x.shape[axis]
    for batch in batches:
        name, rest = symbol_name(batch), (size for node in before for size in node.shape[1:])
        is_multiple = name and x.shape[0] // batch * batch == x.shape[0]
        if is_multiple and not any(name in symbols(size) for size in rest):
            return 0, batch
    return None, batches[0] if batches else 1
