"""Ops that ONNX lacks, or on whose corners its runtimes disagree, written in simpler ones."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from graphq.ir import Dim, Graph, Node, ops
from graphq.ir.ops.spellings import has_run_time_padding, padded_apart, pool_padding, zero_padded
from graphq.rewrite import RuleSet, op, require, rewrite, rule, value

x = value.x


@rule(op.max_pool(x.where(lambda x: x.dtype.kind != "f")).named("pool"))
def spell_integer_max_pool(pool: Node) -> Node:
    return ops.spelled_max_pool(pool)


def _has_wide_padding(pool: Node) -> bool:
    axes = zip(pool.attrs["padding"], pool.attrs["window"], strict=True)
    return any(max(widths) >= size for widths, size in axes)


_WINDOW = op.conv(...) | op.conv_transpose(...) | op.max_pool(x) | op.avg_pool(x)


@rule((_WINDOW.where(has_run_time_padding) | op.avg_pool(x, ceil_mode=True)).named("node"))
def pad_apart(node: Node) -> Node:
    return padded_apart(node, round_again=True)


@rule(op.max_pool(x).named("pool"))
def plain_max_pool(x: Node, pool: Node) -> Node:
    """In floor mode, with less padding than its window. This needs fixed padding."""
    if pool.attrs["ceil_mode"]:
        return pool.with_inputs(x, padding=pool_padding(pool), ceil_mode=False)
    require(_has_wide_padding(pool), "it is plain already")
    return padded_apart(pool)


@rule(op.conv_transpose(x, ...).named("layer"))
def shorten_output_padding(x: Node, layer: Node) -> Node:
    """ONNX's output padding is less than a stride. Each whole stride is one more zero of input."""
    pairs = map(divmod, layer.attrs["output_padding"], layer.attrs["stride"])
    strides, rest = zip(*pairs, strict=True)
    require(any(strides), "it is short already")
    x = zero_padded(x, [(0, count) for count in strides], round_again=True)
    return layer.with_inputs(x, *layer.inputs[1:], output_padding=rest)


def _spans(length: Dim, count: Dim) -> Node:
    """(count, length) booleans: which positions each window of an adaptive pool covers."""
    window, position = ops.reshaped(ops.arange(count=count), (count, 1)), ops.arange(count=length)
    first = ops.floor_div(window * length, count)
    last = ops.floor_div((window + 1) * length + (count - 1), count)
    return ops.logical_and(ops.less_equal(first, position), ops.less(position, last))


@rule((op.adaptive_avg_pool(x) | op.adaptive_max_pool(x)).named("node"))
def spell_adaptive_pool(x: Node, node: Node) -> Node:
    is_mean = node.op is ops.adaptive_avg_pool
    reduce = ops.mean if is_mean else ops.reduce_max
    if whole := tuple(axis for axis, count in enumerate(node.attrs["size"], 2) if count == 1):
        x = reduce(x, axes=whole)
    for axis, count in enumerate(node.attrs["size"], 2):
        length, rest = x.shape[axis], [1] * (x.rank - axis - 1)
        if length == count:
            continue
        covered = ops.reshaped(_spans(length, count), (count, length, *rest))
        spread = ops.reshaped(x, ops.with_size(x.shape, axis, 1, length))
        y = reduce(
            ops.where(covered, spread, np.float32(0 if is_mean else -np.inf)), axes=[axis + 1]
        )
        if is_mean:
            y = y / ops.mean(ops.cast(covered, dtype=y.dtype), axes=(1,))
        x = ops.reshaped(y, ops.with_size(x.shape, axis, count))
    return x


@rule(op.attention(...).named("node"))
def spell_attention(node: Node) -> Node:
    return ops.reshaped(ops.spelled_attention(node), node.shape)


@rule(op.silu(x))
def spell_silu(x: Node) -> Node:
    """In the form that the runtimes fuse."""
    return x * ops.sigmoid(x)


_RULES = RuleSet(
    spell_integer_max_pool,
    pad_apart,
    plain_max_pool,
    shorten_output_padding,
    spell_adaptive_pool,
    spell_attention,
    spell_silu,
)


def simplified(graph: Graph) -> Graph:
    """The guards of the ops that go are left out, like those of the ops that stay."""
    return replace(rewrite(graph, _RULES).graph, guards=graph.guards)
