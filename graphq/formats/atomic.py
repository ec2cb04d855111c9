"""Writing a file so that its path holds the old one or the new one, never a part."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from graphq.errors import GraphqError


def write(path: str | os.PathLike[str], pieces: Iterable[bytes | memoryview]) -> None:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".graphq-{secrets.token_hex(6)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise GraphqError(f"Cannot write {path}: it is not a regular file; give a file's name.")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise GraphqError(
            f"Cannot write {path}: {error.strerror}. Whatever was at that path is unchanged."
        ) from error
