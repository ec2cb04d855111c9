"""Paddle Layers, static Programs and saved inference programs, to graphs and back."""

from __future__ import annotations

import os
from typing import Any

import paddle

from graphq.errors import GraphqError
from graphq.frameworks import Traced
from graphq.frameworks.paddle.converters import SPELLINGS
from graphq.frameworks.paddle.export import export_program
from graphq.frameworks.paddle.fusion import fuse_layers
from graphq.frameworks.paddle.host import load_host
from graphq.frameworks.paddle.layers import trace_layer
from graphq.frameworks.paddle.programs import trace_program
from graphq.frameworks.paddle.saved import read_live, read_saved, source_files
from graphq.frameworks.paddle.sublayers import parts


def trace(model: Any, example_inputs: Any) -> Traced:
    """For a program, ``example_inputs`` may be None."""
    if isinstance(model, paddle.nn.Layer):
        return trace_layer(model, example_inputs)
    if isinstance(model, str | os.PathLike):
        return trace_program(read_saved(model), example_inputs)
    if isinstance(model, paddle.pir.Program | paddle.base.framework.Program):
        return trace_program(read_live(model), example_inputs)
    raise GraphqError(
        f"Cannot trace a {type(model).__name__}: give a paddle.nn.Layer, a static Program, or "
        "the path of a saved inference program."
    )
