"""A Paddle program as the ``Original`` that its graph is checked against."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from graphq.check.original import Original, Unavailable, fastest, seeding
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.child import apart
from graphq.frontends.paddle.eager import PADDLE
from graphq.frontends.paddle.host import LegacyOps
from graphq.frontends.paddle.predictors import Predictor
from graphq.frontends.paddle.saved import fragments
from graphq.frontends.paddle.saved.source import Source
from graphq.frontends.paddle.saved.steps import Step, ends, variables
from graphq.ir import Array, Graph, TensorType
from graphq.isolation import TURN, quiet, rehearsal


def of_program(
    source: Source, outputs: Sequence[Any], graph: Graph, arrays: list[Array] | None
) -> Original:
    """A saved program runs in Paddle's predictor, which reads the user's files for itself."""
    names = [node.attrs["name"] for node in graph.inputs]
    plain = Predictor(source.files, tuned=False)

    def answers(arrays: Sequence[Array]) -> list[Array]:
        feed = {name: np.array(x, order="C") for name, x in zip(names, arrays, strict=True)}
        with _stock():
            if "pd_op.dequantize_linear" in kinds:
                raise NotImplementedError("its dequantize_linear is broken in this format")
            if source.files:
                return plain(feed)
            return _ran(source, feed) if source.is_legacy else _executed(source, outputs, feed)

    def timed(model: Any, arrays: Sequence[Array]) -> float:
        if model is not None:
            return fastest(partial(model, *arrays))
        return Predictor(source.files, tuned=True).seconds(dict(zip(names, arrays, strict=True)))

    kinds = () if source.is_legacy else {op.name() for op in source.program.global_block().ops}
    start, pinned = lambda: answers, seeding(graph, seeded_apart if source.files else PADDLE.seeded)
    return Original(
        source.label, start, arrays, None, pinned, timed=timed if source.files else None
    )


@contextlib.contextmanager
def seeded_apart() -> Iterator[None]:
    """Host ops run where the predictor does, and draw the numbers that it would."""
    with TURN, rehearsal():
        apart(_seed)
        yield


def _seed() -> None:
    paddle.seed(1)


@contextlib.contextmanager
def _stock() -> Iterator[None]:
    try:
        with quiet():
            yield
    except Exception as error:
        raise Unavailable(f"Paddle itself does not run it ({pir.summary(error)})") from error


def _ran(source: Source, feed: dict[str, Array]) -> list[Array]:
    """A live legacy program as one step."""
    program, given = source.program, {**feed, **source.parameters}
    whole = Step(fragments.body(program), list(given), ends(program, "fetch"))
    types = [TensorType(x.dtype, x.shape) for x in given.values()]
    data = fragments.cut(program, variables(program), whole, types).SerializeToString()
    return LegacyOps("program", data).run(list(given.values()))


def _executed(source: Source, outputs: Sequence[Any], feed: dict[str, Array]) -> list[Array]:
    """On a copy of the program and of its parameters, since it may write to those."""
    mapping, scope = paddle.base.core.pir.IrMapping(), paddle.static.Scope()
    program = source.program.clone(mapping)
    program.set_is_test_attr()
    wanted = [mapping.look_up(value) for value in outputs]
    block = program.global_block()
    for op in [op for op in block.ops if op.name() == "pd_op.fetch"]:
        block.remove_op(op)
    for name, array in source.parameters.items():
        scope.var(name).get_tensor().set(array, paddle.CPUPlace())
    with pir.building(program):
        executor = paddle.static.Executor(paddle.CPUPlace())
        return list(map(np.asarray, executor.run(program, feed, wanted, scope=scope)))
