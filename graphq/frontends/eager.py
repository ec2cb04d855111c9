"""Running a user's model in its own framework, on arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from graphq.check.agreement import TOLERANCE
from graphq.errors import GraphqError
from graphq.frontends.calls import Call, arguments_of, parameters_of
from graphq.frontends.framework import Format, Framework
from graphq.ir import DOUBLE, Array
from graphq.ir.floats import widest_taken
from graphq.signature import split

_ROUNDINGS = 8  # how far a half-precision model's own errors add up, in steps of its type


def example_of(framework: Framework, model: Any, example: Any) -> tuple[Call, list[Array]]:
    """How ``example`` calls ``model``, and the tensors in it."""
    return call_of(framework, model, *arguments_of(example, parameters_of(framework, model)))


def call_of(
    framework: Framework, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Call, list[Array]]:
    """float64, which NumPy makes by default, stays only where the model runs on it as it is."""
    (args, kwargs), leaves = split((args, dict(kwargs)), framework.tensors)
    if not leaves:
        raise GraphqError("example_inputs holds no tensor; give what the model is called with.")
    call = Call(framework, parameters_of(framework, model), args, kwargs)
    arrays = list(map(framework.array, leaves))

    def try_out(formats: list[Format]) -> None:
        with framework.seeded():
            run(model, replace(call, formats=tuple(formats)), arrays)

    call = replace(call, formats=tuple(widest_taken(*framework.formats(model, leaves), try_out)))
    return call, as_taken(call, arrays)


def as_taken(call: Call, arrays: Sequence[Array]) -> list[Array]:
    """Copies of ``arrays``, rounded as they are when they reach the model."""
    with call.framework.inference():
        return list(map(call.framework.array, call.tensors(arrays)))


def called(
    model: Any, call: Call, arrays: Sequence[Array], data: str = "this input"
) -> tuple[list[Array], list[Array]]:
    """What ``model`` itself returns, and its inputs as it leaves them. It may change itself."""
    framework = call.framework
    with framework.inference():
        tensors = call.tensors(arrays)
        try:
            _, outputs = split(call.bound(model, tensors)(), framework.tensors)
        except GraphqError:
            raise
        except Exception as error:
            given = ", ".join(f"{dtype_name(x)}{list(x.shape)}" for x in tensors)
            raise GraphqError(
                f"The model itself fails on {data} ({given}){framework.explained(error)}. Check "
                "its rank, channels and dtype."
            ) from error
        found = [np.array(framework.result_array(y)) for y in outputs]
        return found, list(map(framework.array, tensors))


def results(model: Any, call: Call, arrays: Sequence[Array]) -> list[Array]:
    return called(model, call, arrays)[0]


def run(model: Any, call: Call, arrays: Sequence[Array], data: str = "the example") -> list[Array]:
    """The results in eval mode, of a twin, so that ``model`` stays as it is."""
    return called(call.framework.twin(model), call, arrays, data)[0]


def answers_as(
    expected: Sequence[Array], model: Any, call: Call, arrays: Sequence[Array], precision: float
) -> bool:
    """Whether an altered ``model`` still gives the results that were drawn from the seed."""
    try:
        with call.framework.seeded():
            found = run(model, call, arrays)
    except GraphqError:
        return False
    return agree(found, expected, max(TOLERANCE, _ROUNDINGS * precision))


def agree(
    found: Sequence[Array], expected: Sequence[Array], share: float, slack: float = 0
) -> bool:
    """Whether each result is off by at most a ``share`` of its norm, plus ``slack``."""

    def is_close(a: Array, b: Array) -> bool:
        if b.dtype.kind not in "fc":
            return bool(np.sum(a != b) <= share * b.size)  # a tie may fall either way
        finite, wide = np.isfinite(b), np.result_type(b, DOUBLE)
        a, b = a[finite].astype(wide), b[finite].astype(wide)
        return bool(np.linalg.norm(a - b) <= share * np.linalg.norm(b) + slack)

    same_shapes = [x.shape for x in found] == [x.shape for x in expected]
    return same_shapes and all(map(is_close, found, expected))


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]
