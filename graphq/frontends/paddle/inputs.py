"""The call and the arrays that a user's example stands for."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.paddle.calls import Call, slotted
from graphq.frontends.paddle.eager import run
from graphq.ir import DOUBLE, FLOAT, Array
from graphq.ir.floats import as_input, widest_taken
from graphq.plain import as_array


def example_call(layer: Any, example: Any) -> tuple[Call, list[Array]]:
    if isinstance(example, Mapping):
        return call_of(layer, (), example)
    return call_of(layer, tuple(example) if isinstance(example, tuple | list) else (example,), {})


def call_of(
    layer: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Call, list[Array]]:
    forward = inspect.signature(getattr(layer.forward, "dygraph_function", layer.forward))
    try:
        forward.bind(*args, **kwargs)
    except TypeError as error:
        raise GraphqError(
            f"The example does not suit {type(layer).__name__}.forward{forward}: {error}. Give a "
            "tensor, a tuple of positional arguments, or a mapping of keyword arguments."
        ) from None
    parameters = forward.parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    positional += [f"args_{index}" for index in range(len(args) - len(positional))]
    (args, kwargs), leaves = slotted((args, dict(kwargs)))
    if not leaves:
        raise GraphqError("The example holds no tensor; give the tensors that the model takes.")
    call = Call(args, kwargs, tuple(positional))
    # float64, which NumPy makes by default, becomes float32 unless the layer runs on it as it is.
    given = [as_array(leaf, DOUBLE if "float64" in str(leaf.dtype) else FLOAT) for leaf in leaves]
    narrow = [as_input(x, FLOAT) for x in given]
    arrays = widest_taken(given, narrow, lambda inputs: run(layer, call, inputs))
    doubles = frozenset(at for at, x in enumerate(arrays) if x.dtype == DOUBLE)
    return replace(call, doubles=doubles), arrays
