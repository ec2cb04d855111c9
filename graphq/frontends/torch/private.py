"""Every private name of torch that graphq uses, so that a new release is met in one file."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import FrameType, FunctionType
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental import _config, sym_node
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

from graphq.isolation import patched

__all__ = [
    "BatchNorm",
    "FakeTensorMode",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
    "unset_fake_temporarily",
]

PRE_HOOKS = "_forward_pre_hooks"
POST_HOOKS = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
"""The dictionaries in ``vars(module)``."""

check, parse_schema = torch._check, torch._C.parse_schema
pack_padded_sequence, pad_packed_sequence = torch._pack_padded_sequence, torch._pad_packed_sequence

# torch's attention hands itself to a mode whole, and so hides its projections. This copy does not.
_ATTENTION = nn.functional.multi_head_attention_forward
open_attention = FunctionType(
    _ATTENTION.__code__,
    {**_ATTENTION.__globals__, "has_torch_function": lambda tensors: False},
    argdefs=_ATTENTION.__defaults__,
)

_set_openmp_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", int)


def schema(operator: OpOverload) -> Any:
    return operator._schema


def is_dispatched(operator: OpOverload) -> bool:
    """TorchScript's builtins share ATen's namespace, but are not in the dispatcher."""
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def custom_op_module(name: str) -> str | None:
    """Where the ``torch.library.custom_op`` of this name is defined, if there is one."""
    return OPDEFS[name]._init_fn.__module__ if name in OPDEFS else None


def script_children(script: torch.jit.ScriptModule) -> list[tuple[str, Any]]:
    """Also one that is there twice, which ``named_children`` gives once."""
    return list(script._modules.items())


def script_methods(script: torch.jit.ScriptModule) -> dict[str, Any]:
    return {name: script._c._get_method(name) for name in script._c._method_names()}


def version(tensor: torch.Tensor) -> int:
    """It goes up with each write in place."""
    return int(tensor._version)


def base(tensor: torch.Tensor) -> torch.Tensor:
    """What ``tensor`` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def storage_id(tensor: torch.Tensor) -> int:
    """A fake tensor has no address to tell its storage by."""
    return int(tensor.untyped_storage()._cdata)


def parameter_like(parameter: nn.Parameter, values: torch.Tensor) -> nn.Parameter:
    """Of the same subclass, whose constructor may take anything."""
    return torch.Tensor._make_subclass(type(parameter), values, parameter.requires_grad)


def set_graph_module(program: torch.export.ExportedProgram, module: fx.GraphModule) -> None:
    program._graph_module = module


def shape_environment(fake: torch.Tensor) -> Any:
    return fake.fake_mode.shape_env


@contextmanager
def one_thread() -> Iterator[None]:
    """For this thread's ops alone, where ``torch.set_num_threads`` would change other threads'."""
    before = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(before)


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """Otherwise export assumes that no size is 1, and a branch on that leaves no trace."""
    setting: AbstractContextManager[Any] = _config.patch(backed_size_oblivious=True)
    return setting


def watching_branches(
    fake: torch.Tensor, note: Callable[[sympy.Basic, FrameType], None]
) -> AbstractContextManager[None]:
    """``note`` gets each condition on sizes that is found true, and the frame that asked.

    No hook sees these: a mode sees only tensors, and export logs a condition only where no earlier
    one implies it. What is patched belongs to this one export.
    """
    environment = shape_environment(fake)
    evaluate = environment.evaluate_sym_node

    def evaluated(number: Any, *args: Any, **kwargs: Any) -> Any:
        formula, value = number.expr, evaluate(number, *args, **kwargs)
        if number.pytype is bool:
            frame: Any = inspect.currentframe()
            while frame.f_code.co_filename in (__file__, torch.__file__, sym_node.__file__):
                frame = frame.f_back
            note(formula if value else sympy.Not(formula), frame)
        return value

    return patched(environment, evaluate_sym_node=evaluated)
