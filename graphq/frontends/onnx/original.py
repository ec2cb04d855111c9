"""An ONNX model in onnxruntime, as the ``Original`` that its graph is checked against."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from graphq.check.original import Original, Unavailable, fastest, seeding
from graphq.errors import GraphqError
from graphq.frontends.onnx import protos
from graphq.frontends.onnx.saved.source import Source
from graphq.frontends.onnx.sessions import Session, seeded, summary
from graphq.ir import Array, Graph
from graphq.lowering.runtime.threads import POOL

_SECONDS = 20  # a loop may never end on made-up values


def of_source(source: Source, graph: Graph, arrays: list[Array] | None) -> Original:
    names = [node.attrs["name"] for node in graph.inputs]
    model = _runnable(source.model)
    plain = Session(model, source.weights)

    def answers(given: Sequence[Array]) -> list[Array]:
        try:
            _ = plain.started
        except Exception as error:
            raise Unavailable(f"onnxruntime does not run it ({summary(error)})") from error
        try:
            feed = dict(zip(names, given, strict=True))
            return list(map(np.asarray, plain(feed, _SECONDS if arrays is None else None)))
        except Exception as error:
            raise GraphqError(
                f"onnxruntime cannot run {source.label} on this input: {summary(error)}."
            ) from error

    def timed(stand_in: Any, given: Sequence[Array]) -> float:
        if stand_in is not None:
            return fastest(partial(stand_in, *given))
        tuned = Session(model, source.weights, POOL.size, tuning={})
        feed = dict(zip(names, given, strict=True))
        tuned(feed)
        return fastest(partial(tuned, feed))

    return Original(source.label, lambda: answers, arrays, None, seeding(graph, seeded), 0, timed)


def _runnable(model: ModelProto) -> ModelProto:
    """Under the lowest opsets that mean the same, as onnx may be ahead of onnxruntime."""
    nodes = protos.needed_nodes(model.graph)
    model = protos.model_of(model.graph, protos.lowest_opsets(nodes, protos.opsets_of(model)))
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    del model.graph.input[:], model.graph.value_info[:], model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.input.extend(inputs)
    for value in model.graph.input:  # one name may stand for two sizes
        for size in value.type.tensor_type.shape.dim:
            size.ClearField("dim_param")
    for value in model.graph.output:
        value.CopyFrom(helper.make_empty_tensor_value_info(value.name))
    return model
