"""Paddle's side of quantization-aware training."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import distributed, nn
from paddle.distributed.communication.group import Group
from paddle.distributed.fleet.base import topology
from paddle.nn.layer.norm import _BatchNormBase

from graphq.errors import GraphqError
from graphq.frontends.eager import example_of, results
from graphq.frontends.paddle.eager import PADDLE
from graphq.ir import Array
from graphq.signature import mapped
from graphq.training.backend import Layout
from graphq.training.paddle_parallel import PARALLEL, Shard, make_whole, reduced, sharded_linear

_LINEARS = (nn.Linear, *PARALLEL)
_TRANSPOSED = (nn.Conv1DTranspose, nn.Conv2DTranspose, nn.Conv3DTranspose)
_FORWARDS = {cls.forward for cls in (*_LINEARS, *_TRANSPOSED, nn.Conv1D, nn.Conv2D, nn.Conv3D)}

# A group of processes cannot be copied, so the copies of a parallel layer share theirs.
copyreg.pickle(Group, lambda group: (lambda: group, ()))


def _layout(layer: Any) -> Layout:
    if isinstance(layer, _LINEARS):
        return Layout(-1, transposed=True)
    axis = -1 if layer._data_format.endswith("C") else 1
    return Layout(axis, isinstance(layer, _TRANSPOSED), layer._groups)


def _weighted(layer: Any, product: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Paddle's own ``forward``, on a stand-in for ``layer`` that holds the rounded weight."""
    x, *rest = args or [kwargs.pop("x" if "x" in kwargs else "input")]
    if shard := Shard.of(layer):
        return sharded_linear(layer, shard, product, x)
    x, weight = product("", x, layer.weight, _layout(layer))
    stand_in = object.__new__(type(layer))
    vars(stand_in).update(vars(layer), weight=weight)
    return type(layer).forward(stand_in, x, *rest, **kwargs)


def _groups() -> list[Any]:
    """The groups of processes that run the same layers. The stages of a pipeline do not."""
    if not distributed.is_initialized():
        return []
    if (hybrid := topology._HYBRID_PARALLEL_GROUP) is None or hybrid._pp_degree == 1:
        return [None] if distributed.get_world_size() > 1 else []
    kinds = ("data", "sharding", "model")
    groups = [getattr(hybrid, f"get_{kind}_parallel_group")() for kind in kinds]
    return [group for group in groups if group.nranks > 1]


class _Paddle:
    """As ``graphq.training.backend.Backend``."""

    xp = paddle

    def is_float(self, value: Any) -> bool:
        return isinstance(value, paddle.Tensor) and value.is_floating_point()

    def cast(self, x: Any, dtype: Any) -> Any:
        return x if x.dtype == dtype else x.astype(dtype)

    def numpy(self, x: Any) -> Array:
        return np.asarray(self.cast(x, paddle.float32).numpy())

    def tensor(self, values: Array) -> Any:
        return paddle.to_tensor(values)

    def assign(self, x: Any, values: Any) -> None:
        with paddle.no_grad():
            x.set_value(self.cast(values, x.dtype))

    def largest(self, values: Any) -> Any:
        for group in _groups():
            # A maximum may drop a NaN on some processes and not on others.
            values = paddle.where(values.isfinite(), values, paddle.full_like(values, np.inf))
            values = reduced(values, distributed.ReduceOp.MAX, group)
        return values

    def add_state(self, layer: Any, name: str, values: Array, model: Any, learned: bool) -> None:
        if learned:
            start = nn.initializer.Assign(values)
            parameter = paddle.create_parameter(values.shape, "float32", default_initializer=start)
            layer.add_parameter(name, parameter)
        else:
            layer.register_buffer(name, paddle.to_tensor(values))

    def layers(self, model: Any) -> Mapping[str, Any]:
        return PADDLE.layers(model, duplicates=True)

    def is_norm(self, layer: Any) -> bool:
        return isinstance(layer, _BatchNormBase | nn.BatchNorm)

    def norm_scale(self, norm: Any) -> Any:
        scale = (norm._variance + norm._epsilon).rsqrt()
        return scale if norm.weight is None else scale * norm.weight

    def is_table(self, layer: Any) -> bool:
        return getattr(type(layer), "forward", None) is nn.Embedding.forward

    def shard(self, layer: Any) -> Shard | None:
        return Shard.of(layer)

    def intercepted(
        self, layer: Any, forward: Callable[..., Any], product: Callable[..., Any]
    ) -> Callable[..., Any]:
        is_stock = getattr(forward, "__func__", None) in _FORWARDS
        return partial(_weighted, layer, product) if is_stock else forward

    def copied(self, model: Any) -> Any:
        if not isinstance(model, nn.Layer):
            raise GraphqError(
                f"Cannot train a {type(model).__name__}; give a paddle.nn.Layer. A program can go "
                "to graphq.quantize."
            )
        if isinstance(model, paddle.DataParallel):
            raise GraphqError("Give prepare_qat the Layer itself, and wrap its result afterwards.")
        return PADDLE.copied(model)

    def make_standalone(self, model: Any) -> None:
        for layer in PADDLE.layers(model).values():
            if shard := Shard.of(layer):
                make_whole(layer, shard)

    def detached(self, example: Any) -> Any:
        return mapped(example, lambda x: np.array(x) if isinstance(x, PADDLE.tensors) else x)

    def run(self, model: Any, example: Any, arrays: Sequence[Array] | None) -> list[Array]:
        call, own = example_of(PADDLE, model, example)
        with _borrowed(model):
            return results(model, call, own if arrays is None else arrays)


@contextmanager
def _borrowed(model: Any) -> Iterator[None]:
    """``model`` in eval mode, with changes undone after. A twin would not be simulated."""
    saved = [(vars(layer), dict(vars(layer))) for layer in model.sublayers(include_self=True)]
    try:
        for state, before in saved:
            state.update({k: v.copy() for k, v in before.items() if isinstance(v, dict | list)})
            state["training"] = False
        yield
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)


BACKEND = _Paddle()
