"""The executables of .graphq files, in the cache.

An entry is a pickle, which is as safe as the machine code in it: only this user can write there.
Its name comes from every byte of the file and not from the checksum that the file claims, so no
file can reach another's entry, and only a file that has passed every check has one.
"""

from __future__ import annotations

import contextlib
import hashlib
import io
import pickle
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from graphq.forking import NO_FORK
from graphq.ir import OPS, Graph, Op, ancestors
from graphq.ir.ops import HostCall
from graphq.lowering import Executable, fingerprint
from graphq.lowering.cache import Cache
from graphq.signature import Signature


@dataclass(frozen=True)
class Entry:
    """``file`` is the whole .graphq file, as the one on disk may change or go.

    The last so many outputs of ``executable`` are the range guard's ``verdicts``.
    """

    executable: Executable
    signature: Signature
    verdicts: int
    file: bytes | memoryview


def cached(digest: str) -> Entry | None:
    """For the file with this SHA-256. Its arrays are views of the mapped entry."""
    if (parts := Cache("models").get(_key(digest))) is None:
        return None
    pickled, *arrays, file = parts
    executable, signature, verdicts = pickle.loads(pickled, buffers=arrays)
    return Entry(executable, signature, verdicts, file)


def kept(entry: Entry) -> Entry:
    """``entry`` as the cache now has it, or itself if it cannot be kept there."""
    digest, cache = hashlib.sha256(entry.file).hexdigest(), Cache("models")
    pickled = io.BytesIO()
    arrays: list[pickle.PickleBuffer] = []
    with contextlib.suppress(pickle.PicklingError, RecursionError):
        pickler = _Pickler(pickled, 5, buffer_callback=arrays.append)
        pickler.dump((entry.executable, entry.signature, entry.verdicts))
        # If the source has changed under this process, it may have run some of each version.
        if fingerprint.source_digest() == fingerprint.IMPORTED_SOURCE:
            cache.put(_key(digest), [pickled.getvalue(), *(x.raw() for x in arrays), entry.file])
            cache.trim()
    return cached(digest) or entry


def _key(digest: str) -> str:
    return hashlib.sha256((digest + fingerprint.fingerprint()).encode()).hexdigest()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        match value:
            case Graph():
                # With each node after its operands, a long chain is no deep recursion.
                nodes = ancestors(value.outputs)
                return _graph, (nodes, value.inputs, value.outputs, value.guards)
            case Op():
                if OPS.get(value.name) is not value:
                    raise pickle.PicklingError(f"{value.name} is not one of graphq's own ops")
                return _op, (value.name,)
            case MappingProxyType():
                return _attributes, (dict(value),)
            case np.dtype():
                return np.dtype, (value.name,)
            case _ if hasattr(type(value), "framework"):
                return _host_call, (value.framework, value.dump())
        return NotImplemented


def _graph(_: object, *fields: Any) -> Graph:
    return Graph(*fields)


def _op(name: str) -> Op:
    return OPS[name]


def _attributes(values: dict[str, Any]) -> MappingProxyType[str, Any]:
    for value in values.values():
        if isinstance(value, np.ndarray):  # one that is not contiguous comes back as a copy
            value.flags.writeable = False
    return MappingProxyType(values)


def _host_call(framework: str, data: bytes) -> HostCall:
    with NO_FORK:
        from graphq import frontend
    return frontend.named(framework).load_host(data)
