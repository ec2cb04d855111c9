"""Every private name of torch that graphq uses, so that a new release is met in one file."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx, nn
from torch._library.custom_ops import OPDEFS
from torch._ops import OpOverload
from torch.fx.experimental import _config
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "BatchNorm",
    "OpOverload",
    "TorchDispatchMode",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

PRE_HOOKS = "_forward_pre_hooks"
POST_HOOKS = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"
"""The dictionaries in ``vars(module)``."""

check = torch._check


def schema(operator: OpOverload) -> Any:
    return operator._schema


def is_dispatched(operator: OpOverload) -> bool:
    """TorchScript's builtins share ATen's namespace, but are not in the dispatcher."""
    return bool(torch._C._dispatch_has_kernel(operator.name()))


def custom_op_module(name: str) -> str | None:
    """Where the ``torch.library.custom_op`` of this name is defined, if there is one."""
    return OPDEFS[name]._init_fn.__module__ if name in OPDEFS else None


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


def sizes_may_be_one() -> AbstractContextManager[Any]:
    """Otherwise export assumes that no size is 1, and a branch on that leaves no trace."""
    patched: AbstractContextManager[Any] = _config.patch(backed_size_oblivious=True)
    return patched
