"""Running and copying a user's module, and leaving it as it was."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from graphq.errors import GraphqError
from graphq.frontends.torch import private
from graphq.frontends.torch.calls import (
    Call,
    arguments_of,
    as_tensors,
    filled,
    parameters_of,
    split,
)
from graphq.frontends.torch.tracing.fake_quantizers import fix_scales
from graphq.frontends.twins import Twins
from graphq.ir import Array
from graphq.ir.floats import widest_taken
from graphq.isolation import TURN


def example_of(model: nn.Module, example_inputs: Any) -> tuple[Call, list[torch.Tensor]]:
    """How ``example_inputs`` calls ``model``, and the tensors in it."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise GraphqError("The model has lazy layers with no weights yet; call it once first.")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise GraphqError("The model's weights are on the meta device; load them first.")
    return call_of(model, *arguments_of(example_inputs, parameters_of(model.forward)))


def call_of(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[Call, list[torch.Tensor]]:
    (args, kwargs), tensors = split((args, dict(kwargs)))
    if not tensors:
        raise GraphqError("example_inputs holds no tensor; give what the model is called with.")
    call = Call(parameters_of(model.forward), args, kwargs, {})
    return call, _suited(tensors, model, call)


def plain(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """Dense tensors of no subclass, with no gradient."""
    given = as_tensors(list(tensors))
    if any(tensor.layout != torch.strided or tensor.is_meta for tensor in given):
        raise GraphqError("An input is a sparse or meta tensor; give a dense one with values.")
    return [tensor.detach().as_subclass(torch.Tensor).contiguous() for tensor in given]


def _suited(tensors: Sequence[Any], model: nn.Module, call: Call) -> list[torch.Tensor]:
    """Plain tensors on the model's device.

    NumPy's default, float64, takes the type of the weights unless the model runs on it as it is.
    """
    weights = [p for p in model.parameters() if p.is_floating_point()]
    given = [x.to(weights[0].device) if weights else x for x in plain(tensors)]
    if len({weight.dtype for weight in weights}) != 1:
        return given
    narrow = [x.to(weights[0].dtype) if x.dtype == torch.float64 else x for x in given]
    return widest_taken(given, narrow, lambda inputs: run(model, call, inputs))


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    new = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter) and type(new) is torch.Tensor:
        new = private.parameter_like(tensor, new)
    vars(new).update(vars(tensor))
    return new


def _bytes(tensor: torch.Tensor) -> Array:
    if type(tensor.detach()) is not torch.Tensor or tensor.is_meta or tensor.is_quantized:
        return np.array([private.version(tensor)])
    data: Array = tensor.detach().to_dense().flatten().contiguous().view(torch.uint8).cpu().numpy()
    return data


def _scramble(tensor: torch.Tensor) -> None:
    with inference():
        tensor.data = tensor + 1000 if tensor.is_floating_point() else (tensor == 0).to(tensor)


TWINS = Twins(nn.Module, torch.Tensor, _cloned, _bytes, _scramble, (torch.jit.ScriptModule,))


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """No gradients and no autocast, whatever the caller has set, and no export under way."""
    with TURN, torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def twin(model: nn.Module, same_weights: bool = False) -> nn.Module:
    """A private ``model`` in eval mode. With ``same_weights``, it must not change those."""
    with inference():
        new: nn.Module = TWINS.of(model, {id(p): p for p in model.parameters() if same_weights})
        for module in new.modules():
            module.training = False
        fix_scales(new)
    return new


def called(model: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> Any:
    """The result of ``model`` itself, which may change both it and ``tensors``."""
    args, kwargs = filled((call.args, dict(call.kwargs)), tensors)
    with inference():
        return model(*args, **kwargs)


def run(model: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> Any:
    """The model's result in eval mode. Neither it, the inputs nor the random state is changed."""
    with inference(), torch.random.fork_rng([]):
        return called(twin(model), call, [x.clone() for x in tensors])


def same_results(a: Any, b: Any) -> bool:
    """Whether two results hold the same tensors, to rounding."""

    def close(x: torch.Tensor, y: torch.Tensor) -> bool:
        share = max(1e-3, 8 * torch.finfo(x.dtype).eps) if x.is_floating_point() else 0
        x, y = (torch.as_tensor(t).double().nan_to_num(0, 0, 0) for t in (x, y))
        return x.shape == y.shape and bool((x - y).norm() <= share * x.norm())

    ours, theirs = (as_tensors(split(result)[1]) for result in (a, b))
    return len(ours) == len(theirs) and all(map(close, ours, theirs))


def copied(model: nn.Module, replacements: Mapping[str, nn.Module] = {}) -> nn.Module:
    """A deep copy, with ``replacements`` for the layers at their paths under every name."""
    memo: dict[int, Any] = {
        id(model.get_submodule(path)): new for path, new in replacements.items()
    }
    for module in model.modules():
        # weight_norm leaves a computed weight behind, which torch refuses to copy.
        computed = [x for x in vars(module).values() if torch.is_tensor(x) and not x.is_leaf]
        memo |= {id(tensor): tensor.detach().clone() for tensor in computed}
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise GraphqError(
            f"Cannot copy the model ({error}); remove that attribute, or give it a __deepcopy__."
        ) from error
