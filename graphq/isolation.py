"""Using a framework from one thread while the others carry on as they were."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import random
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

TURN = threading.RLock()
"""Held to trace a model or to run it for comparison: tracing sets flags for the whole process."""
os.register_at_fork(after_in_child=TURN._at_fork_reinit)  # type: ignore[attr-defined]
_REHEARSAL = contextvars.ContextVar("rehearsal", default=False)
_NATIVE_LOG = re.compile(rb"^([IW]\d{4} [\d:.]+ +\d+ \S+\] |WARNING: Logging before ).*\n", re.M)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """This thread's inputs are made up, so a host op that may crash on them runs elsewhere."""
    token = _REHEARSAL.set(True)
    try:
        yield
    finally:
        _REHEARSAL.reset(token)


def is_rehearsal() -> bool:
    return _REHEARSAL.get()


@contextlib.contextmanager
def without_native_log() -> Iterator[None]:
    """Drop glog's lines from standard error. Whatever else is written there arrives afterwards."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a daemon may have closed it
            real = stack.enter_context(open(os.dup(2), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            stack.callback(lambda: real.write(_NATIVE_LOG.sub(b"", held.read())))
            stack.callback(held.seek, 0)
            stack.callback(os.dup2, real.fileno(), 2)
            os.dup2(held.fileno(), 2)
        yield


class _ThisThread:
    """Stands for the message pattern of a warnings filter."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def match(self, message: str = "") -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Take the ``TURN``, and drop this thread's warnings and log records, and no other's."""
    here = _ThisThread()
    ignored: Any = ("ignore", here, Warning, None, 0)

    def record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        made = factory(*args, **kwargs)
        if here.match():
            made.levelno = logging.NOTSET - 1  # below every handler's level
        return made

    with TURN:
        factory, filters = logging.getLogRecordFactory(), warnings.filters
        assert isinstance(filters, list)
        logging.setLogRecordFactory(record)
        filters.insert(0, ignored)
        try:
            yield
        finally:
            here.thread = 0  # another thread may have copied the filters or chained the factory
            with contextlib.suppress(ValueError):
                filters.remove(ignored)
            if logging.getLogRecordFactory() is record:
                logging.setLogRecordFactory(factory)


@contextlib.contextmanager
def python_seeded() -> Iterator[None]:
    """Take the ``TURN``. Python and NumPy draw the same numbers each time, and then carry on."""
    with TURN:
        python, numpy = random.getstate(), np.random.get_state()
        random.seed(0)
        np.random.seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextlib.contextmanager
def patched(owner: object, /, **values: Any) -> Iterator[None]:
    """Other attributes for a while. All threads see them, so this is for where no hook exists."""
    before = {name: vars(owner)[name] for name in values if name in vars(owner)}
    for name, value in values.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in values:
            if name in before:
                setattr(owner, name, before[name])
            else:
                delattr(owner, name)


@contextlib.contextmanager
def root_logger_kept() -> Iterator[None]:
    """Importing Paddle gives the root logger a handler and a level."""
    handlers, level = list(logging.root.handlers), logging.root.level
    try:
        yield
    finally:
        logging.root.handlers[:] = handlers
        logging.root.setLevel(level)
