"""Running torch.export on a module, and leaving the module as it was."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch
from torch import nn

from graphq.frontends.calls import Call
from graphq.frontends.torch import private
from graphq.frontends.torch.tracing import scripts
from graphq.frontends.torch.tracing.fast_paths import follow_fast_paths
from graphq.frontends.torch.tracing.mutation import functional
from graphq.frontends.torch.tracing.packing import packed_sequences
from graphq.frontends.torch.tracing.sizes import Inexpressible, is_shortcut
from graphq.frontends.torch.tracing.symbolic import symbolic_sizes
from graphq.isolation import quiet
from graphq.signature import Slot, mapped, split

ROOT = "model"
_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[3]}{os.sep}")
# transformers' helpers that test for a size of 1 only to choose between equal ways to attend.
_SHORTCUTS = {
    ("transformers.integrations.sdpa_attention", "sdpa_attention_forward"),
    ("transformers.masking_utils", "_preprocess_mask_arguments"),
}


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
        self.bound, self.framework = call.bound, call.framework
        self.notes = notes

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            with (
                _recording(tensors) as branches,
                symbolic_sizes(self.model),
                packed_sequences(self.model),
            ):
                result, outputs = split(self.bound(self.model, tensors)(), self.framework.tensors)
            self.notes(mapped(result, self._checked), branches)
        except RuntimeError as error:
            raise _Failed(error) from None
        return outputs

    def _checked(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.SymInt | torch.SymFloat | torch.SymBool):
            return leaf.node.pytype(leaf)
        if not isinstance(leaf, (*self.framework.plain, Slot)):
            raise Inexpressible(f"it returns a {type(leaf).__name__}, which is not made of tensors")
        return leaf


def export(
    model: nn.Module, call: Call, tensors: Sequence[torch.Tensor], free: Sequence[Sequence[int]]
) -> Exported:
    """``free`` holds, for each tensor, the axes to keep symbolic where the model allows."""
    notes: list[Any] = []
    twin = call.framework.twin(model, same_weights=True)
    flat = _Flat(scripts.interpreted(twin), call, lambda *found: notes.extend(found))
    follow_fast_paths(flat.model)
    shapes = [dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in free]
    with quiet(), call.framework.inference(), _uncollected(), private.sizes_may_be_one():
        inputs = [torch.empty_like(tensor) for tensor in tensors]
        try:
            program = torch.export.export(flat, (inputs,), dynamic_shapes=(shapes,), strict=False)
        except _Failed as failure:
            raise failure.args[0] from None
        return Exported(functional(program, fresh=True), *notes[-2:])


@contextlib.contextmanager
def _recording(tensors: Sequence[torch.Tensor]) -> Iterator[list[tuple[sympy.Basic, str]]]:
    """Export's own guards do not tell a model's branches from its operators' shortcuts."""
    branches: list[tuple[sympy.Basic, str]] = []

    def note(condition: sympy.Basic, frame: FrameType) -> None:
        file = frame.f_code.co_filename
        site = frame.f_globals.get("__name__"), frame.f_code.co_name
        if file == scripts.__file__:
            branches.append((condition, "a line of its TorchScript code"))
        elif not file.startswith(_LIBRARIES) and not (
            site in _SHORTCUTS and is_shortcut(condition)
        ):
            branches.append((condition, f"{Path(file).name}, line {frame.f_lineno}"))

    with private.watching_branches(tensors[0], note):
        yield branches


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
