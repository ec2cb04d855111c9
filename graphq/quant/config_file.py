"""Reading a ``qconfig`` mapping from a TOML file."""

from __future__ import annotations

import dataclasses
import difflib
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graphq.errors import GraphqError
from graphq.quant.config import QConfig

_SETTINGS = [field.name for field in dataclasses.fields(QConfig)]


def read_qconfig(path: str | os.PathLike[str]) -> dict[str, QConfig | None]:
    """Each key is a layer, and its value ``true``, ``false`` (float) or a table of settings."""
    try:
        entries = list(_entries(tomllib.loads(Path(path).read_text("utf-8-sig")), ()))
        names = [name for name, _ in entries]
        if not names:
            raise GraphqError('it names no layer; write "" = true to quantize them all.')
        if twice := [name for name in names if names.count(name) > 1]:
            raise GraphqError(f"it sets layer {twice[0]!r} twice; keep one.")
    except UnicodeDecodeError:
        raise GraphqError(f"Cannot read {path}: it is not UTF-8; save it as UTF-8.") from None
    except (OSError, tomllib.TOMLDecodeError, GraphqError) as error:
        raise GraphqError(f"Cannot read {path}: {error}") from error
    return dict(entries)


def _entries(
    table: dict[str, Any], parents: tuple[str, ...]
) -> Iterator[tuple[str, QConfig | None]]:
    """TOML nests ``[a.b]`` under ``a``, so a table holds both settings and child layers."""
    layer = ".".join(filter(None, parents))
    settings = {key: value for key, value in table.items() if key in _SETTINGS}
    if settings or (parents and not table):
        try:
            yield layer, QConfig(**settings)
        except GraphqError as error:
            raise GraphqError(f"for layer {layer!r}, {error}") from None
    for key, value in table.items():
        if key in settings:
            continue
        nearest = difflib.get_close_matches(key.lower(), _SETTINGS, 1, 0.8)
        if isinstance(value, dict):
            yield from _entries(value, (*parents, key))
        elif isinstance(value, bool) and not nearest:
            yield ".".join(filter(None, (layer, key))), QConfig() if value else None
        else:
            hint = (
                f"did you mean {nearest[0]}?"
                if nearest
                else f"settings are {', '.join(_SETTINGS)}."
            )
            raise GraphqError(
                f"{key} = {value!r} is neither a setting nor a layer set to true or false; {hint}"
            )
