"""torch's own ways to copy, watch and run a user's module."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from graphq.errors import GraphqError
from graphq.frontends.framework import PLAIN, Format, Framework
from graphq.frontends.torch import private
from graphq.frontends.torch.marks import marks_of
from graphq.frontends.torch.rehearsing import compute_alike
from graphq.frontends.torch.tensors import to_array, to_tensor
from graphq.frontends.torch.tracing.exporting import users_line
from graphq.frontends.torch.tracing.fake_quantizers import fix_scales, is_fake_quantizer
from graphq.frontends.torch.uses import is_dense_matrix, uses_of
from graphq.frontends.twins import Twins
from graphq.ir import Array
from graphq.isolation import TURN, python_seeded

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


@contextlib.contextmanager
def inference() -> Iterator[None]:
    with TURN, torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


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


def devices_of(weights: Sequence[Any], tensors: Sequence[Any]) -> list[torch.device]:
    """Inputs go to the weights, unless the caller has placed them: lengths may be on the CPU."""
    if not weights or (not weights[0].is_cpu and not all(x.is_cpu for x in tensors)):
        return [x.device for x in tensors]
    return [weights[0].device] * len(tensors)


def _class_of(layer: nn.Module) -> Any:
    """A TorchScript module has only the name of its class, so only torch's own are found."""
    if isinstance(layer, torch.jit.ScriptModule):
        return vars(nn).get(getattr(layer, "original_name", ""), type(layer))
    return nn.utils.parametrize.type_before_parametrizations(layer)


def _parameter(argument: Any) -> inspect.Parameter:
    default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(argument.name.replace(".", "_"), kind, default=default)


class _Torch(Framework):
    twins = Twins(
        nn.Module,
        torch.Tensor,
        (private.CHILDREN, private.PARAMETERS, private.BUFFERS),
        _cloned,
        _bytes,
        _scramble,
        opaque=(torch.jit.ScriptModule,),
    )
    tensors = (torch.Tensor, np.ndarray)
    plain = (*PLAIN, torch.dtype, torch.device, torch.Size)
    host = torch.device("cpu")
    marks = staticmethod(marks_of)
    inference = staticmethod(inference)
    version = staticmethod(private.version)

    def array(self, tensor: Any) -> Array:
        if not isinstance(tensor, torch.Tensor):
            return np.asarray(tensor)
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if not is_dense or tensor.is_meta or tensor.is_quantized:
            raise GraphqError(
                "Got a sparse, nested, quantized or meta tensor; give a dense one with values."
            )
        return to_array(tensor)

    def compute_alike(self, hollow: Any, inputs: Sequence[Any], calls: Sequence[Any]) -> bool:
        with inference():
            return compute_alike(self.twins, hollow, list(map(torch.as_tensor, inputs)), calls)

    def is_on_host(self, model: Any) -> bool:
        return all(x.is_cpu for x in model.parameters())

    def is_blank(self, tensor: Any) -> bool:
        return bool(tensor.is_meta)

    def tensor_of(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array)

    def result_array(self, tensor: Any) -> Array:
        return to_array(torch.as_tensor(tensor).to_dense())

    def tensor(self, array: Array, format: Format) -> torch.Tensor:
        return to_tensor(array).to(format.device, format.dtype)

    def typed(self, array: Array, dtype: str) -> torch.Tensor:
        return to_tensor(array).to(getattr(torch, dtype))

    def refilled(self, tensor: Any, array: Array) -> torch.Tensor:
        new = to_tensor(array).to(tensor.dtype)
        return private.parameter_like(tensor, new) if isinstance(tensor, nn.Parameter) else new

    def formats(self, model: Any, leaves: Sequence[Any]) -> tuple[list[Format], list[Format]]:
        if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
            raise GraphqError("The model has lazy layers with no weights yet; call it once first.")
        if any(tensor.is_meta for tensor in model.parameters()):
            raise GraphqError("The model's weights are on the meta device; load them first.")
        weights = [x for x in model.parameters() if x.is_floating_point()]
        tensors = [x if torch.is_tensor(x) else to_tensor(np.empty(0, x.dtype)) for x in leaves]
        given = list(map(Format, (x.dtype for x in tensors), devices_of(weights, tensors)))
        if len({weight.dtype for weight in weights}) != 1:
            return given, given
        usual = Format(weights[0].dtype, weights[0].device)
        return given, [usual if x.dtype == torch.float64 else x for x in given]

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with python_seeded(), torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(0)
            for index in gpus:
                torch.cuda.default_generators[index].manual_seed(0)
            yield

    def layers(self, model: Any, path: str = "", duplicates: bool = False) -> dict[str, Any]:
        return dict(model.named_modules(prefix=path, remove_duplicate=not duplicates))

    def parameters(self, layer: Any) -> dict[str, Any]:
        return dict(layer.named_parameters(recurse=False, remove_duplicate=False))

    def watch(self, layer: Any, enter: Callable[..., None], leave: Callable[..., Any]) -> None:
        layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        layer.register_forward_hook(leave)

    def explained(self, error: Exception) -> str:
        return f"{users_line(error)}: {error}"

    def uses(self, layers: Iterable[Any]) -> contextlib.AbstractContextManager[Mapping[Any, int]]:
        return uses_of({x.data_ptr(): layer for layer in layers for x in self.weights(layer)})

    def weights(self, layer: Any) -> list[Any]:
        return list(filter(is_dense_matrix, layer.parameters(recurse=False)))

    def classes(self, model: Any, path: str = "") -> dict[str, type]:
        layers = self.layers(model, path, duplicates=True)
        return {name: _class_of(layer) for name, layer in layers.items()}

    def forward_signature(self, model: Any) -> inspect.Signature:
        if not isinstance(model.forward, torch.ScriptMethod):
            return super().forward_signature(model)
        return inspect.Signature(list(map(_parameter, model.forward.schema.arguments[1:])))

    def learns(self, layer: Any) -> bool:
        return layer.training or is_fake_quantizer(layer)

    def twin(self, model: Any, same_weights: bool = False) -> nn.Module:
        with inference():
            fix_scales(new := super().twin(model, same_weights))
        return new

    def assembled(self, model: Any, replacements: Mapping[str, Any]) -> nn.Module:
        return super().assembled(model, replacements).requires_grad_(False)


TORCH = _Torch()
