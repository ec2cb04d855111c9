"""Decoding under calibration, which is to see each text once and whole, not once for each token."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from graphq.decoding.decoder import Decoder
from graphq.decoding.rereading import Rereader
from graphq.decoding.texts import Text, Tokens
from graphq.ir import Array

_UNFINISHED: ContextVar[dict[Text, Rereader] | None] = ContextVar("unfinished", default=None)


@dataclass(frozen=True, eq=False)
class Observer:
    """``writer`` answers in float and remembers nothing, and ``reader`` calibrates."""

    writer: Decoder | Rereader
    reader: Rereader

    def __deepcopy__(self, memo: object) -> Observer:
        return self

    def encode(self, arrays: Mapping[str, Array]) -> Array:
        return self.writer.encode(arrays)

    def __call__(self, text: Text, tokens: Tokens) -> Array:
        tokens.check(text)
        whole = text.with_tokens(tokens)
        result = self.writer(text, tokens)
        text.read = whole
        if (unfinished := _UNFINISHED.get()) is None:
            self.reader.answer(whole)
        else:
            unfinished[text] = self.reader
        return result


@contextlib.contextmanager
def observed_at_the_end() -> Iterator[None]:
    """Outside this, nothing tells when a text ends, and each call is observed."""
    unfinished: dict[Text, Rereader] = {}
    token = _UNFINISHED.set(unfinished)
    try:
        yield
    finally:
        _UNFINISHED.reset(token)
    for text, reader in unfinished.items():
        assert text.read is not None
        reader.answer(text.read)
