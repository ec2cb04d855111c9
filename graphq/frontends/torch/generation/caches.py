"""A ``Text`` inside one of transformers' caches, where beams reorder it and drafts crop it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, EncoderDecoderCache

from graphq.decoding.texts import Text
from graphq.errors import GraphqError

_FOREIGN = (
    "A quantized model's cache serves only that model, and it takes no other's; start with an "
    "empty DynamicCache."
)


class _Layer(DynamicLayer):  # type: ignore[no-untyped-call]
    """It shows no keys or values: those of a graph need not be the model's own."""

    def __init__(self, text: Callable[[], Text]) -> None:
        self._text, self.is_initialized = text, True

    @functools.cached_property
    def text(self) -> Text:
        return self._text()

    def __getstate__(self) -> dict[str, Any]:
        return {"text": self.text, "is_initialized": True}

    @property
    def keys(self) -> torch.Tensor:  # type: ignore[override]
        return torch.empty(self.text.batch, 0, 0, 0)

    values = keys

    def get_seq_length(self) -> int:
        return self.text.length

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphqError(_FOREIGN)

    def _select(self, rows: Any) -> None:
        """The first layer acts for all."""

    def crop(self, tokens: int) -> None:
        """The same."""

    def reset(self) -> None:
        self.text.length = 0

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.numpy(force=True))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self._select(np.asarray(indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(np.arange(self.text.batch).repeat(repeats))


class _FirstLayer(_Layer):  # type: ignore[no-untyped-call]
    def _select(self, rows: Any) -> None:
        self.text.select(np.arange(self.text.batch)[rows])

    def crop(self, tokens: int) -> None:
        """A positive number is the length to keep, as it is in older releases of transformers."""
        length, tokens = self.text.length, int(tokens)
        self.text.length = min(length, tokens) if tokens > 0 else max(length + tokens, 0)


def new_cache(has_encoder: bool, layers: int = 1) -> Any:
    parts = [DynamicCache() for _ in range(1 + has_encoder)]
    for part in parts:
        part.layers = [DynamicLayer() for _ in range(layers)]  # type: ignore[no-untyped-call]
    return EncoderDecoderCache(*parts) if has_encoder else parts[0]


def _text(cache: Any) -> Text | None:
    layers = getattr(getattr(cache, "self_attention_cache", cache), "layers", None)
    return layers[0].text if layers and type(layers[0]) is _FirstLayer else None


def has_text(cache: Any) -> bool:
    return bool((text := _text(cache)) and text.length)


def cache_on_demand(has_encoder: bool, text: Callable[[], Text]) -> Any:
    """One that asks for its ``text`` only when it is used, as most callers never do."""
    cache = new_cache(has_encoder)
    (cache.self_attention_cache if has_encoder else cache).layers = [_FirstLayer(text)]
    return cache


def text_in(cache: Any, owner: object) -> Text:
    """An empty cache gets a new one."""
    if (text := _text(cache)) and text.owner is owner:
        return text
    is_pair = isinstance(cache, EncoderDecoderCache)
    parts = [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]
    for part in parts:
        if type(part) is not DynamicCache or part.offloading:
            raise GraphqError(
                f"A quantized model cannot fill this {type(part).__name__}; give an empty "
                "DynamicCache, or none."
            )
        if any(getattr(layer, "get_seq_length", int)() for layer in part.layers):
            raise GraphqError(_FOREIGN)
    text = Text(owner)
    for part in parts:
        part.layers = [_Layer(lambda: text) for _ in part.layers]
    parts[0].layers[:1] = [_FirstLayer(lambda: text)]
    return text
