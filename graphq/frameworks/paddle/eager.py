"""Running and copying a user's Layer without changing it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import ProgramTranslator

from graphq.errors import GraphqError
from graphq.frameworks.paddle import pir
from graphq.frameworks.paddle.calls import Call, slotted
from graphq.ir import Array

_TOLERANCE = 1e-2  # of the output's norm: this looks for a wrong graph, not for rounding


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """``model`` in eval mode. Whatever is set on its layers meanwhile is undone afterwards."""
    saved = [(vars(layer), dict(vars(layer))) for layer in model.sublayers(include_self=True)]
    try:
        for state, before in saved:
            containers = {k: v for k, v in before.items() if isinstance(v, dict | list | set)}
            state.update({key: copy.copy(value) for key, value in containers.items()})
            state["training"] = False
        with patch.object(ProgramTranslator(), "enable_to_static", False):
            yield
    finally:
        for state, before in saved:
            state.clear()
            state.update(before)


def run(model: Any, call: Call, arrays: list[Array], data: str = "the example") -> list[Array]:
    """The tensors that ``model`` returns in dynamic mode."""
    try:
        with borrowed(model), pir.eager():
            _, outputs = slotted(call.apply(model, [paddle.to_tensor(x) for x in arrays]))
            return [np.asarray(output) for output in outputs]
    except GraphqError:
        raise
    except Exception as error:
        raise GraphqError(
            f"{type(model).__name__} itself fails on {data}: {pir.summary(error)}. Give inputs "
            "that it runs on."
        ) from error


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
