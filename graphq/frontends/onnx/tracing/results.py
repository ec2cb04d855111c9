"""The types of a host op's results, as onnxruntime infers them or a trial shows them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from graphq.errors import GraphqError
from graphq.frontends.converting.stand_ins import made_up, stand_in
from graphq.frontends.onnx.converters.sizes import Facts
from graphq.frontends.onnx.host import OnnxCall
from graphq.frontends.onnx.protos import DTYPES
from graphq.frontends.onnx.sessions import summary
from graphq.ir import Dim, Node, TensorType
from graphq.ir.size import symbols
from graphq.isolation import rehearsal

_DTYPES = {f"tensor({TensorProto.DataType.Name(code).lower()})": x for code, x in DTYPES.items()}
_MADE_UP_SIZE = 8


def result_dtypes(call: OnnxCall) -> list[np.dtype[Any] | None]:
    """None for what cannot leave onnxruntime, such as a sequence or a tensor of strings."""
    session = call.session
    try:
        return [_DTYPES.get(result.type) for result in session.started.get_outputs()]
    except Exception as error:
        raise GraphqError(
            f"graphq lacks this form of {call.name}, and onnxruntime refuses it: {summary(error)}."
        ) from error


def result_types(
    call: OnnxCall, operands: Sequence[Node], ranks: Mapping[str, int], facts: Facts
) -> list[TensorType]:
    """``ranks`` are those that the file declares. Its sizes are often stale, so none is taken."""
    given = {str(size): size for x in operands for size in x.shape}

    def size(found: int | str | None) -> Dim:
        if isinstance(found, int) and found >= 0:
            return found
        return given[found] if isinstance(found, str) and found in given else next(facts.fresh)

    types = []
    for index, result in enumerate(call.session.started.get_outputs()):
        # A scalar looks like a result of unknown rank.
        shape = result.shape or [None] * _rank(call, operands, index, ranks.get(result.name), facts)
        types.append(TensorType(_DTYPES[result.type], tuple(map(size, shape))))
    return types


def _rank(
    call: OnnxCall, operands: Sequence[Node], index: int, declared: int | None, facts: Facts
) -> int:
    if call.name == "Reshape" and isinstance(length := operands[-1].shape[0], int):
        shape = call.model.graph.node[-1].input[1]
        if call.model.graph.input[-1].name == shape:
            return length
    names = {name for x in operands for size in x.shape for name in symbols(size)}
    sizes = dict.fromkeys(names, _MADE_UP_SIZE) | facts.usual
    with contextlib.suppress(GraphqError), rehearsal():
        return call(made_up([stand_in(x, sizes) for x in operands]))[index].ndim
    if declared is None:
        raise GraphqError(
            f"The rank of a result of {call.name} depends on values; declare its shape in the "
            "model's value_info."
        )
    return declared
