"""Matrix products, embeddings and normalisations."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.converting.products import matmul
from graphq.frontends.converting.values import array, axes_of, ints
from graphq.frontends.converting.views import permuted, swapped, unshaped, view
from graphq.frontends.einsum import Einsum
from graphq.frontends.paddle.converters.table import converts
from graphq.frontends.paddle.converters.views import channels_first
from graphq.ir import FLOAT, Array, Dim, Node, const, ops
from graphq.ir.size import product


def _filled(count: Dim, value: float) -> Array:
    return np.full(ints([count]), value, FLOAT)


@converts("matmul bmm mv", ops.linear, ops.matmul)
def _matmul(x: Node, y: Node, *, transpose_x: bool = False, transpose_y: bool = False) -> Node:
    return matmul(swapped(x) if transpose_x else x, swapped(y) if transpose_y else y)


@converts("matmul_with_flatten", ops.linear)
def _flat_matmul(x: Node, y: Node, *, x_num_col_dims: int, y_num_col_dims: int) -> Node:
    rows, columns = x.shape[:x_num_col_dims], y.shape[y_num_col_dims:]
    weight = view(y, (-1, product(columns)))
    return view(_matmul(view(x, (*rows, weight.shape[0])), weight), (*rows, *columns))


@converts("addmm", ops.linear)
def _addmm(addend: Node, x: Node, y: Node, *, beta: float, alpha: float) -> Node:
    return _matmul(x, y) * alpha + addend * beta


@converts("einsum", ops.matmul)
def _einsum(operands: list[Node], *, equation: str) -> Node:
    return Einsum(_matmul, view, permuted)(equation, operands)


@converts("embedding", ops.take)
def _embedding(ids: Node, table: Node, *, padding_idx: int) -> Node:
    if padding_idx != -1:
        rows = array(table).copy()
        rows[padding_idx] = 0
        table = const(rows, table.dtype)
    return ops.take(table, ids, axis=0)


@converts("batch_norm", ops.batch_norm)
def _batch_norm(
    x: Node,
    mean: Node,
    variance: Node,
    weight: Node | None,
    bias: Node | None,
    *,
    epsilon: float,
    data_format: str,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Node:
    require(use_global_stats or not trainable_statistics)
    scale = (array(weight) if weight else 1) / np.sqrt(array(variance).astype(np.float64) + epsilon)
    shift = (array(bias) if bias else 0) - array(mean) * scale

    def normalise(data: Node) -> Node:
        source = unshaped(data) if unshaped(data).shape[:2] == data.shape[:2] else data
        return view(ops.batch_norm(source, scale, shift), data.shape)

    return channels_first(x, data_format, normalise)


@converts("affine_channel", ops.batch_norm)
def _affine_channel(x: Node, scale: Node, shift: Node, *, data_layout: str) -> Node:
    layout = "NCHW" if data_layout == "NCHW" else "NHWC"  # even for AnyLayout, the default
    return channels_first(x, layout, lambda y: ops.batch_norm(y, array(scale), array(shift)))


def _affine(
    count: Dim, weight: Node | None, bias: Node | None
) -> tuple[Node | Array, Node | Array]:
    return (
        view(weight, [-1]) if weight else _filled(count, 1),
        view(bias, [-1]) if bias else _filled(count, 0),
    )


@converts("layer_norm", ops.layer_norm)
def _layer_norm(
    x: Node, weight: Node | None, bias: Node | None, *, epsilon: float, begin_norm_axis: int
) -> Node:
    rows = view(x, (*x.shape[:begin_norm_axis], product(x.shape[begin_norm_axis:])))
    return view(ops.layer_norm(rows, *_affine(rows.shape[-1], weight, bias), eps=epsilon), x.shape)


@converts("group_norm instance_norm", ops.group_norm)
def _group_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    *,
    epsilon: float,
    groups: int | None = None,
    data_format: str = "NCHW",
) -> Node:
    def normalise(data: Node) -> Node:
        affine = _affine(data.shape[1], weight, bias)
        return ops.group_norm(data, *affine, groups=groups or affine[0].shape[0], eps=epsilon)

    return channels_first(x, data_format, normalise)


def _along_axis(op: Callable[..., Node]) -> Callable[..., Node]:
    return lambda x, *, axis: op(x, axis=axes_of(axis, x.rank)[0])


converts("softmax", ops.softmax)(_along_axis(ops.softmax))
converts("log_softmax", ops.log_softmax)(_along_axis(ops.log_softmax))
