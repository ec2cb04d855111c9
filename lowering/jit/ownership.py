"""Who frees LLVM's objects, and when.

Left to itself llvmlite frees each one in ``__del__``, and the cycle collector calls those in any
order: a context that goes before its module is a double free.
"""

from __future__ import annotations

import _thread
import atexit
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from llvmlite import binding as llvm

from graphq.forking import NO_FORK
from graphq.lowering.runtime.arena import require_headroom

_T = TypeVar("_T")

# llvmlite's own lock, which it takes for each call, also on behalf of other packages.
_LOCK: Any = llvm.ffi.lib._lock._lock
_LLVM_BYTES = 64 << 20
"""Several times what compiling a large kernel takes."""


class Owner:
    """Frees its objects in the reverse of the order in which it was given them."""

    def __init__(self) -> None:
        self._objects: list[Any] = []

    def __call__(self, made: _T) -> _T:
        self._objects.append(made)
        return made

    def release(self) -> None:
        try:
            for made in reversed(self._objects):
                made.close()
        finally:  # after an interrupt, a leak is better than freeing twice
            for made in self._objects:
                made.detach()


def with_owner(work: Callable[[Owner], _T]) -> _T:
    """Runs ``work`` with LLVM to itself, and then frees what it gave to the owner."""
    require_headroom(_LLVM_BYTES)
    nested = _LOCK._is_owned() or NO_FORK._is_owned()  # type: ignore[attr-defined]
    if threading.get_ident() == threading.main_thread().ident and not nested:
        return _off_the_main_thread(lambda: _owning(work))
    return _owning(work)


def _off_the_main_thread(work: Callable[[], _T]) -> _T:
    """Where no interrupt is raised: one inside llvmlite can make it free a string twice.

    ``threading`` is not used, as an interrupt can leave its conditions taken.
    """
    results: list[_T] = []
    errors: list[BaseException] = []
    running = _thread.allocate_lock()
    running.acquire()

    def run() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)
        finally:
            running.release()

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # the system has no more threads
        run()
    running.acquire()
    if errors:
        raise errors.pop()
    return results.pop()


@atexit.register
def _finish_work() -> None:
    """After an interrupt it goes on, and must end before LLVM's globals are destroyed."""
    with _LOCK:
        pass


def _owning(work: Callable[[Owner], _T]) -> _T:
    owner, nested = Owner(), _LOCK._is_owned()
    try:
        with NO_FORK, _LOCK:
            try:
                return work(owner)
            except BaseException as error:
                # What was made but not yet given is in those frames, and must go first.
                traceback.clear_frames(error.__traceback__)
                raise
            finally:
                owner.release()
    finally:
        # llvmlite takes and leaves the lock in Python, where an interrupt can leave it taken.
        while not nested and _LOCK._is_owned():
            _LOCK.release()
