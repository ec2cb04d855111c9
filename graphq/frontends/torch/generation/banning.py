"""Banning tokens by their ids.

transformers searches the whole vocabulary for them at each token, which takes as long as a small
model's step.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers.generation import logits_process as theirs

_BANNED: dict[type, Callable[[Any, int], torch.Tensor | None]] = {
    theirs.MinLengthLogitsProcessor: lambda x, length: (
        x.eos_token_id if length < x.min_length else None
    ),
    theirs.MinNewTokensLengthLogitsProcessor: lambda x, length: (
        x.eos_token_id if length - x.prompt_length_to_skip < x.min_new_tokens else None
    ),
    theirs.SuppressTokensAtBeginLogitsProcessor: lambda x, length: (
        x.begin_suppress_tokens if length == x.begin_index else None
    ),
    theirs.SuppressTokensLogitsProcessor: lambda x, length: x.suppress_tokens,
}
"""By a processor's exact class: the ids that it bans after a text of that length."""


class Processors(theirs.LogitsProcessorList):
    """It holds the library's own processors, and gives the same scores."""

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        is_plain = scores.is_cpu and scores.dtype is torch.float32 and not scores.requires_grad
        for bans, group in itertools.groupby(self, lambda x: is_plain and type(x) in _BANNED):
            if not bans:
                scores = theirs.LogitsProcessorList(group)(input_ids, scores, **kwargs)
                continue
            each = (_BANNED[type(x)](x, input_ids.shape[-1]) for x in group)
            if ids := [x.numpy(force=True).ravel() for x in each if x is not None]:
                scores = _without(scores, np.concatenate(ids))
        return scores


def _without(scores: torch.Tensor, ids: Any) -> torch.Tensor:
    values = scores.numpy(force=True).copy()
    values[..., ids[(ids >= 0) & (ids < values.shape[-1])].astype(np.intp)] = -math.inf
    return torch.from_numpy(values)
