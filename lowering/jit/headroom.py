"""Asking for memory ahead of code that would end the process if it found none."""

from __future__ import annotations

import mmap


def require_headroom(size: int) -> None:
    """Raises ``MemoryError`` unless the process may map ``size`` more bytes. None is touched."""
    try:
        mmap.mmap(-1, size, mmap.MAP_PRIVATE).close()
    except OSError as error:
        raise MemoryError from error
