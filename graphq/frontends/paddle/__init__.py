"""Paddle Layers, static Programs and saved inference programs, to graphs and back."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import paddle

from graphq.bundle import Bundle
from graphq.frontend import Frontend, Traced
from graphq.frontends.fusion import fuse_layers
from graphq.frontends.methods.bundling import bundle_of, restored
from graphq.frontends.methods.recording import recording
from graphq.frontends.methods.sites import Site
from graphq.frontends.paddle.eager import PADDLE
from graphq.frontends.paddle.fusion import FUSIBLE
from graphq.frontends.paddle.host import load_host
from graphq.frontends.paddle.saved.source import read_live, read_saved
from graphq.frontends.paddle.tracing.models import trace, trace_call
from graphq.frontends.paddle.tracing.programs import trace_program
from graphq.frontends.paddle.wrapper import QuantizedLayer
from graphq.frontends.parts import trace_parts
from graphq.ir import Array

_OTHER_FILES = (".graphq", ".onnx", ".pt", ".pt2", ".pth", ".safetensors")


class _Frontend:
    trace_parts = staticmethod(partial(trace_parts, PADDLE, trace_call))
    fuse_layers = staticmethod(partial(fuse_layers, PADDLE, trace_call, FUSIBLE))
    load_host = staticmethod(load_host)
    recording = staticmethod(partial(recording, PADDLE))
    site = staticmethod(partial(Site, PADDLE, trace_call))
    bundle = staticmethod(partial(bundle_of, PADDLE))

    def restored(self, bundle: Bundle, into: Any) -> Any:
        return restored(PADDLE, lambda layer, *rest: QuantizedLayer(*rest), bundle, into)

    def accepts(self, model: Any) -> bool:
        if isinstance(model, str | os.PathLike):
            return not (Path(model).suffix.lower() in _OTHER_FILES and os.path.isfile(model))
        kinds = paddle.nn.Layer, paddle.pir.Program, paddle.base.framework.Program
        return isinstance(model, kinds)

    def trace(self, model: Any, example_inputs: Any) -> Traced:
        """For a program, ``example_inputs`` may be None."""
        if isinstance(model, paddle.nn.Layer):
            return trace(model, example_inputs)
        read = read_saved if isinstance(model, str | os.PathLike) else read_live
        return trace_program(read(model), example_inputs)

    def trace_stream(self, model: Any, example_inputs: Any) -> None:
        """A Layer's own code carries its state."""

    def members(self, model: Any) -> Iterable[Any]:
        return list(model.sublayers()) if isinstance(model, paddle.nn.Layer) else ()

    def as_layer(self, function: Any) -> paddle.nn.Layer:
        class Example(paddle.nn.Layer):
            def forward(self, *tensors: paddle.Tensor) -> Any:
                return function(*tensors)

        return function if isinstance(function, paddle.nn.Layer) else Example()

    def assign(self, parameter: paddle.Tensor, values: Array) -> None:
        parameter.set_value(values)


FRONTEND: Frontend = _Frontend()
