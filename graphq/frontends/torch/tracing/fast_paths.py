"""What torch's own layers answer at inference, where export takes another way through them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn


def follow_fast_paths(model: nn.Module) -> None:
    """Hook the layers of a twin that is about to be exported."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder) and module.use_nested_tensor:
            masks: list[Any] = []
            module.layers[-1].register_forward_pre_hook(partial(_note, masks), with_kwargs=True)
            module.layers[-1].register_forward_hook(partial(_zeroed, module, masks))


def _note(masks: list[Any], layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Only the encoder's own loop names all of these."""
    is_loop = kwargs.keys() >= {"src_mask", "is_causal", "src_key_padding_mask"}
    masks.append(kwargs["src_key_padding_mask"] if is_loop and kwargs["src_mask"] is None else None)


def _zeroed(encoder: nn.Module, masks: list[Any], layer: nn.Module, args: Any, y: Any) -> Any:
    """An encoder skips the padding at the ends of its rows, and leaves zeros there."""
    mask = masks.pop()
    if mask is None or y.ndim != 3 or not torch.backends.mha.get_fastpath_enabled():
        return y
    padding = mask != 0
    if getattr(encoder, "mask_check", True):  # one real token after any padding turns that off
        after_padding = (padding.float().cumsum(1) > 0) & ~padding
        padding = padding & (after_padding.float().sum() == 0)
    return y.masked_fill(padding[..., None], 0)
