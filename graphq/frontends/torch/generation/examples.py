"""The decoder's half of an example that has only what ``generate`` takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from graphq.errors import GraphqError
from graphq.frontends.calls import parameters_of
from graphq.frontends.torch.eager import TORCH
from graphq.frontends.torch.generation.keywords import can_generate
from graphq.isolation import quiet

_TOKENS = 24
_IDS = "decoder_input_ids"


def with_decoder_tokens(model: Any, batch: Any) -> Any:
    """``batch``, with the tokens that an encoder-decoder writes for it if it has none."""
    if not can_generate(model) or not model.config.is_encoder_decoder:
        return batch
    given = {model.main_input_name: batch} if isinstance(batch, TORCH.tensors) else batch
    if not isinstance(given, Mapping) or given.keys() & {_IDS, "decoder_inputs_embeds"}:
        return batch
    if "labels" in given or _IDS not in (parameters := parameters_of(TORCH, model).parameters):
        return batch
    # A subclass's own generate may leave out the first tokens of the text.
    mixin: Any = next(cls for cls in type(model).__mro__ if cls.__name__ == "GenerationMixin")
    lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    with TORCH.inference(), quiet():
        inputs = {k: _as_taken(model, v) for k, v in given.items() if k in parameters}
        twin = TORCH.twin(model, same_weights=True)
        try:
            written = mixin.generate(
                twin, **inputs, **lengths, do_sample=False, num_beams=1, num_return_sequences=1
            )
        except Exception as error:
            raise GraphqError(
                f"The model itself cannot generate from this input{TORCH.explained(error)}. Mend "
                f"that, or give {_IDS} too."
            ) from error
    return {**given, _IDS: getattr(written, "sequences", written)}


def _as_taken(model: Any, value: Any) -> Any:
    if not isinstance(value, torch.Tensor | np.ndarray):
        return value
    tensor = torch.as_tensor(value, device=model.device)
    return tensor.to(model.dtype) if tensor.is_floating_point() else tensor
