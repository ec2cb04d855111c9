"""A user's ONNX model in memory, with nothing left that refers to a file."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, checker, shape_inference

from graphq.errors import GraphqError
from graphq.frontends.converting.claims import MISREAD
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.saved.external import ExternalData
from graphq.ir import Array
from graphq.store import limits

_LARGEST_MESSAGE = 2**31 - 1
_SMALL = 1024  # shape inference reads the values of shapes and axes
_FAULTS = (*MISREAD, RecursionError, checker.ValidationError, shape_inference.InferenceError)


@dataclass(frozen=True)
class Source:
    """``model`` is graphq's own copy. Its larger initializers are only marked as external, and
    their values are the ``weights``, so that it can be copied cheaply and stays under 2 GB."""

    label: str
    model: ModelProto
    weights: Mapping[str, Array]
    files: tuple[Path, ...] = ()


def read(model: ModelProto | str | os.PathLike[str]) -> Source:
    path = None if isinstance(model, ModelProto) else Path(model)
    label = str(path or "the ONNX model")
    own = protos.copied(model) if isinstance(model, ModelProto) else _parsed(Path(model))
    external = ExternalData(path)
    with explained(label):
        limits.require(own.graph.output and own.opset_import, "It has no outputs, or no opset")
        names = (value.name for value in (*own.graph.input, *own.graph.output))
        limits.require(all(isinstance(name, str) for name in names), "A name in it is not UTF-8")
        own.ClearField("training_info")
        for tensor in protos.tensors_in(own):
            _check(tensor)
        large = [x for x in own.graph.initializer if _is_weight(x)]
        weights = {x.name: _taken_out(x, external) for x in large}
        for tensor in filter(protos.is_external, protos.tensors_in(own)):
            tensor.raw_data = external.read(tensor)
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
        for tensor in large:
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="#weights")
    # Only a new message gives back the memory of the fields that were cleared.
    return Source(
        label, protos.copied(own), weights, (path.absolute(), *external.files) if path else ()
    )


@contextmanager
def explained(label: str) -> Iterator[None]:
    try:
        yield
    except GraphqError as error:
        raise GraphqError(f"Cannot read {label}. {error}") from error
    except _FAULTS as error:
        cause = ascii(" ".join(str(error).split()))[1:-1][:300].rstrip(".")
        raise GraphqError(
            f"Cannot read {label}, which may be damaged ({cause}); export it again."
        ) from error


def _parsed(path: Path) -> ModelProto:
    if not os.path.isfile(path):
        raise GraphqError(f"There is no file {path}.")
    try:
        data = path.read_bytes() if path.stat().st_size <= _LARGEST_MESSAGE else b""
    except OSError as error:
        raise GraphqError(f"Cannot read {path}: {error.strerror}.") from error
    if data.startswith(b"version https://git-lfs"):
        raise GraphqError(f"{path} is a Git LFS pointer; fetch the model with `git lfs pull`.")
    if (model := protos.parsed(data)) is None:
        raise GraphqError(
            f"{path} is not an ONNX model, or is damaged or cut short; copy or export it again."
        )
    return model


def _check(tensor: TensorProto) -> None:
    limits.at_most(len(tensor.dims), limits.RANK, "A tensor's rank")
    limits.require(min(tensor.dims, default=0) >= 0, "A tensor has a negative size")
    limits.at_most(max(tensor.dims, default=0), limits.INTEGER, "A tensor's length")
    width = protos.DTYPES[tensor.data_type].itemsize if tensor.data_type in protos.DTYPES else 1
    limits.at_most(math.prod(tensor.dims) * width, limits.TENSOR_BYTES, "A tensor's size in bytes")


def _is_weight(tensor: TensorProto) -> bool:
    return tensor.data_type in protos.DTYPES and math.prod(tensor.dims) > _SMALL


def _taken_out(tensor: TensorProto, external: ExternalData) -> Array:
    """The values of ``tensor``, which keeps only its name and type."""
    if protos.is_external(tensor):
        array = np.frombuffer(external.read(tensor), protos.DTYPES[tensor.data_type])
        array = array.reshape(tensor.dims)
    else:
        array = protos.array_of(tensor)
    tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
    return array
