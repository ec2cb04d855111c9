"""What a decoder keeps of a text between calls, and what each call adds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Array


@dataclass(eq=False)
class Text:
    """What is kept of a ``batch`` of texts, whose first ``length`` tokens have been read.

    Each array has the batch first. A cache has its capacity last but one. Rows with equal
    ``sources``, as beams are, have the same ``context``. The tokens themselves are in ``read`` only
    if they are to be read again. Only its ``owner`` can carry on with it.
    """

    owner: object = None
    batch: int = 0
    length: int = 0
    caches: list[Array] = field(default_factory=list)
    context: list[Array] = field(default_factory=list)
    sources: Array | None = None
    read: Tokens | None = None

    def select(self, rows: Array) -> None:
        """Keep these rows of the batch, in this order."""
        if len(rows) == self.batch:
            moved = np.flatnonzero(rows != np.arange(self.batch))
            for cache in self.caches:
                cache[moved, ..., : self.length, :] = cache[rows[moved], ..., : self.length, :]
        else:
            self.caches = [cache[rows] for cache in self.caches]
        if self.sources is not None and not np.array_equal(self.sources[rows], self.sources):
            self.context, self.sources = [x[rows] for x in self.context], self.sources[rows]
        self.batch, self.read = len(rows), self.read and self.read.of_rows(rows)

    def with_tokens(self, tokens: Tokens) -> Tokens:
        """All that has been ``read`` and then ``tokens``, with a mask and with positions."""
        past, (batch, new) = self.length, tokens.values[0].shape
        counted = np.arange(past, past + new) if tokens.positions is None else tokens.positions
        rows = [np.array(x) for x in (*tokens.values, np.broadcast_to(counted, (batch, new)))]
        if past and (old := self.read):
            pairs = zip((*old.values, old.positions), rows, strict=True)
            rows, others = [np.hstack([np.asarray(a)[:, :past], b]) for a, b in pairs], old.others
        else:
            others = {name: x.copy() for name, x in tokens.others.items()}
        mask = np.ones(rows[0].shape, bool) if tokens.mask is None else tokens.mask
        return Tokens(rows[:-1], tokens.kept, mask, rows[-1], others)


@dataclass(frozen=True)
class Tokens:
    """A call's new ``values``, of which the last ``kept`` are to be answered for.

    ``mask`` covers the earlier tokens too. ``others`` are the model's other inputs, by name.
    """

    values: Sequence[Array]
    kept: int
    mask: Array | None = None
    positions: Array | None = None
    others: Mapping[str, Array] = field(default_factory=dict)

    def of_rows(self, rows: Array) -> Tokens:
        mask, positions = (x if x is None else x[rows] for x in (self.mask, self.positions))
        others = {name: x[rows] for name, x in self.others.items()}
        return Tokens([x[rows] for x in self.values], self.kept, mask, positions, others)

    def check(self, text: Text) -> None:
        shape, past = self.values[0].shape, text.length
        if len(shape) != 2 or not all(shape):
            raise GraphqError(f"The tokens have shape {shape}; give a batch of at least one each.")
        if past and text.batch != shape[0]:
            raise GraphqError(
                f"The cache holds {text.batch} texts and the tokens are for {shape[0]}; start with "
                "an empty cache."
            )
        if self.mask is not None and self.mask.shape != (shape[0], past + shape[1]):
            raise GraphqError(
                f"The attention mask has shape {self.mask.shape}; give one of shape "
                f"{(shape[0], past + shape[1])}, for the cached tokens and the new ones."
            )
        if self.positions is not None and self.positions.shape not in (shape, (1, shape[1])):
            raise GraphqError(f"The positions have shape {self.positions.shape}; give {shape}.")

    def check_counted(self, past: int) -> None:
        """Refuses positions other than the count of the real tokens before each."""
        if self.positions is not None:
            shape = self.values[0].shape
            real = np.ones((shape[0], past + shape[1]), bool) if self.mask is None else self.mask
            if ((real.cumsum(1)[:, past:] - 1 != self.positions) & real[:, past:]).any():
                raise GraphqError(
                    "This quantized model counts positions from its attention mask; leave "
                    "position_ids out, or give them in the example."
                )


def named(names: Sequence[str], arrays: Mapping[str, Array]) -> list[Array]:
    if missing := [name for name in names if name not in arrays]:
        raise GraphqError(f"The input {missing[0]!r} is missing; give it, as in the example.")
    return [arrays[name] for name in names]
