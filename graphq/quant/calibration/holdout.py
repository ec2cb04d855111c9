"""The calibration examples that are kept out of the ranges, to measure the result on.

An example's own bytes decide, so the choice does not depend on the order of the data, on how it is
cut into batches, or on how it is shared among workers.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from graphq.ir import Array

_ONE_IN = 8
_MOST, _MOST_BYTES = 32, 32 << 20
_FEWEST_EXAMPLES = 16  # with less data than this, the ranges need all of it
_LARGEST_SHARE = 1 / 6


def key_of(arrays: Sequence[Array]) -> int:
    key = 0
    for array in arrays:
        key = zlib.crc32(array.tobytes(), key)
    return key


@dataclass(frozen=True)
class Held:
    """``peaks`` has each site's largest size by channel. A ``repeated`` one has been counted."""

    arrays: Sequence[Array]
    peaks: Sequence[Array]
    repeated: bool = False


@dataclass
class HoldOut:
    examples: dict[int, Held] = field(default_factory=dict)

    def wanted(self, keys: Sequence[int]) -> list[int]:
        """The positions of the ``keys`` to offer to ``add``."""
        positions = {key: position for position, key in enumerate(keys) if key % _ONE_IN == 0}
        best = set(sorted(positions.keys() | self.examples.keys())[:_MOST])
        chosen = [position for key, position in positions.items() if key in best]
        repeats = [i for i, key in enumerate(keys) if key in best and i != positions[key]]
        return chosen + repeats[:_MOST]

    def add(self, key: int, example: Held) -> list[Held]:
        """The examples for which there is now no room, and which go into the ranges."""
        if key in self.examples:
            self.examples[key] = replace(example, repeated=True)
            return [example]
        self.examples[key] = example
        keys = sorted(self.examples)
        sizes = np.cumsum([sum(x.nbytes for x in self.examples[key].arrays) for key in keys])
        room = min(int((sizes <= _MOST_BYTES).sum()), _MOST)
        return [self.examples.pop(key) for key in keys[room:]]

    def split(self, total: int) -> tuple[list[Held], list[Held]]:
        """Those that ``total`` examples can spare, and the others."""
        room = int(total * _LARGEST_SHARE) if total >= _FEWEST_EXAMPLES else 0
        ordered = [self.examples[key] for key in sorted(self.examples)]
        single = [example for example in ordered if not example.repeated]
        return single[:room], single[room:] + [x for x in ordered if x.repeated]
