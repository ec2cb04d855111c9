"""Machine code, as bytes and in this process's memory."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Callable
from dataclasses import dataclass

from graphq.errors import GraphqError

_LIBC = ctypes.CDLL(None)


@dataclass(frozen=True)
class MachineCode:
    """``image`` runs from the start of any page. It has a function at each of ``entries``."""

    image: bytes
    entries: tuple[int, ...]


class LoadedCode:
    """Functions that can be called for as long as this object lasts."""

    def __init__(self, code: MachineCode) -> None:
        # The cycle collector does not close a mapping, so each ``__del__`` of a cycle that holds
        # this one may still run the code.
        self._memory = mmap.mmap(-1, len(code.image) or 1, mmap.MAP_PRIVATE)
        self._memory.write(code.image)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        pages = ctypes.c_void_p(start), ctypes.c_size_t(len(self._memory))
        if _LIBC.mprotect(*pages, mmap.PROT_READ | mmap.PROT_EXEC):
            raise GraphqError(
                "The system gives this process no executable memory for its kernels; allow it to "
                "run generated code, or export the model for another runtime."
            )
        if sys.platform == "darwin":  # Linux does this as it makes a page executable
            _LIBC.sys_icache_invalidate(*pages)
        self.addresses = [start + entry for entry in code.entries]

    def function(self, number: int, arity: int) -> Callable[..., int]:
        """One of the functions, which keeps the code alive. It runs without the GIL."""
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * arity)
        function = signature(self.addresses[number])
        vars(function)["code"] = self
        return function


def libc_address(name: str) -> int:
    return ctypes.cast(_LIBC[name], ctypes.c_void_p).value or 0
