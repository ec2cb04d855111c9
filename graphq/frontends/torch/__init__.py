"""torch models in, through torch.export, and torch modules out."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from graphq.frontend import Frontend
from graphq.frontends.fusion import fuse_layers
from graphq.frontends.methods.bundling import bundle_of, restored
from graphq.frontends.methods.sites import Site
from graphq.frontends.parts import trace_parts
from graphq.frontends.torch.eager import TORCH
from graphq.frontends.torch.fusion import FUSIBLE
from graphq.frontends.torch.host import load_host
from graphq.frontends.torch.recording import recording
from graphq.frontends.torch.tracing.models import trace, trace_call, wrap_saved
from graphq.frontends.torch.tracing.streams import trace_stream
from graphq.ir import Array


class _Frontend:
    trace = staticmethod(trace)
    trace_stream = staticmethod(trace_stream)
    trace_parts = staticmethod(partial(trace_parts, TORCH, trace_call))
    fuse_layers = staticmethod(partial(fuse_layers, TORCH, trace_call, FUSIBLE))
    load_host = staticmethod(load_host)
    recording = staticmethod(recording)
    site = staticmethod(partial(Site, TORCH, trace_call))
    bundle = staticmethod(partial(bundle_of, TORCH))
    restored = staticmethod(partial(restored, TORCH, wrap_saved))

    def accepts(self, model: Any) -> bool:
        return isinstance(model, nn.Module | torch.export.ExportedProgram)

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
