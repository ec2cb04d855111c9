"""Running torch.export on a module, and leaving the module as it was."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import nn

from graphq.frontends.torch import private
from graphq.frontends.torch.calls import PLAIN, Call, filled, mapped, split
from graphq.frontends.torch.eager import inference, twin
from graphq.frontends.torch.tracing.fast_paths import follow_fast_paths
from graphq.frontends.torch.tracing.mutation import functional
from graphq.frontends.torch.tracing.sizes import Inexpressible, is_shortcut
from graphq.frontends.torch.tracing.symbolic import symbolic_sizes
from graphq.isolation import quiet
from graphq.signature import Slot

ROOT = "model"
_LIBRARIES = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))
# transformers' helpers that test for a size of 1 only to choose between equal ways to attend.
_SHORTCUTS = {
    ("transformers.integrations.sdpa_attention", "sdpa_attention_forward"),
    ("transformers.masking_utils", "_preprocess_mask_arguments"),
}
_SYMBOLIC_NUMBERS = (torch.__file__, torch.fx.experimental.sym_node.__file__)


@dataclass(frozen=True)
class Exported:
    """``branches`` are the conditions on sizes that Python code tested, each with its line.

    They are None for a program that the user exported, which declares ranges in their place.
    """

    program: torch.export.ExportedProgram
    result: Any
    branches: Sequence[tuple[sympy.Basic, str]] | None = None


class _Failed(Exception):
    """Carries an error past export, which would print its partial graph."""


class _Flat(nn.Module):
    """The model, with its own hooks, from a list of tensors to a list of tensors."""

    def __init__(self, model: nn.Module, call: Call, notes: Callable[..., None]) -> None:
        super().__init__()
        self.model = model
        self.call = functools.partial(filled, (call.args, dict(call.kwargs)))
        self.notes = notes

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = self.call(tensors)
        try:
            with _recording(tensors) as branches, symbolic_sizes(self.model):
                result, outputs = split(self.model(*args, **kwargs))
            self.notes(mapped(result, _checked), branches)
        except RuntimeError as error:
            raise _Failed(error) from None
        return outputs


def _checked(leaf: Any) -> Any:
    if isinstance(leaf, torch.Size):
        return torch.Size(map(int, leaf))
    if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
        return leaf.node.pytype(leaf)
    if not isinstance(leaf, (*PLAIN, Slot)):
        raise Inexpressible(f"it returns a {type(leaf).__name__}, which is not made of tensors")
    return leaf


def export(
    model: nn.Module, call: Call, tensors: Sequence[torch.Tensor], free: Sequence[Sequence[int]]
) -> Exported:
    """``free`` holds, for each tensor, the axes to keep symbolic where the model allows."""
    notes: list[Any] = []
    flat = _Flat(twin(model, same_weights=True), call, lambda *found: notes.extend(found))
    follow_fast_paths(flat.model)
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in free]
    with quiet(), inference(), _uncollected(), private.sizes_may_be_one():
        inputs = [tensor.clone() for tensor in tensors]
        try:
            program = torch.export.export(flat, (inputs,), dynamic_shapes=(shapes,), strict=False)
        except _Failed as failure:
            raise failure.args[0] from None
        return Exported(functional(program, fresh=True), *notes[-2:])


@contextlib.contextmanager
def _recording(tensors: Sequence[torch.Tensor]) -> Iterator[list[tuple[sympy.Basic, str]]]:
    """Export's own guards do not tell a model's branches from its operators' shortcuts."""
    branches: list[tuple[sympy.Basic, str]] = []
    environment = private.shape_environment(tensors[0])
    evaluate = environment.evaluate_sym_node

    def recorded(number: Any, *args: Any, **kwargs: Any) -> Any:
        formula, value = number.expr, evaluate(number, *args, **kwargs)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename in _SYMBOLIC_NUMBERS:
            frame = frame.f_back
        file = frame.f_code.co_filename
        if number.pytype is bool and not file.startswith(_LIBRARIES):
            condition = formula if value else sympy.Not(formula)
            site = frame.f_globals.get("__name__"), frame.f_code.co_name
            if not (site in _SHORTCUTS and is_shortcut(condition)):
                branches.append((condition, f"{Path(file).name}, line {frame.f_lineno}"))
        return value

    environment.evaluate_sym_node = recorded
    try:
        yield branches
    finally:
        del environment.evaluate_sym_node


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Export makes many small objects, and each full collection walks all of torch and sympy."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def users_line(error: BaseException) -> str:
    """Where in the model's own code ``error`` arose, as " at file, line n (code)", if anywhere."""
    frames = [(f.filename, f.lineno, f.line) for f in traceback.extract_tb(error.__traceback__)]
    frames += re.findall(r'File "(.+)", line (\d+).*\n\s*(.*)', getattr(error, "trace", ""))
    own = [
        (file, number, code)
        for file, number, code in frames
        if not file.startswith(_LIBRARIES)
        and not file.startswith("<eval_with_key>")
        and not {"numpy", "sympy", "contextlib.py", "functools.py"} & set(Path(file).parts)
    ]
    if not own:
        return ""
    file, number, code = own[-1]
    return f" at {file}, line {number}" + (f" ({code})" if code else "")
