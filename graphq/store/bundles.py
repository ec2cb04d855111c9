"""A ``Bundle`` in one file. Each graph but the whole model's is a .graphq file within it."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from graphq.bundle import Bundle, Skeleton
from graphq.errors import GraphqError
from graphq.ir import UINT8, Array
from graphq.store import container, document
from graphq.store.limits import require
from graphq.store.loading import from_bytes
from graphq.store.sizes import SizeReader
from graphq.store.values import Reader, Writer


def pieces(bundle: Bundle) -> list[bytes | memoryview]:
    if bundle.skeleton is None:
        return document.pieces(bundle.graphs[0])
    is_whole = not bundle.skeleton.places[0].path
    files = [b"".join(document.pieces(graph)) for graph in bundle.graphs[is_whole:]]
    more = {"skeleton": bundle.skeleton, "parts": [np.frombuffer(x, UINT8) for x in files]}
    if is_whole:
        return document.pieces(bundle.graphs[0], more=more)
    writer = Writer()
    text = json.dumps(writer.write(more), separators=(",", ":"))
    return container.pieces(text, writer.tensors, container.IN_PARTS)


def read(file: bytes) -> Bundle:
    text, tensors = container.read(file)
    try:
        data: dict[str, Any] = json.loads(text)
        reader = Reader(SizeReader([]), tensors)
        skeleton = reader.read(data.get("skeleton"), Skeleton | None)
        parts = reader.read(data.get("parts", []), tuple[Array, ...])
    except (AttributeError, *document.MALFORMED) as error:
        raise GraphqError(f"It is malformed ({type(error).__name__}: {error}).") from error
    files = [*([file] if "nodes" in data else []), *(part.tobytes() for part in parts)]
    count = len(skeleton.places) if skeleton else 1
    require(files and len(files) == count, "Each graph needs one place in the model")
    return Bundle([from_bytes(each)._compiled for each in files], skeleton)
