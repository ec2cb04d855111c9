"""Training ``ColumnParallelLinear`` and ``RowParallelLinear``, and putting them together again.

Their own ``forward`` uses ops that have no CPU kernels. This one needs only ``all_reduce``.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import paddle
import paddle.nn.functional as F
from paddle import distributed
from paddle.autograd import PyLayer
from paddle.distributed.fleet.meta_parallel import ColumnParallelLinear, RowParallelLinear

from graphq.training.backend import Layout

PARALLEL = (ColumnParallelLinear, RowParallelLinear)


def reduced(values: Any, op: Any, group: Any) -> Any:
    result = values.detach().contiguous().clone()
    distributed.all_reduce(result, op, group)
    return result


class _Summed(PyLayer):
    """The sum of the processes' partial results."""

    @staticmethod
    def forward(context: Any, x: Any, group: Any) -> Any:
        return reduced(x, distributed.ReduceOp.SUM, group)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient


class _Spread(PyLayer):
    """A tensor that every process has, and from which each computes a part."""

    @staticmethod
    def forward(context: Any, x: Any, group: Any) -> Any:
        context.group = group
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return reduced(gradient, distributed.ReduceOp.SUM, context.group)


@dataclass(frozen=True)
class Shard:
    """As ``graphq.training.backend.Shard``."""

    group: Any
    split: Literal["inputs", "outputs"]

    @classmethod
    def of(cls, layer: Any) -> Shard | None:
        if not isinstance(layer, PARALLEL) or not layer.is_mp:
            return None
        by_rows = isinstance(layer, RowParallelLinear)
        return cls(layer.model_parallel_group, "inputs" if by_rows else "outputs")

    def largest(self, values: Any) -> Any:
        return reduced(values, distributed.ReduceOp.MAX, self.group)

    def own(self, values: Any) -> Any:
        return paddle.split(values, self.group.nranks, -1)[self.group.rank]

    def whole(self, weight: Any) -> Any:
        return self.joined(weight, 0 if self.split == "inputs" else -1)

    def joined(self, part: Any, axis: int) -> Any:
        parts = [paddle.zeros_like(part)] * self.group.nranks
        parts[self.group.rank] = part
        return _Summed.apply(paddle.concat(parts, axis), self.group)


def sharded_linear(layer: Any, shard: Shard, product: Callable[..., Any], x: Any) -> Any:
    x, weight = product("", x, layer.weight, Layout(-1, transposed=True, shard=shard))
    if shard.split == "outputs":
        y = F.linear(_Spread.apply(x, shard.group), weight, layer.bias)
        return shard.joined(y, -1) if layer.gather_output else y
    if not layer.input_is_parallel:
        x = shard.own(_Spread.apply(x, shard.group))
    y = _Summed.apply(F.linear(x, weight), shard.group)
    return y if layer.bias is None else y + layer.bias


def make_whole(layer: Any, shard: Shard) -> None:
    """Turn ``layer`` into one that holds all of its weight."""
    with paddle.no_grad():
        values = {"weight": shard.whole(layer.weight)}
        if shard.split == "outputs" and layer.bias is not None:
            values["bias"] = shard.joined(layer.bias, 0)
    for name, whole in values.items():
        zeros = paddle.nn.initializer.Constant(0)
        parameter = layer.create_parameter(
            whole.shape, dtype=whole.dtype, default_initializer=zeros
        )
        parameter.set_value(whole)
        setattr(layer, name, parameter)
    layer.is_mp = layer.mp_async_allreduce = False
    layer.world_size, layer.model_parallel_group, layer.linear = 1, None, F.linear
