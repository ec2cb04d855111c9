"""torch models in, through torch.export, and torch modules out."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from graphq.frontend import Frontend
from graphq.frontends.fusion import fuse_layers
from graphq.frontends.parts import trace_parts
from graphq.frontends.torch.eager import TORCH
from graphq.frontends.torch.fusion import FUSIBLE
from graphq.frontends.torch.host import load_host
from graphq.frontends.torch.tracing.models import trace, trace_call
from graphq.ir import Array


class _Frontend:
    trace = staticmethod(trace)
    trace_parts = staticmethod(partial(trace_parts, TORCH, trace_call))
    fuse_layers = staticmethod(partial(fuse_layers, TORCH, trace_call, FUSIBLE))
    load_host = staticmethod(load_host)

    def accepts(self, model: Any) -> bool:
        is_module = isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)
        return is_module or isinstance(model, torch.export.ExportedProgram)

    def members(self, model: Any) -> Iterable[Any]:
        return list(model.modules()) if isinstance(model, nn.Module) else ()

    def as_layer(self, function: Any) -> nn.Module:
        class Example(nn.Module):
            def forward(self, *tensors: torch.Tensor) -> Any:
                return function(*tensors)

        return function if isinstance(function, nn.Module) else Example()

    def assign(self, parameter: torch.Tensor, values: Array) -> None:
        parameter.detach().copy_(torch.from_numpy(values))


FRONTEND: Frontend = _Frontend()
