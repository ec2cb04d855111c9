"""The marks that torch.ao's quantizers leave on a model: stubs and ``qconfig`` attributes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from graphq.frontend import Marks
from graphq.frontends.calls import Call
from graphq.frontends.eager import called
from graphq.frontends.torch.private import tree_leaves, tree_map_only
from graphq.ir import Array

# By name, since torch.ao.quantization is deprecated and may not be there to import.
_OPENS_REGION = {"QuantStub": True, "DeQuantStub": False}
_OBSERVERS = {"HistogramObserver": "mse", "MinMaxObserver": "minmax"}
_SYMMETRIC = (torch.per_tensor_symmetric, torch.per_channel_symmetric)
_PER_TENSOR = (torch.per_tensor_symmetric, torch.per_tensor_affine)


def marks_of(model: nn.Module, call: Call, arrays: Sequence[Array]) -> Marks:
    """For each marked layer, None for float, or else its settings as fields of ``QConfig``."""
    modules = dict(model.named_modules(remove_duplicate=False))
    marks = {
        path: module.qconfig and _settings(module.qconfig)
        for path, module in modules.items()
        if _is_qconfig(getattr(module, "qconfig", ())) and _stub(module) is None
    }
    if any(mark is not None for mark in marks.values()):
        marks.setdefault("", None)
    if not any(map(_stub, modules.values())):
        return marks
    inside = _between_stubs(model, call, arrays)
    if not inside:
        return marks
    return {path: _inherited(marks, path) if path in inside else None for path in modules}


def _inherited(marks: Marks, path: str) -> Mapping[str, Any] | None:
    if path in marks or not path:
        return marks.get(path, {})
    return _inherited(marks, path.rpartition(".")[0])


def _is_qconfig(value: Any) -> bool:
    return value is None or (hasattr(value, "activation") and hasattr(value, "weight"))


def _stub(module: nn.Module) -> bool | None:
    names = (cls.__name__ for cls in type(module).__mro__)
    return next((_OPENS_REGION[name] for name in names if name in _OPENS_REGION), None)


def _settings(qconfig: Any) -> dict[str, Any]:
    """Activations keep graphq's finer scales, and ``reduce_range`` has no use on its kernels."""
    settings: dict[str, Any] = {}
    for role in ("activation", "weight"):
        observer = getattr(qconfig, role)()
        observer = getattr(observer, "activation_post_process", observer)
        if (scheme := getattr(observer, "qscheme", None)) is None:
            continue
        settings[f"{role}_symmetric"] = scheme in _SYMMETRIC
        if role == "weight":
            settings["weight_granularity"] = "tensor" if scheme in _PER_TENSOR else "channel"
        for name, ours in _OBSERVERS.items():
            if type(observer).__name__.endswith(name):
                settings[f"{role}_observer"] = ours
    return settings


class _Regions(TorchFunctionMode):
    """Follows tensors from each QuantStub to a DeQuantStub, and notes the layers that use them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors = WeakIdKeyDictionary()
        self.stack: list[nn.Module] = []
        self.layers: set[nn.Module] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        results = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        if results and any(
            torch.is_tensor(x) and x in self.tensors for x in tree_leaves((args, kwargs))
        ):
            self.tensors.update(dict.fromkeys(results))
            self.layers.update(self.stack[-1:])
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.stack.append(module)

    def leave(self, module: nn.Module, args: Any, result: Any) -> Any:
        def crossed(tensor: torch.Tensor) -> torch.Tensor:
            view = tensor.view_as(tensor)
            self.tensors.pop(view, None)
            if _stub(module):
                self.tensors[view] = None
            return view

        result = result if _stub(module) is None else tree_map_only(torch.Tensor, crossed, result)
        self.stack.pop()
        return result


def _between_stubs(model: nn.Module, call: Call, arrays: Sequence[Array]) -> set[str]:
    regions, model = _Regions(), call.framework.twin(model)
    for module in model.modules():
        call.framework.watch(module, regions.enter, regions.leave)
    with regions:
        called(model, call, arrays)
    paths = model.named_modules(remove_duplicate=False)
    return {path for path, module in paths if module in regions.layers}
