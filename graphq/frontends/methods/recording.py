"""A twin of the user's model that writes down how its outermost layers are called."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from graphq.errors import GraphqError
from graphq.frontends.eager import dtype_name
from graphq.frontends.framework import Framework
from graphq.frontends.methods.live import has_plain_call
from graphq.frontends.methods.shell import joined
from graphq.ir import Array
from graphq.signature import Arguments, filled, split

_IN_MEMORY = 32 << 20  # bytes; the rest goes to a temporary file
_LOG = "_graphq_log"


@dataclass(frozen=True)
class Entry:
    """One call of the layer at ``path``. ``dtypes`` has None for a NumPy array."""

    path: str
    template: Arguments
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[str | None, ...]
    offset: int = 0


class _Thread(threading.local):
    is_inside = False
    overheard: dict[str, list[Arguments]] | None = None


class Log:
    """``read`` names the weights that code outside the recorded calls has asked for.

    Copies of the model write to the same log, since some libraries run a copy of what they get.
    """

    def __init__(self, framework: Framework) -> None:
        self.framework = framework
        self.entries: list[Entry] = []
        self.read: set[str] = set()
        self.thread, self._lock = _Thread(), threading.Lock()
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @contextlib.contextmanager
    def noting(self, path: str, given: Arguments | None) -> Iterator[None]:
        """A call is kept with its inputs as they were before it, and only if it returns."""
        template, leaves = split(given, self.framework.tensors)
        arrays = [np.array(self.framework.array(x)) for x in leaves]
        with self.overhearing():
            yield
        if leaves:
            names = (None if isinstance(x, np.ndarray) else dtype_name(x) for x in leaves)
            self._add(Entry(path, template, tuple(x.shape for x in arrays), (*names,)), arrays)

    @contextlib.contextmanager
    def overhearing(self, *paths: str) -> Iterator[dict[str, list[Arguments]]]:
        """Nothing is recorded meanwhile. The calls of the layers at ``paths`` are handed over."""
        thread, before = self.thread, (self.thread.is_inside, self.thread.overheard)
        thread.is_inside, thread.overheard = True, {path: [] for path in paths}
        try:
            yield thread.overheard
        finally:
            thread.is_inside, thread.overheard = before

    def _add(self, entry: Entry, arrays: list[Array]) -> None:
        with self._lock:
            offset = self._file.seek(0, 2)
            for array in arrays:
                np.save(self._file, array)
            self.entries.append(replace(entry, offset=offset))

    def arguments(self, entry: Entry) -> Arguments:
        with self._lock:
            self._file.seek(entry.offset)
            arrays = [np.load(self._file) for _ in entry.shapes]
        with self.framework.inference():
            pairs = zip(arrays, entry.dtypes, strict=True)
            leaves = [self.framework.typed(x, dtype) if dtype else x for x, dtype in pairs]
        given: Arguments = filled(entry.template, leaves)
        return given

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        with self._lock:
            self._file.seek(0)
            return Log, (self.framework,), (self.entries, self.read, self._file.read())

    def __setstate__(self, state: tuple[list[Entry], set[str], bytes]) -> None:
        self.entries, self.read, data = state
        self._file.write(data)


class _Weights(dict[str, Any]):
    """A layer's parameters or buffers. ``layer.weight`` looks them up, and walks do not."""

    log: Log
    path: str
    kind: type

    def __getitem__(self, key: str) -> Any:
        if not self.log.thread.is_inside:
            self.log.read.add(joined(self.path, key))
        return super().__getitem__(key)


def recording(framework: Framework, model: Any) -> Any:
    """A layer with hooks or a ``__call__`` of its own leaves the recording to its children."""
    if not isinstance(model, framework.twins.layer) or isinstance(model, framework.twins.opaque):
        raise GraphqError(
            f"A {type(model).__name__} has no methods to follow; give example_inputs."
        )
    framework.formats(model, ())  # it refuses a model that has no weights yet
    twin, log = framework.twin(model), Log(framework)
    for path, layer in framework.layers(twin).items():
        if isinstance(layer, framework.twins.opaque):
            continue
        own = vars(layer)
        for name in framework.twins.registries[1:]:
            weights = _Weights(own[name])
            weights.log, weights.path, weights.kind, own[name] = log, path, type(own[name]), weights
        has_weights = any(map(framework.weights, framework.layers(layer).values()))
        if has_weights and has_plain_call(framework, layer):
            intercept(layer, "forward", _recorded, log, path)
    vars(twin)[_LOG] = log
    return twin


def intercept(layer: Any, name: str, function: Callable[..., Any], log: Log, path: str) -> None:
    """``function(log, path, method, *args, **kwargs)`` runs in the method's place."""
    method = getattr(layer, name)
    vars(layer)[name] = functools.partial(function, log, path, method)
    vars(layer)[name].__wrapped__ = method


def _recorded(
    log: Log, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    given, thread = Arguments(args, kwargs), log.thread
    if thread.is_inside or not split(given, log.framework.tensors)[1]:
        (thread.overheard or {}).get(path, []).append(given)
        return forward(*args, **kwargs)
    with log.noting(path, given):
        return forward(*args, **kwargs)


def log_of(prepared: Any) -> Log | None:
    log: Log | None = getattr(prepared, "__dict__", {}).get(_LOG)
    return log


def without_recording(prepared: Any) -> Any:
    """A twin with the same weights, and the settings that ``prepared`` has now."""
    framework = (log := vars(prepared)[_LOG]).framework
    with log.overhearing():
        twin = framework.twin(prepared, same_weights=True)
    del vars(twin)[_LOG]
    for layer in framework.layers(twin).values():
        own = vars(layer)
        for name, value in list(own.items()):
            if isinstance(value, _Weights):
                own[name] = value.kind(value.items())
            elif isinstance(value, functools.partial) and value.args and value.args[0] is log:
                own[name] = method = value.args[-1]
                is_bound = isinstance(method, types.MethodType)
                if is_bound and method.__func__ is getattr(type(layer), name, None):
                    del own[name]
    return twin
