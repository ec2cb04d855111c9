"""ONNX files and ``ModelProto``s, to graphs. It needs neither torch nor Paddle."""

from __future__ import annotations

import os
from typing import Any, NoReturn

import onnx

from graphq.errors import GraphqError, Untraceable
from graphq.frontend import Frontend, Traced, is_onnx_file
from graphq.frontends.onnx.host import load_host
from graphq.frontends.onnx.saved.source import read
from graphq.frontends.onnx.tracing.models import trace_model


def _needs_layers(*_: Any) -> NoReturn:
    raise GraphqError(
        "An ONNX model needs example inputs, and has no layers to copy or to train, as a torch "
        "module or a Paddle layer has: give it, with an example, to quantize, prepare or fuse."
    )


class _Frontend:
    load_host = staticmethod(load_host)
    recording = site = restored = fuse_layers = as_layer = assign = staticmethod(_needs_layers)

    def accepts(self, model: Any) -> bool:
        is_path = isinstance(model, str | os.PathLike)
        return is_onnx_file(model) if is_path else isinstance(model, onnx.ModelProto)

    def trace(self, model: Any, example_inputs: Any) -> Traced:
        """``example_inputs`` may be None."""
        return trace_model(read(model), example_inputs)

    def trace_stream(self, model: Any, example_inputs: Any) -> None:
        """Any state is among its inputs and outputs already."""

    def trace_parts(self, model: Any, example_inputs: Any, error: Untraceable, refused: Any) -> Any:
        raise error

    def bundle(self, model: Any) -> None:
        """It holds no finished graphs."""

    def members(self, model: Any) -> tuple[()]:
        return ()


FRONTEND: Frontend = _Frontend()
