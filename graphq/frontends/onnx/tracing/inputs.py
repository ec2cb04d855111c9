"""The types of a model's inputs, with a symbol for each size that the file leaves free."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from graphq.errors import GraphqError
from graphq.frontends.converting.free_sizes import symbolic_types
from graphq.frontends.onnx.protos import DTYPES
from graphq.ir import FLOAT, Array, Dim, TensorType, symbol
from graphq.store import limits

HALF = np.dtype("float16")
_NAME = re.compile(r"(?!size_\d+$|(none|null|unk|unknown|dynamic)$)[a-z]\w{0,60}$", re.I)
"""What names one size. Others, such as "?", only say that it is free, or are graphq's own."""


def declared_dtype(value: ValueInfoProto) -> np.dtype[Any]:
    code = value.type.tensor_type.elem_type
    if code not in (*DTYPES, TensorProto.BFLOAT16):
        raise GraphqError(
            f"Its input {value.name!a:.80} is not a tensor of numbers or booleans that NumPy has; "
            "export the part of the model that takes those."
        )
    return DTYPES.get(code, FLOAT)


def input_types(
    inputs: Sequence[ValueInfoProto], example: Sequence[Array]
) -> dict[str, TensorType]:
    """Sizes of one name share a symbol, unless the ``example`` tells them apart."""
    arrays: Sequence[Array | None] = example or [None] * len(inputs)
    said = {x.name: _sizes(x, array) for x, array in zip(inputs, arrays, strict=True)}
    limits.require(len(said) == len(inputs), "Two of the model's inputs have one name")
    declared = {
        x.name: TensorType(declared_dtype(x), tuple(-1 if isinstance(n, str) else n for n in sizes))
        for x, sizes in zip(inputs, said.values(), strict=True)
    }
    symbols: dict[object, Dim] = {}

    def free(name: str, usual: Dim, place: object, actual: object) -> Dim:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
        key, stem = ((name, actual), name) if _NAME.match(name) else (place, str(usual))
        if key not in symbols:
            names = itertools.chain([stem], (f"{stem}_{n}_" for n in itertools.count(2)))
            symbols[key] = next(x for x in map(symbol, names) if x not in symbols.values())
        return symbols[key]

    types = {}
    for (name, tensor), array in zip(symbolic_types(declared).items(), arrays, strict=True):
        actual = dict(enumerate(() if array is None else array.shape))
        shape = (
            free(size, usual, (name, axis), actual.get(axis)) if isinstance(size, str) else size
            for axis, (size, usual) in enumerate(zip(said[name], tensor.shape, strict=True))
        )
        types[name] = TensorType(tensor.dtype, tuple(shape))
    return types


def _sizes(value: ValueInfoProto, example: Array | None) -> list[int | str]:
    """A number, or else any name that the size has."""
    if not value.type.tensor_type.HasField("shape"):
        if example is None:
            raise GraphqError(
                f"The input {value.name!a:.80} has no shape in the model; give example inputs."
            )
        return [""] * example.ndim
    sizes = value.type.tensor_type.shape.dim
    limits.at_most(len(sizes), limits.RANK, "An input's rank")
    limits.at_most(max((x.dim_value for x in sizes), default=0), limits.INTEGER, "An input's size")
    return [
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else str(x.dim_param)
        for x in sizes
    ]
