"""``load``. With a warm cache it reads an executable, and parses and compiles nothing."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from graphq import lowering
from graphq.caching import cached_property
from graphq.errors import GraphqError, explains_no_memory
from graphq.forking import NO_FORK
from graphq.guard.rerouting import is_inside
from graphq.ir import Array
from graphq.model import Compiled
from graphq.plain import Plain
from graphq.signature import flat_signature
from graphq.store import container, executables
from graphq.store.executables import Entry


class _EntryRunner:
    """Its graph is parsed only if something asks for it, from the entry's own copy of the file."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._executor = entry, lowering.Executor(entry.executable)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        results, verdicts = self._executor(arrays), self._entry.verdicts
        return results if not verdicts or is_inside(results, verdicts) else self.compiled(arrays)

    @cached_property
    def compiled(self) -> Compiled:
        model = _parsed(bytes(self._entry.file))
        return model.running(lowering.Program(model.watched, executable=self._entry.executable))


class Loaded(Plain):
    _runner: _EntryRunner

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        dtypes = [node.dtype for node in entry.executable.interface.inputs]
        super().__init__(entry.signature, dtypes, _EntryRunner(entry))

    @property
    def _compiled(self) -> Compiled:
        return self._runner.compiled

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"This model has no {name!r}. A file holds no code, so for the methods and attributes "
            "of your own class, use graphq.load(path, into=model)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process finds the same entry, and so shares the weights."""
        return from_bytes, (bytes(self._entry.file),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Loaded:
        return self


@explains_no_memory
def load(path: str | os.PathLike[str], *, into: Any = None) -> Any:
    """The model in a .graphq file. It takes NumPy arrays, or either framework's tensors.

    With ``into``, a model built like the one that was quantized, the result has its methods and
    attributes. Its weights are not read, and it is not changed.
    """
    if into is not None:
        return _restored(path, into)
    with opened(path) as file:
        entry = executables.cached(hashlib.file_digest(file, "sha256").hexdigest())
        if entry is None:
            file.seek(0)
            entry = _built(file.read())
        if state := entry.signature.state:
            raise GraphqError(
                f"Its model carries {state[0].name!r} from call to call, and needs its own class "
                "to keep that; load it with graphq.load(path, into=model)."
            )
    return Loaded(entry)


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[io.BufferedReader]:
    """A file that starts as a .graphq file does. Any error while it is open names it."""
    source = checked_path(path)
    try:
        if not stat.S_ISREG(source.stat().st_mode):
            raise GraphqError("It is not a regular file.")
        with source.open("rb") as file:
            container.header_end(file.read(container.START_BYTES), file.seek(0, os.SEEK_END))
            file.seek(0)
            yield file
    except MemoryError:
        raise GraphqError(f"Cannot load {path}: there is not enough memory.") from None
    except OSError as error:
        raise GraphqError(f"Cannot load {path}: {error.strerror or error}.") from error
    except GraphqError as error:
        raise GraphqError(f"Cannot load {path}. {error}") from error.__cause__


def checked_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise GraphqError(f"A {type(path).__name__} is not a path; give the file's name.")
    return Path(path)


@explains_no_memory
def from_bytes(data: bytes) -> Loaded:
    return Loaded(executables.cached(hashlib.sha256(data).hexdigest()) or _built(data))


def _built(data: bytes) -> Entry:
    model = _parsed(data)
    signature = model.signature or flat_signature(model.graph)
    verdicts = len(model.range_guard.bounds) if model.range_guard else 0
    return executables.kept(Entry(model.program.executable, signature, verdicts, data))


def _parsed(data: bytes) -> Compiled:
    with NO_FORK:
        from graphq.store import document
    return document.from_bytes(data)


def _restored(path: str | os.PathLike[str], into: Any) -> Any:
    with NO_FORK:
        from graphq import frontend
        from graphq.store import bundles
    if not (names := frontend.frameworks_of(into)):
        raise GraphqError(
            f"into= takes a torch module or a Paddle layer, not a {type(into).__name__}."
        )
    with opened(path) as file:
        return frontend.named(names[0]).restored(bundles.read(file.read()), into)
