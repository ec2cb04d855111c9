"""torch's side of quantization-aware training."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import distributed, nn
from torch.overrides import TorchFunctionMode

from graphq.errors import GraphqError
from graphq.frontends.eager import example_of, results
from graphq.frontends.torch import private
from graphq.frontends.torch.eager import TORCH
from graphq.frontends.torch.tensors import to_array, to_tensor
from graphq.frontends.torch.tracing.parameters import ParameterPaths
from graphq.ir import Array
from graphq.signature import mapped
from graphq.training.backend import Layout

# For each function: the names of its input and weight, the position of the first, that of its
# groups, and whether the weight has its inputs first.
_CONV = ("input", "weight"), 0, 6, False
_TRANSPOSED = ("input", "weight"), 0, 6, True
_MATMUL = ("input", "other"), 0, None, True
_ADDMM = ("mat1", "mat2"), 1, None, True
_PRODUCTS: dict[Any, tuple[tuple[str, str], int, int | None, bool]] = {
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _CONV),
    **dict.fromkeys((F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _TRANSPOSED),
    **dict.fromkeys((torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__), _MATMUL),
    **dict.fromkeys((torch.mm, torch.Tensor.mm), _MATMUL),
    torch.addmm: _ADDMM,
    F.linear: (("input", "weight"), 0, None, False),
}


class _Products(TorchFunctionMode):
    """Hands each weight op to the innermost module that is running, however that module calls it.

    While it is on, torch's transformer layers also leave out their fused shortcut.
    """

    def __init__(self) -> None:
        super().__init__()
        self.running: list[tuple[Callable[..., Any], Counter[str]]] = []
        self.paths: ParameterPaths | None = None  # only while a run is recorded

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is F.multi_head_attention_forward:
            with self:
                return private.open_attention(*args, **kwargs)
        if function in _PRODUCTS:
            args, kwargs = self._operands(_PRODUCTS[function], list(args), dict(kwargs))
        result = function(*args, **kwargs)
        if self.paths is not None and self.paths.knows((args, kwargs)):
            self.paths.derive((args, kwargs), result)
        return result

    def _operands(self, form: Any, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        names, at, groups_at, transposed = form
        args += [kwargs.pop(name) for name in names[max(len(args) - at, 0) :] if name in kwargs]
        if len(args) < at + 2:
            return args, kwargs
        x, weight = args[at : at + 2]
        parameters = () if self.paths is None else self.paths.of(weight)
        if groups_at is None:
            is_parameter = isinstance(private.base(weight), nn.Parameter)
            if weight.ndim != 2 or (transposed and not is_parameter):
                return args, kwargs
            layout = Layout(-1, transposed, parameters=parameters)
        else:
            groups = args[groups_at] if len(args) > groups_at else kwargs.get("groups", 1)
            layout = Layout(1 - weight.ndim, transposed, groups, parameters=parameters)
        product, seen = self.running[-1]
        shape = str(list(weight.shape))
        args[at : at + 2] = product(f"{shape} {seen[shape]}", x, weight, layout)
        seen[shape] += 1
        return args, kwargs


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = _Products()


_thread = _Thread()


class _Torch:
    """As ``graphq.training.backend.Backend``."""

    xp = torch

    def is_float(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    def cast(self, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return x.to(dtype)

    def numpy(self, x: torch.Tensor) -> Array:
        return to_array(x.detach())

    def tensor(self, values: Array) -> torch.Tensor:
        return to_tensor(values)

    def assign(self, x: torch.Tensor, values: torch.Tensor) -> None:
        x.detach().copy_(values)

    def largest(self, values: torch.Tensor) -> torch.Tensor:
        if distributed.is_available() and distributed.is_initialized():
            # A maximum may drop a NaN on some processes and not on others.
            values = values.nan_to_num(torch.inf, torch.inf, torch.inf)
            distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return values

    def add_state(self, layer: Any, name: str, values: Array, model: Any, learned: bool) -> None:
        neighbour = next(chain(layer.parameters(), model.parameters(), model.buffers()), None)
        tensor = to_tensor(values).to("cpu" if neighbour is None else neighbour.device)
        if learned:
            layer.register_parameter(name, nn.Parameter(tensor))
        else:
            layer.register_buffer(name, tensor)

    def layers(self, model: nn.Module) -> Mapping[str, nn.Module]:
        modules = model.named_modules(remove_duplicate=False)
        return {path: m for path, m in modules if not isinstance(m, torch.jit.ScriptModule)}

    def is_norm(self, layer: Any) -> bool:
        return isinstance(layer, private.BatchNorm) and layer.running_var is not None

    def norm_scale(self, norm: nn.Module) -> torch.Tensor:
        scale = (norm.running_var + norm.eps).rsqrt()
        return scale if norm.weight is None else scale * norm.weight

    def is_table(self, layer: Any) -> bool:
        return getattr(type(layer), "forward", None) is nn.Embedding.forward

    def shard(self, layer: nn.Module) -> None:
        return None

    def intercepted(
        self, layer: nn.Module, forward: Callable[..., Any], product: Callable[..., Any]
    ) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            mode = _thread.mode
            mode.running.append((product, Counter()))
            try:
                if len(mode.running) > 1:
                    return forward(*args, **kwargs)
                with mode:
                    return forward(*args, **kwargs)
            finally:
                mode.running.pop()

        return call

    def copied(self, model: Any) -> nn.Module:
        if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
            raise GraphqError(f"Cannot train a {type(model).__name__}; give a torch.nn.Module.")
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise GraphqError(
                "Give prepare_qat the model itself, and wrap its result in DistributedDataParallel."
            )
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise GraphqError("The model has lazy layers with no weights yet; call it once first.")
        if any(tensor.is_meta for tensor in model.parameters()):
            raise GraphqError("The model's weights are on the meta device; load them first.")
        return TORCH.copied(model)

    def make_standalone(self, model: nn.Module) -> None:
        for module in model.cpu().modules():  # which leaves behind what is no buffer
            own = vars(module)
            own.update({name: x.cpu() for name, x in own.items() if torch.is_tensor(x)})

    def detached(self, example: Any) -> Any:
        return mapped(example, lambda x: x.detach().cpu().clone() if torch.is_tensor(x) else x)

    def run(self, model: nn.Module, example: Any, arrays: Sequence[Array] | None) -> list[Array]:
        call, own = example_of(TORCH, model, example)
        with TORCH.inference(), _borrowed(model), _with_paths(model), torch.random.fork_rng([]):
            return results(model, call, own if arrays is None else arrays)


@contextlib.contextmanager
def _with_paths(model: nn.Module) -> Iterator[None]:
    named = (each(remove_duplicate=False) for each in (model.named_parameters, model.named_buffers))
    _thread.mode.paths = ParameterPaths(chain(*named))
    try:
        yield
    finally:
        _thread.mode.paths = None


@contextlib.contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    """``model`` in eval mode, with changes undone after. A twin would not be simulated."""
    holders: list[Any] = [vars(module) for module in model.modules()]
    holders += [v for state in holders for v in state.values() if type(v) in (dict, list)]
    saved = [holder.copy() for holder in holders]
    try:
        copies = {id(buffer): buffer.detach().clone() for buffer in model.buffers()}
        for module in model.modules():
            module.training = False
            buffers = vars(module)[private.BUFFERS]
            buffers.update({k: copies.get(id(v), v) for k, v in buffers.items()})
        yield
    finally:
        for holder, contents in zip(holders, saved, strict=True):
            holder.clear()
            (holder.update if isinstance(holder, dict) else holder.extend)(contents)


BACKEND = _Torch()
