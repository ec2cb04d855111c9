"""The types of a host op's results, as onnxruntime infers them or a trial shows them."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from graphq.errors import GraphqError
from graphq.frontends.converting.claims import MISREAD
from graphq.frontends.converting.stand_ins import made_up, stand_in
from graphq.frontends.onnx.converters.sizes import Facts
from graphq.frontends.onnx.host import OnnxCall
from graphq.frontends.onnx.protos import DTYPES, nested
from graphq.frontends.onnx.sessions import summary
from graphq.ir import Dim, Node, TensorType
from graphq.ir.size import evaluate, symbols
from graphq.isolation import rehearsal

_DTYPES = {f"tensor({TensorProto.DataType.Name(code).lower()})": x for code, x in DTYPES.items()}
_MADE_UP_SIZE = 32
_BY_VALUES = {"NonZero", "Unique", "NonMaxSuppression", "If", "Loop", "Scan"}
"""Ops in which floats decide a size. In others only integers and vectors of settings do."""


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
    trials = functools.cache(lambda: _trials(call, operands, facts))

    def size(found: int | str | None, index: int, axis: int) -> Dim:
        if isinstance(found, int) and found >= 0:
            return found
        if isinstance(found, str) and found in given:
            return given[found]
        if not _follows_from_sizes(call, operands) or len(trials()) < 2:
            return next(facts.fresh)
        seen = [(sizes, shapes[index][axis]) for sizes, shapes in trials()]
        candidates = (*given.values(), seen[0][1])
        fitting = (x for x in candidates if all(evaluate(x, sizes) == n for sizes, n in seen))
        return next(itertools.chain(fitting, facts.fresh))

    types = []
    for index, result in enumerate(call.session.started.get_outputs()):
        if not (shape := result.shape):  # a scalar looks like a result of unknown rank
            rank = len(trials()[0][1][index]) if trials() else ranks.get(result.name)
            shape = [None] * _rank(call, operands, rank)
        sizes = (size(found, index, axis) for axis, found in enumerate(shape))
        types.append(TensorType(_DTYPES[result.type], tuple(sizes)))
    return types


def _trials(
    call: OnnxCall, operands: Sequence[Node], facts: Facts
) -> list[tuple[dict[str, int], list[tuple[int, ...]]]]:
    """The sizes of up to two runs on made-up operands, each with the shapes of its results."""
    names = sorted({name for x in operands for size in x.shape for name in symbols(size)})
    usual = dict.fromkeys(names, _MADE_UP_SIZE) | facts.usual
    # Sizes that are alike in the first run differ in the second.
    larger = {name: 2 * n + step for step, (name, n) in enumerate(usual.items(), 1)}
    found = []
    for sizes in (usual, larger):
        with contextlib.suppress(*MISREAD), rehearsal():
            results = call(made_up([stand_in(x, sizes) for x in operands]))
            found.append((sizes, [y.shape for y in results]))
    return found


def _follows_from_sizes(call: OnnxCall, operands: Sequence[Node]) -> bool:
    kinds = {node.op_type for node in nested(call.model.graph.node)}
    return kinds.isdisjoint(_BY_VALUES) and all(
        x.dtype.kind == "f" and x.rank > 1 for x in operands
    )


def _rank(call: OnnxCall, operands: Sequence[Node], found: int | None) -> int:
    if call.name == "Reshape":
        shape = call.model.graph.node[-1].input[1]
        for value, x in zip(call.model.graph.input, operands, strict=True):
            if value.name == shape and isinstance(x.shape[0], int):
                return x.shape[0]
    if found is None:
        raise GraphqError(
            f"The rank of a result of {call.name} depends on values; declare its shape in the "
            "model's value_info."
        )
    return found
