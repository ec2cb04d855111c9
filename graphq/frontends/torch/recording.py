"""Recording ``generate`` as the whole texts that it wrote, from which a model's step is derived."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from graphq.frontends.methods import recording as general
from graphq.frontends.methods.recording import Log
from graphq.frontends.methods.shell import joined
from graphq.frontends.torch.eager import TORCH
from graphq.frontends.torch.generation.examples import with_decoder_tokens
from graphq.frontends.torch.generation.keywords import can_generate
from graphq.signature import Arguments

_TEXT = ("input_ids", "attention_mask")


def recording(model: Any) -> nn.Module:
    twin: nn.Module = general.recording(TORCH, model)
    log = general.log_of(twin)
    assert log is not None
    for path, layer in TORCH.layers(twin).items():
        if can_generate(layer) and "forward" in vars(layer):
            general.intercept(layer, "generate", _generated, log, path)
    return twin


def _generated(log: Log, path: str, generate: Any, /, *args: Any, **kwargs: Any) -> Any:
    model = generate.__self__
    if log.thread.is_inside:
        return generate(*args, **kwargs)
    reader = model.get_encoder() if model.config.is_encoder_decoder else model
    at = next(joined(path, name) for name, x in TORCH.layers(model).items() if x is reader)
    with log.overhearing(at) as calls:
        written = generate(*args, **kwargs)
        inputs = [_tensors(call, model.main_input_name) for call in calls[at]]
        if reader is model:
            texts = [_whole_text(prompt, written) for prompt in inputs[:1]]
        else:
            texts = [with_decoder_tokens(model, each) for each in inputs]
    for text in texts:
        with log.noting(path, Arguments((), text)):
            pass
    return written


def _tensors(call: Arguments, first: str) -> dict[str, torch.Tensor]:
    given = {**dict(zip([first], call.args, strict=False)), **call.kwargs}
    return {name: value for name, value in given.items() if torch.is_tensor(value)}


def _whole_text(prompt: Mapping[str, torch.Tensor], written: Any) -> dict[str, torch.Tensor]:
    """The first call has a row for each beam, and the result has one for each text returned."""
    ids = written["sequences"] if isinstance(written, Mapping) else written
    mask = torch.ones_like(ids)
    if (given := prompt.get("attention_mask")) is not None and given.ndim == 2:
        mask[:, : given.shape[1]] = given[:: max(len(given) // len(ids), 1), : ids.shape[1]]
    # The last token was never read, and may lie past the model's last position.
    return dict(zip(_TEXT, (ids[:, :-1], mask[:, :-1]), strict=True))
