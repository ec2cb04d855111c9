"""Stock Paddle's default predictor runs each program before it is put in place."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from graphq.check.original import Original, seeding
from graphq.check.trials import Trials
from graphq.errors import GraphqError
from graphq.frontends.paddle.child import Failure
from graphq.frontends.paddle.original import seeded_apart
from graphq.frontends.paddle.predictors import Predictor
from graphq.ir import Array, Graph, ops, reference

_LOG = logging.getLogger("graphq")


def check_program(
    graph: Graph, path: Path, files: Mapping[Path, bytes], sources: Sequence[Path]
) -> None:
    """Refuse ``files``, the parameters and then the program, unless they compute ``graph``."""
    hosts = (node.attrs["call"] for node in graph.nodes if node.op is ops.host)
    if any(b'"custom_op.' in call.dump() for call in hosts):
        _LOG.warning(f"graphq: {path} has custom ops, so stock Paddle has not checked it.")
        return
    original = Original(
        "the model",
        lambda: lambda arrays: reference.run(graph, arrays),
        example=None,
        seeded=seeding(graph, seeded_apart),
    )
    trials = Trials(original, graph)
    with tempfile.TemporaryDirectory() as folder:
        copies = tuple(Path(folder, f"model{file.suffix.lower()}") for file in reversed([*files]))
        for copy, data in zip(copies, reversed([*files.values()]), strict=True):
            copy.write_bytes(data)
        if not (fault := _fault(Predictor(copies, tuned=True), trials, graph)):
            return
        is_right_plainly = not _fault(Predictor(copies, tuned=False), trials, graph)
    if is_right_plainly and _fails_by_default(sources, trials, graph):
        _LOG.warning(
            f"graphq: Like its source, {path} is right only after config.disable_onednn() and "
            f"config.switch_ir_optim(False). In Paddle's default predictor, {fault}."
        )
        return
    raise GraphqError(
        f"{path} was not written, as Paddle's default predictor does not agree with the model: "
        f"{fault}. Try Paddle's other format, or a .graphq or .onnx file."
    )


def _fails_by_default(sources: Sequence[Path], trials: Trials, graph: Graph) -> bool:
    if not sources or not all(map(Path.exists, sources)):
        return False
    stock, plain = (Predictor(tuple(sources), tuned) for tuned in (True, False))
    names = [node.attrs["name"] for node in graph.inputs]
    try:
        own = Original("", lambda: lambda x: plain(dict(zip(names, x, strict=True))), example=None)
        return bool(_fault(stock, Trials(own, graph), graph))
    except GraphqError:
        return False


def _fault(predictor: Predictor, trials: Trials, graph: Graph) -> str:
    names, failures = [node.attrs["name"] for node in graph.inputs], []

    def run(arrays: Sequence[Array]) -> list[Array]:
        try:
            return predictor(dict(zip(names, arrays, strict=True)))
        except Failure as error:
            failures.append(f"on inputs of shapes {[x.shape for x in arrays]}, {error}")
            raise

    try:
        predictor.load()
    except Failure as error:
        return f"when it is loaded, {error}"
    return trials.fault(run, graph) or next(iter(failures), "")
