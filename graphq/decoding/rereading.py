"""Decoding for a model that has no step: each call reads the whole text again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphq.decoding.steps import Roles
from graphq.decoding.texts import Text, Tokens, named
from graphq.errors import GraphqError
from graphq.ir import Array
from graphq.model import Runner

SLOW = "generate keeps no keys and values, and reads the whole text again for each token: {}."


@dataclass(frozen=True, eq=False)
class Rereader:
    """``names`` and ``dtypes`` are those of the ``runner``'s inputs."""

    runner: Runner
    roles: Roles
    names: Sequence[str]
    dtypes: Sequence[np.dtype[Any]]

    def __deepcopy__(self, memo: object) -> Rereader:
        return self

    def encode(self, arrays: Mapping[str, Array]) -> Array:
        context = self._context(arrays)
        zeros = np.zeros((len(context[0]), 1), int)
        assert self.roles.encoded is not None
        return self._run([zeros] * len(self.roles.tokens), zeros + 1, context)[self.roles.encoded]

    def __call__(self, text: Text, tokens: Tokens) -> Array:
        tokens.check(text)
        whole = text.with_tokens(tokens)
        result = self.answer(whole)
        text.read, (text.batch, text.length) = whole, whole.values[0].shape
        return result[:, -tokens.kept :]

    def answer(self, whole: Tokens) -> Array:
        """For each token of what ``Text.with_tokens`` gave."""
        assert whole.mask is not None
        mask, context = whole.mask, self._context(whole.others)
        is_as_traced = np.all(whole.positions == np.arange(mask.shape[1]))
        if is_as_traced and (self.roles.mask is not None or mask.all()):
            return self._results(whole.values, mask, context)
        if not is_as_traced:
            whole.check_counted(0)
        # Padding moves to the end, where no real token sees it.
        rows, order = np.arange(len(mask))[:, None], np.argsort(~mask, 1, "stable")
        result = self._results([x[rows, order] for x in whole.values], mask[rows, order], context)
        return np.asarray(result[rows, order.argsort(1)])

    @property
    def _others(self) -> list[int]:
        own = (*self.roles.tokens, self.roles.mask)
        return [index for index in range(len(self.names)) if index not in own]

    def _context(self, arrays: Mapping[str, Array]) -> list[Array]:
        return named([self.names[index] for index in self._others], arrays)

    def _results(self, tokens: Sequence[Array], mask: Array, context: list[Array]) -> Array:
        result = self._run(tokens, mask, context)[0]
        if result.shape[:2] != mask.shape:
            raise GraphqError("The model's result has no row for each token, so it cannot decode.")
        return result

    def _run(self, tokens: Sequence[Array], mask: Array, context: list[Array]) -> list[Array]:
        places = (*self.roles.tokens, self.roles.mask, *self._others)
        given = dict(zip(places, (*tokens, mask, *context), strict=True))
        return self.runner(
            [given[i].astype(x, "K", "same_kind") for i, x in enumerate(self.dtypes)]
        )
