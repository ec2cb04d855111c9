"""A second process, for whatever may crash Paddle: reading a file, or running on made-up values.

It starts when it is first needed and ends when it has long been idle. It does the work in a fork of
itself, so a crash costs no second import of Paddle.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from graphq.errors import GraphqError
from graphq.frontends.paddle import pir

_Result = TypeVar("_Result")
_MOST_SECONDS, _IDLE_SECONDS = 600, 60
_START = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as c; c.main(int(sys.argv[1]))"
_LAST_WORDS = re.compile(r"what\(\):(.*?)(?:\n-{20}|\Z)|^F\d{4} [^\]]*\](.*?)$", re.S | re.M)


class Failure(GraphqError):
    """Paddle raised an error or crashed. The message is a clause that says which."""


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.last = ""  # how its latest job ended
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, job: object) -> tuple[str, Any]:
        self.log.truncate(0)
        try:
            self.connection.send(job)
            outcome, value = self.connection.recv()
        except (EOFError, OSError):
            outcome, value = "gone", None
        if outcome in ("gone", "crashed"):
            self.log.seek(0)
            value = _ending(value, self.log.read())
        return outcome, value

    def close(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.connection.close()
        self.log.close()


_CHILDREN: dict[int, _Child] = {}
"""By the id of the process that may use it, which a fork of that is not."""
_LOCK = threading.RLock()
os.register_at_fork(after_in_child=_LOCK._at_fork_reinit)  # type: ignore[attr-defined]


def apart(function: Callable[..., _Result], *args: Any, seconds: int = _MOST_SECONDS) -> _Result:
    """``function(*args)`` in the other process, or a ``Failure``. All of it must pickle."""
    with _LOCK:
        while True:
            child = _CHILDREN.get(os.getpid()) or _CHILDREN.setdefault(os.getpid(), _Child())
            try:
                outcome, value = child.ask((function, args, seconds))
            except BaseException:
                _stop()
                raise
            # It may have ended for want of work, and a crash may be the fault of an earlier job.
            excuses = {"gone": bool(child.last), "crashed": child.last in ("returned", "raised")}
            child.last = outcome
            if outcome == "gone":
                _stop()
            if outcome == "returned":
                return value  # type: ignore[no-any-return]
            if not excuses.get(outcome):
                raise Failure(f"it takes over {seconds} seconds" if outcome == "late" else value)


@atexit.register
def _stop() -> None:
    if child := _CHILDREN.pop(os.getpid(), None):
        child.close()


def _ending(code: int | None, log: str) -> str:
    if code is None:
        return f"the process for Paddle ended early: {log.strip().splitlines()[-1:]}"
    how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    words = ["".join(groups) for groups in _LAST_WORDS.findall(log)]
    return ": ".join([f"it crashes ({how})", *(pir.summary(Exception(x)) for x in words[-1:])])


def main(descriptor: int) -> None:
    """What the other process runs."""
    connection = Connection(descriptor)
    while worker := os.fork():
        if not (code := os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])):
            os._exit(0)
        connection.send(("late" if code == -signal.SIGALRM else "crashed", code))
    with contextlib.suppress(EOFError, OSError):
        while connection.poll(_IDLE_SECONDS):
            function, args, seconds = connection.recv()
            signal.alarm(seconds)
            try:
                answer = "returned", function(*args)
            except Exception as error:
                answer = "raised", pir.summary(error)
            signal.alarm(0)
            connection.send(answer)
    os._exit(0)
