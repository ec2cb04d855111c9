"""Files that hold machine code. The cache only saves time, so a fault in it is never an error.

An entry is a table of sizes, its parts, and a seal. It is never changed once it has its name, so
replacing or removing it does nothing to a process that has it mapped.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import platformdirs

from graphq.lowering.runtime.arena import ALIGNMENT

MOST_BYTES = {"code": 256 << 20, "models": 4 << 30}
_CHUNK_BYTES = 1 << 18


class Cache:
    """One of the folders that ``MOST_BYTES`` names."""

    def __init__(self, name: str) -> None:
        self._most_bytes = MOST_BYTES[name]
        self._folder: Path | None = None
        self._grew = False
        with contextlib.suppress(OSError, RuntimeError):  # the latter, where there is no home
            root = os.environ.get("GRAPHQ_CACHE_DIR") or platformdirs.user_cache_dir("graphq")
            folder = Path(root, f"{name}-{os.getuid()}").expanduser()
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            # Whoever can write here can run code in this process.
            private = status.st_uid == os.getuid() and not status.st_mode & 0o077
            if private and stat.S_ISDIR(status.st_mode):
                self._folder = folder

    def get(self, key: str) -> list[memoryview] | None:
        """The parts of a sound entry: mapped, read-only, and each on a cache line."""
        if self._folder is None:
            return None
        with contextlib.suppress(OSError), open(self._folder / key, "rb") as file:
            # Whoever can write above the folder may have swapped it since it was checked.
            if os.fstat(file.fileno()).st_uid == os.getuid() and _is_sealed(file, key):
                with contextlib.suppress(OSError):  # a read-only cache still serves
                    os.utime(file.fileno())
                return _parts(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
        return None

    def put(self, key: str, parts: Sequence[bytes | memoryview]) -> None:
        sizes = [len(part) for part in parts]
        if self._folder is None or sum(sizes) > self._most_bytes:
            return
        self._grew = True
        # Not by tempfile, whose lock the child of a fork may find taken.
        draft = self._folder / os.urandom(16).hex()
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            cleanup.callback(draft.unlink, missing_ok=True)
            with draft.open("xb") as file:
                crc = 0
                for part in (struct.pack(f"{len(sizes) + 1}Q", len(sizes), *sizes), *parts):
                    for piece in (part, bytes(-len(part) % ALIGNMENT)):
                        file.write(piece)
                        crc = zlib.crc32(piece, crc)
                file.write(_seal(key, crc))
            draft.chmod(0o400)
            draft.replace(self._folder / key)

    def trim(self) -> None:
        """Drop the files that were used longest ago, past the size limit."""
        if not self._grew:
            return
        with contextlib.suppress(OSError):
            files = [(entry.stat(), entry.path) for entry in os.scandir(self._folder)]
            room = self._most_bytes
            for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
                room -= status.st_size
                if room < 0:
                    os.unlink(path)


def _seal(key: str, crc: int) -> bytes:
    return f"{key} {crc:08x}".encode()


def _is_sealed(file: BinaryIO, key: str) -> bool:
    """By reading, as a part that is never used would take up memory once touched in a mapping."""
    size, crc = os.fstat(file.fileno()).st_size - len(_seal(key, 0)), 0
    for start in range(0, size, _CHUNK_BYTES):
        crc = zlib.crc32(file.read(min(size - start, _CHUNK_BYTES)), crc)
    return file.read() == _seal(key, crc)


def _parts(entry: memoryview) -> list[memoryview]:
    [count] = struct.unpack_from("Q", entry)
    parts, end = [], 8 * (count + 1)
    for size in struct.unpack_from(f"{count}Q", entry, 8):
        start = end + -end % ALIGNMENT
        end = start + size
        parts.append(entry[start:end])
    return parts
