"""Running and copying a user's Layer without changing it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase
from paddle.jit.dy2static.program_translator import ProgramTranslator, StaticFunction

from graphq.errors import GraphqError
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.calls import Call, slotted
from graphq.frontends.twins import Twins
from graphq.ir import Array
from graphq.isolation import TURN

_TOLERANCE = 1e-2  # of the output's norm: this looks for a wrong graph, not for rounding


def _cloned(tensor: Any) -> Any:
    if not tensor._is_initialized():
        return tensor
    new = tensor.detach().clone()
    if isinstance(tensor, EagerParamBase):
        new = EagerParamBase.from_tensor(new, name=tensor.name)
    new.name, new.stop_gradient = tensor.name, tensor.stop_gradient  # a loaded program asks by name
    return new


def _bytes(tensor: Any) -> Array:
    return np.asarray(tensor.numpy() if tensor._is_initialized() else 0)


def _scramble(tensor: Any) -> None:
    with inference():
        new = tensor + 1000 if tensor.is_floating_point() else (tensor == 0).astype(tensor.dtype)
        tensor.set_value(new)


def _unwrapped(value: Any) -> Any:
    return value.dygraph_function if issubclass(type(value), StaticFunction) else value


TWINS = Twins(paddle.nn.Layer, paddle.Tensor, _cloned, _bytes, _scramble, unwrapped=_unwrapped)


@contextmanager
def own_python() -> Iterator[None]:
    """``to_static`` leaves the model's code as it is, and no other thread traces."""
    with TURN, patch.object(ProgramTranslator(), "enable_to_static", False):
        yield


@contextmanager
def inference() -> Iterator[None]:
    with own_python(), pir.eager():
        yield


def twin(model: Any, same_weights: bool = False) -> Any:
    """A private ``model`` in eval mode. With ``same_weights``, it must not change those."""
    with inference():
        new = TWINS.of(model, {id(p): p for p in model.parameters() if same_weights})
    for layer in new.sublayers(include_self=True):
        layer.training = False
    return new


def called(
    model: Any, call: Call, arrays: Sequence[Array], data: str = "the example"
) -> tuple[list[Array], list[Array]]:
    """What ``model`` itself returns in dynamic mode, and its inputs as it leaves them."""
    try:
        with inference():
            tensors = [paddle.to_tensor(x) for x in arrays]
            _, outputs = slotted(call.apply(model, tensors))
            return list(map(np.array, outputs)), list(map(np.asarray, tensors))
    except GraphqError:
        raise
    except Exception as error:
        raise GraphqError(
            f"{type(model).__name__} itself fails on {data}: {pir.summary(error)}. Give inputs "
            "that it runs on."
        ) from error


def run(model: Any, call: Call, arrays: Sequence[Array]) -> list[Array]:
    """The tensors that ``model`` returns in eval mode."""
    return called(twin(model), call, arrays)[0]


def agree(found: list[Array], expected: list[Array], tolerance: float = _TOLERANCE) -> bool:
    if [x.shape for x in found] != [x.shape for x in expected]:
        return False
    for a, b in zip(found, expected, strict=True):
        if b.dtype.kind != "f":
            close = bool(np.sum(a != b) <= tolerance * b.size)  # a tie may fall either way
        else:
            finite = np.isfinite(b)
            a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
            close = bool(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) + 1e-6)
        if not close:
            return False
    return True


def by_path(model: Any, duplicates: bool = False) -> dict[str, Any]:
    return dict(model.named_sublayers(include_self=True, remove_duplicate=not duplicates))


def copied(model: Any, replacements: Mapping[str, Any] | None = None) -> Any:
    """A deep copy, with other layers at some paths."""
    layers = by_path(model)
    memo = {id(layers[path]): layer for path, layer in (replacements or {}).items()}
    with pir.eager():
        for layer in layers.values():
            for tensor in (*layer._buffers.values(), *vars(layer).values()):
                # A reparametrised weight is a computed tensor, which Paddle will not copy.
                if isinstance(tensor, paddle.Tensor) and not tensor.is_leaf:
                    memo[id(tensor)] = tensor.detach().clone()
        try:
            return copy.deepcopy(model, memo)
        except Exception as error:
            raise GraphqError(
                f"Cannot copy the model: {pir.summary(error)}. Remove what copy.deepcopy refuses."
            ) from error
