"""Memory: aligned blocks, and the places of values within one."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import UINT8, Array

ALIGNMENT = 64
SLACK = 256
"""Bytes after each buffer in the arena, and after each piece of scratch, that are safe to read."""

_word_at = ctypes.c_ssize_t.from_address
_DATA_FIELD = object.__basicsize__


def address(array: Array) -> int:
    """As ``PyArray_DATA``, whose place NumPy's ABI fixes. ``ctypes.data`` takes a microsecond."""
    return _word_at(id(array) + _DATA_FIELD).value


def padded_size(size: int) -> int:
    return size + SLACK + -size % ALIGNMENT


def require_headroom(size: int) -> None:
    """Raises ``MemoryError`` unless the process may map ``size`` more bytes. None is touched.

    It comes ahead of code that would end the process if it found no memory.
    """
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
    except OSError as error:
        raise MemoryError from error


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError) as error:
        raise GraphqError(
            f"There is no memory for a {dtype} array of shape {shape}; use a smaller batch."
        ) from error


def allocate(size: int) -> Array:
    """``size`` bytes that start on a cache line."""
    block = new_array((size + ALIGNMENT,), UINT8)
    start = -block.ctypes.data % ALIGNMENT
    return block[start : start + size]


def place(sizes: Sequence[int], lives: Sequence[tuple[int, int]]) -> tuple[list[int], int]:
    """An offset for each buffer, and the total. Those alive in the same step do not overlap.

    ``lives`` are the first and last steps, in order of the first. The lowest gap that fits is
    taken, so that a chain of layers keeps to the same few cache lines.
    """
    offsets: list[int] = []
    alive: list[tuple[int, int, int]] = []
    total = 0
    for size, (first, last) in zip(map(padded_size, sizes), lives, strict=True):
        alive = sorted(entry for entry in alive if entry[2] >= first)
        offset = 0
        for start, stop, _ in alive:
            if start - offset >= size:
                break
            offset = stop
        alive.append((offset, offset + size, last))
        offsets.append(offset)
        total = max(total, offset + size)
    return offsets, total


def packed(arrays: Sequence[Array]) -> tuple[Array, tuple[int, ...]]:
    """One block that holds ``arrays`` in turn, and where in it each starts."""
    sizes = [padded_size(array.nbytes) for array in arrays]
    block, starts = allocate(sum(sizes)), np.cumsum([0, *sizes])[:-1]
    for array, start in zip(arrays, starts, strict=True):
        block[start : start + array.nbytes].view(array.dtype)[:] = array.reshape(-1)
    return block, tuple(map(int, starts))
