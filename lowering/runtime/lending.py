"""The process's arenas. Any region of any model borrows one for the length of its native call."""

from __future__ import annotations

import contextlib
import functools
import weakref

from graphq.lowering.runtime import arena
from graphq.lowering.runtime.expiry import EXPIRY, LARGE


class Block:
    """The memory of one arena."""

    def __init__(self, size: int) -> None:
        self._bytes = arena.allocate(size)
        self.size, self.address = size, self._bytes.ctypes.data


# There are as many of each as there have been callers at once. A small call never takes a large
# one, which another caller would then have to make again.
_SMALL: list[Block] = []
_LARGE: list[Block] = []


def borrow(size: int) -> Block:
    try:
        if (block := (_LARGE if size > LARGE else _SMALL).pop()).size >= size:
            return block
        del block  # the old one goes first
    except IndexError:
        pass
    return Block(size)


def give_back(block: Block, used: int) -> None:
    if block.size <= LARGE:
        _SMALL.append(block)
    elif 2 * used > block.size:
        _LARGE.append(block)
        # Weakly, so that one which is outgrown or lost to an interrupt goes at once.
        EXPIRY.renew(key := weakref.ref(block), functools.partial(_drop, key))
    elif weakref.ref(block) in EXPIRY:
        _LARGE.append(block)


def drop_idle() -> None:
    """Frees all that is kept for later calls. Models that are still in use make theirs again."""
    _SMALL.clear()
    _LARGE.clear()
    EXPIRY.drop_all()


def _drop(key: weakref.ref[Block]) -> None:
    if block := key():
        with contextlib.suppress(ValueError):  # it is lent, and its borrower will find it expired
            _LARGE.remove(block)
