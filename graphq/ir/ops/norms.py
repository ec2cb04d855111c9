"""Normalisations and softmax, each written in reductions and elementwise ops."""

from __future__ import annotations

from graphq.ir.node import Needs, Node, TensorType, composite
from graphq.ir.ops.activations import rsqrt
from graphq.ir.ops.elementwise import exp, log
from graphq.ir.ops.movement import expand, reshaped
from graphq.ir.ops.reductions import check_axes, mean, reduce_max, reduce_sum


def _along(needs: Needs, x: TensorType, axis: int, *vectors: TensorType) -> TensorType:
    check_axes(needs, x, (axis,))
    needs.floats(x, *vectors)
    for vector in vectors:
        needs.that(vector.rank == 1, "its parameters must be vectors")
        needs.equal(
            vector.shape[0], x.shape[axis], "its parameters must match the input's channels"
        )
    return x


def _batch_norm(x: Node, scale: Node, shift: Node) -> Node:
    shape = (x.shape[1], *[1] * (x.rank - 2))
    return x * reshaped(scale, shape) + reshaped(shift, shape)


@composite(_batch_norm)
def batch_norm(needs: Needs, x: TensorType, scale: TensorType, shift: TensorType) -> TensorType:
    """``x * scale + shift`` along axis 1: the running statistics are already folded in."""
    return _along(needs, x, 1, scale, shift)


def _rms_norm(x: Node, weight: Node, *, eps: float) -> Node:
    return x * rsqrt(mean(x * x, axes=(x.rank - 1,)) + eps) * weight


@composite(_rms_norm)
def rms_norm(needs: Needs, x: TensorType, weight: TensorType, *, eps: float) -> TensorType:
    """Along the last axis."""
    return _along(needs, x, x.rank - 1, weight)


def _layer_norm(x: Node, weight: Node, bias: Node, *, eps: float) -> Node:
    return rms_norm(x - mean(x, axes=(x.rank - 1,)), weight, eps=eps) + bias


@composite(_layer_norm)
def layer_norm(
    needs: Needs, x: TensorType, weight: TensorType, bias: TensorType, *, eps: float
) -> TensorType:
    """Along the last axis."""
    return _along(needs, x, x.rank - 1, weight, bias)


def _group_norm(x: Node, weight: Node, bias: Node, *, groups: int, eps: float) -> Node:
    batch, channels = x.shape[:2]

    def group_mean(values: Node) -> Node:
        by_channel = mean(values, axes=tuple(range(2, x.rank))) if x.rank > 2 else values
        if groups == channels:
            return by_channel
        grouped = reshaped(by_channel, (batch, groups, channels // groups))
        return reshaped(expand(mean(grouped, axes=(2,)), shape=grouped.shape), by_channel.shape)

    centred = x - group_mean(x)
    return batch_norm(centred * rsqrt(group_mean(centred * centred) + eps), weight, bias)


@composite(_group_norm)
def group_norm(
    needs: Needs, x: TensorType, weight: TensorType, bias: TensorType, *, groups: int, eps: float
) -> TensorType:
    """Instance norm is this with one group for each channel."""
    _along(needs, x, 1, weight, bias)
    needs.that(isinstance(groups, int) and groups >= 1, "it needs at least one group")
    needs.equal(x.shape[1] % groups, 0, "the groups must divide the channels")
    return x


def _softmax(x: Node, *, axis: int) -> Node:
    weights = exp(x - reduce_max(x, axes=(axis,)))
    return weights * (1 / reduce_sum(weights, axes=(axis,)))


@composite(_softmax)
def softmax(needs: Needs, x: TensorType, *, axis: int) -> TensorType:
    return _along(needs, x, axis)


def _log_softmax(x: Node, *, axis: int) -> Node:
    shifted = x - reduce_max(x, axes=(axis,))
    return shifted - log(reduce_sum(exp(shifted), axes=(axis,)))


@composite(_log_softmax)
def log_softmax(needs: Needs, x: TensorType, *, axis: int) -> TensorType:
    return _along(needs, x, axis)
