"""A Paddle program as the ``Original`` that its graph is checked against."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import inference

from graphq.check.original import Original, Unavailable, fastest, seeding
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.eager import PADDLE
from graphq.frontends.paddle.saved.source import Source
from graphq.ir import Array, Graph, ops
from graphq.isolation import quiet


def of_program(
    source: Source, outputs: Sequence[Any], graph: Graph, arrays: list[Array] | None
) -> Original:
    """A saved program runs in Paddle's predictor, which reads the user's files for itself."""
    names = [node.attrs["name"] for node in graph.inputs]

    @functools.cache
    def predictor() -> Any:
        return _predictor(source.files, tuned=False)

    def answers(arrays: Sequence[Array]) -> list[Array]:
        feed = {name: np.array(x, order="C") for name, x in zip(names, arrays, strict=True)}
        with _stock():
            if is_pir and "pd_op.dequantize_linear" in kinds:
                raise NotImplementedError("its dequantize_linear is broken in this format")
            if source.files:
                return _predicted(predictor(), feed)
            return _executed(source, outputs, feed)

    def timed(model: Any, arrays: Sequence[Array]) -> float:
        if model is not None:
            return fastest(partial(model, *arrays))
        with _stock():
            feed = dict(zip(names, map(np.ascontiguousarray, arrays), strict=True))
            return fastest(partial(_predicted, _predictor(source.files, tuned=True), feed))

    kinds = {op.name() for op in source.program.global_block().ops}
    is_pir = not source.files or source.files[0].suffix == ".json"
    # The predictor's passes crash on some unusual programs, so only plain ones are timed with them.
    is_plain = source.files and not any(n.op in (ops.host, ops.dequantize) for n in graph.nodes)
    start, pinned = lambda: answers, seeding(graph, PADDLE.seeded)
    return Original(source.label, start, arrays, None, pinned, timed=timed if is_plain else None)


@contextlib.contextmanager
def _stock() -> Iterator[None]:
    try:
        with quiet():
            yield
    except Unavailable:
        raise
    except Exception as error:
        raise Unavailable(f"Paddle itself does not run it ({pir.summary(error)})") from error


def _predictor(files: Sequence[Path], tuned: bool) -> Any:
    """Paddle's passes and oneDNN give wrong answers for some programs, so they are only timed."""
    config = inference.Config()
    if len(files) == 1:
        config.set_model(str(files[0].parent))
    else:
        config.set_model(*map(str, files))
    config.disable_glog_info()
    if not tuned:
        config.disable_onednn()
        config.switch_ir_optim(False)
    return inference.create_predictor(config)


def _predicted(predictor: Any, feed: dict[str, Array]) -> list[Array]:
    for name, array in feed.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()
    return [predictor.get_output_handle(x).copy_to_cpu() for x in predictor.get_output_names()]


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
