"""Running and copying a user's module, and leaving it as it was."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graphq.errors import GraphqError
from graphq.frameworks.torch.calls import (
    Call,
    arguments_of,
    as_tensors,
    filled,
    parameters_of,
    split,
)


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
    return Call(parameters_of(model.forward), args, kwargs, {}), suited(tensors, model)


def suited(tensors: Sequence[Any], model: nn.Module) -> list[torch.Tensor]:
    """Plain tensors on the model's device. NumPy's default, float64, takes the model's type."""
    weights = [p for p in model.parameters() if p.is_floating_point()]
    dtypes = {weight.dtype for weight in weights}

    def plain(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided or tensor.is_meta:
            raise GraphqError("An input is a sparse or meta tensor; give a dense one with values.")
        tensor = tensor.detach().as_subclass(torch.Tensor).contiguous()
        if tensor.dtype == torch.float64 and len(dtypes) == 1:
            tensor = tensor.to(weights[0].dtype)
        return tensor.to(weights[0].device) if weights else tensor

    return [plain(tensor) for tensor in as_tensors(list(tensors))]


def run(model: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> Any:
    """The model's result in eval mode. Neither it, the inputs nor the random state is changed."""
    with borrowed(model), torch.random.fork_rng([]):
        args, kwargs = filled((call.args, dict(call.kwargs)), [x.clone() for x in tensors])
        return model(*args, **kwargs)


def same_results(a: Any, b: Any) -> bool:
    """Whether two results hold the same tensors, to rounding."""

    def close(x: torch.Tensor, y: torch.Tensor) -> bool:
        share = max(1e-3, 8 * torch.finfo(x.dtype).eps) if x.is_floating_point() else 0
        x, y = (torch.as_tensor(t).double().nan_to_num(0, 0, 0) for t in (x, y))
        return x.shape == y.shape and bool((x - y).norm() <= share * x.norm())

    ours, theirs = (as_tensors(split(result)[1]) for result in (a, b))
    return len(ours) == len(theirs) and all(map(close, ours, theirs))


@contextlib.contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """``model`` in eval mode, with changes to its attributes, hooks and buffers undone after."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [v for state in holders for v in state.values() if _is_holder(v)]
    saved = [list(holder.items() if isinstance(holder, dict) else holder) for holder in holders]
    try:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            copies = {id(buffer): buffer.detach().clone() for buffer in model.buffers()}
            for module in model.modules():
                module.training = False
                for name, buffer in list(module._buffers.items()):
                    module._buffers[name] = copies.get(id(buffer), buffer)
            yield
    finally:
        for holder, contents in zip(holders, saved, strict=True):
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(contents)


def _is_holder(value: Any) -> bool:
    """Subclasses of other packages may be frozen."""
    is_standard = type(value).__module__ in ("builtins", "collections")
    return is_standard and isinstance(value, dict | list)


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
