"""Writing files so that each path holds the old file or the new one, never a part."""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from graphq.errors import GraphqError


def write(files: Mapping[Path, Iterable[bytes | memoryview]]) -> None:
    """All are written before any is renamed, so a full disk leaves a set of files consistent."""
    drafts = {}
    try:
        with ExitStack() as cleanup:
            for path, pieces in files.items():
                target = Path(os.path.realpath(path))
                if target.exists() and not target.is_file():
                    raise GraphqError(f"Cannot write {path}: it is not a regular file.")
                target.parent.mkdir(parents=True, exist_ok=True)
                drafts[target] = draft = target.parent / f".graphq-{secrets.token_hex(6)}.tmp"
                cleanup.callback(draft.unlink, missing_ok=True)
                _write_draft(draft, target, pieces)
            for target, draft in drafts.items():
                draft.replace(target)
    except OSError as error:
        raise GraphqError(f"Cannot write {path}: {error.strerror}.") from error


def _write_draft(draft: Path, target: Path, pieces: Iterable[bytes | memoryview]) -> None:
    with draft.open("xb") as file:
        if target.exists():
            shutil.copymode(target, draft)
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
