"""Machine code kept on disk. The cache only saves time, so a fault in it is never an error."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from pathlib import Path

MOST_BYTES = 256 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size


class CodeCache:
    def __init__(self) -> None:
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "graphq")
        root = os.path.expanduser(os.environ.get("GRAPHQ_CACHE_DIR") or default)
        self._folder = Path(root, f"code-{os.getuid()}")
        self._usable = False
        self._grew = False
        with contextlib.suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = self._folder.lstat()
            # Whoever can write here can run code in this process.
            private = status.st_uid == os.getuid() and not status.st_mode & 0o077
            self._usable = private and stat.S_ISDIR(status.st_mode)

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(OSError):
            saved = (self._folder / key).read_bytes() if self._usable else b""
            code = saved[_DIGEST_BYTES:]
            if saved[:_DIGEST_BYTES] == _digest(key, code):
                return code
        return None

    def put(self, key: str, code: bytes) -> None:
        if not self._usable:
            return
        self._grew = True
        # Not by tempfile, whose lock the child of a fork may find taken.
        partial = self._folder / os.urandom(16).hex()
        with contextlib.suppress(OSError):
            partial.touch(0o600)
            partial.write_bytes(_digest(key, code) + code)
            partial.replace(self._folder / key)

    def trim(self) -> None:
        """Drop the oldest files past the size limit."""
        if not self._grew:
            return
        with contextlib.suppress(OSError):
            files = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            room = MOST_BYTES
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                room -= status.st_size
                if room < 0:
                    os.unlink(path)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
