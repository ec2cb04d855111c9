"""The tree walker of ``graphq.signature``, for torch's tensors."""

from __future__ import annotations

from functools import partial

from graphq import signature
from graphq.frontends.torch.eager import TORCH

filled, mapped = signature.filled, signature.mapped
split = partial(signature.split, tensors=TORCH.tensors)
