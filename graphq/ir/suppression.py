"""The ops of non-maximum suppression in simpler ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from graphq.ir import ops
from graphq.ir.flow import Pass, loop_results
from graphq.ir.graph import Graph, rewired
from graphq.ir.node import INT32, INT64, Node, ancestors, const, symbols_of
from graphq.ir.ops.boxes import too_close
from graphq.ir.ops.control import MOST_DEPTH
from graphq.ir.ops.ordering import numbered
from graphq.ir.origin import NOWHERE
from graphq.ir.size import Dim, Size, smaller, symbol

_INNERMOST = MOST_DEPTH - 1


def with_spelled_classes(graph: Graph) -> Graph:
    """With each ``multiclass_nms`` as sorts and one ``nms``."""
    if not any(node.op is ops.multiclass_nms for node in graph.nodes):
        return graph
    taken = set().union(*map(symbols_of, graph.nodes))
    fresh = (symbol(name) for n in itertools.count() if (name := f"kept{n}") not in taken)
    spelled: dict[Node, list[Node]] = {}

    def change(_: Node, node: Node) -> Node:
        if node.op is ops.multiclass_nms:
            results, done = _classes(node, fresh), dict[Node, Node]()
            for x in ancestors(results, node.inputs):
                done[x] = rewired(x, done).at(node.origin if x.origin == NOWHERE else x.origin)
            spelled[node] = [done[x] for x in results]
        elif node.op is ops.item and node.inputs[0] in spelled:
            return spelled[node.inputs[0]][int(node.attrs["index"])]
        return node

    return graph.rebuild(change)


def _at_most(size: Dim, limit: int) -> Dim:
    return size if limit < 0 else smaller(size, limit)


def _classes(node: Node, fresh: Iterator[Size]) -> list[Node]:
    (boxes, scores), attrs, lowest = node.inputs, node.attrs, -np.inf
    (images, classes, count), results = scores.shape, attrs["results"]
    labels = numbered(scores.shape, 1)
    is_class = ops.logical_not(ops.equal(labels, attrs["background"]))
    scores = ops.where(
        ops.logical_and(is_class, ops.less(attrs["least_score"], scores)), scores, lowest
    )
    tried = _at_most(count, attrs["most_tried"])
    scores, order = ops.sorted_along(scores, 2, True, tried)
    places = order + numbered(order.shape, 0) * count
    boxes = ops.reshaped(boxes, (images * count, 4))
    counts = ops.reduce_sum(ops.cast(ops.less(lowest, scores), dtype=INT64), axes=(2,))
    rule = {name: attrs[name] for name in ("threshold", "measure")}
    kept = ops.nms(ops.take(boxes, places, axis=0), ops.reshaped(counts, (images, classes)), **rule)

    # An image's best, put back in the order of its classes.
    left = ops.reshaped(ops.where(kept, scores, lowest), (images, classes * tried))
    most = _at_most(classes * tried, attrs["most_kept"])
    best = ops.sorted_along(ops.argsort(left, axis=1, descending=True, count=most), 1, False, most)[
        0
    ]
    is_box = ops.less(lowest, ops.picked_along(left, best, 1))
    found = next(fresh) if attrs["marks_none"] else results[0].shape[0]
    best = ops.reshaped(best + numbered(best.shape, 0) * (classes * tried), (images * most,))
    chosen = ops.take(best, ops.true_positions(is_box, found), axis=0)

    def column(x: Node) -> Node:
        flat = ops.reshaped(ops.expand(x, shape=scores.shape), (images * classes * tried, 1))
        return ops.take(flat, chosen, axis=0)

    corners = ops.take(boxes, ops.reshaped(column(places), (found,)), axis=0)
    rows = ops.concat(column(ops.cast(labels, dtype=boxes.dtype)), column(scores), corners, axis=1)
    if attrs["marks_none"]:
        is_any, none = ops.less(0, ops.size(value=found)), const([[-1]], rows.dtype)
        return ops.items(ops.branch(is_any, rows, none, depth=_INNERMOST, results=results))
    each = ops.reduce_sum(ops.cast(is_box, dtype=INT32), axes=(1,))
    return [rows, ops.cast(column(places), dtype=INT32), ops.reshaped(each, (images,))]


def spelled_nms(node: Node) -> Node:
    """A loop, each pass of which keeps the first box that is left in every list."""
    (boxes, *counts), last = node.inputs, node.rank - 1
    position = numbered(node.shape, last)
    limit = ops.reshaped(counts[0], (*node.shape[:-1], 1)) if counts else node.shape[-1]
    corners = [ops.reshaped(ops.sliced(boxes, last + 1, at, at + 1), node.shape) for at in range(4)]

    def is_any(mask: Node) -> Node:
        total = ops.reduce_sum(ops.cast(mask, dtype=INT64), axes=tuple(range(mask.rank)))
        return ops.reshaped(ops.less(0, total), ())

    def body(state: list[Node]) -> Pass:
        left, kept = state
        first = ops.argmax(ops.cast(left, dtype=INT32), axis=last)
        is_first = ops.logical_and(left, ops.equal(position, first))
        best = [ops.picked_along(corner, first, last) for corner in corners]
        is_close = too_close(ops, corners, best, node.attrs["threshold"], node.attrs["measure"])
        left = ops.logical_and(left, ops.logical_not(ops.logical_or(is_first, is_close)))
        return Pass(is_any(left), [left, ops.logical_or(kept, is_first)])

    left = ops.less(ops.expand(position, shape=node.shape), limit)
    kept = ops.logical_and(left, ops.logical_not(left))
    return loop_results(is_any(left), [left, kept], body, _INNERMOST, iter(()))[1]
