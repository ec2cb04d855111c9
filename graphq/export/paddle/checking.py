"""Stock Paddle's default predictor runs each program before it is put in place."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TypeAlias

from graphq.check.original import Original, seeding
from graphq.check.trials import Trials
from graphq.errors import GraphqError
from graphq.frontends.paddle.child import Failure
from graphq.frontends.paddle.original import seeded_apart
from graphq.frontends.paddle.predictors import Predictor
from graphq.ir import ACTIVATION, Array, Graph, ops, reference
from graphq.isolation import rehearsal

Files: TypeAlias = dict[Path, bytes]
"""The parameters, and then the program."""

_LEVEL = 2.0**-ACTIVATION.bits
_LOG = logging.getLogger("graphq")


def checked_program(
    graph: Graph, path: Path, write: Callable[[bool], Files], sources: Sequence[Path]
) -> Files:
    """What ``write`` gives for ``path``, once it is known to compute ``graph``.

    ``write`` is told whether to keep the ops apart, out of the reach of the predictor's passes.
    """
    files, hosts = write(False), (x.attrs["call"] for x in graph.nodes if x.op is ops.host)
    if any(b'"custom_op.' in call.dump() for call in hosts):
        _LOG.warning(f"graphq: {path} has custom ops, so stock Paddle has not checked it.")
        return files

    def answers(arrays: Sequence[Array]) -> list[Array]:
        has_loop = any(node.op is ops.loop for node in graph.nodes)  # which may never end
        with rehearsal() if has_loop else nullcontext():
            return reference.run(graph, arrays)

    original = Original(
        "the model",
        lambda: answers,
        example=None,
        seeded=seeding(graph, seeded_apart),
        # One value that rounds the other way spreads, as far as a nudge of a level would.
        precision=_LEVEL * any(node.op is ops.quantize for node in graph.nodes),
    )
    trials = Trials(original, graph)
    if not (fault := _fault_of(files, True, trials, graph)):
        return files
    if not _fault_of(files, False, trials, graph):
        if _fails_by_default(sources, graph):
            _LOG.warning(
                f"graphq: Like its source, {path} is right only after config.disable_onednn() and "
                f"config.switch_ir_optim(False). In Paddle's default predictor, {fault}."
            )
            return files
        if not _fault_of(files := write(True), True, trials, graph):
            _LOG.warning(
                f"graphq: {path} has a copy between each two ops, which slows it. Without them, "
                f"Paddle's default predictor goes wrong: {fault}."
            )
            return files
    raise GraphqError(
        f"{path} was not written, as Paddle's default predictor does not agree with the model: "
        f"{fault}. Try Paddle's other format, or a .graphq or .onnx file."
    )


def _fails_by_default(sources: Sequence[Path], graph: Graph) -> bool:
    if not sources or not all(map(Path.exists, sources)):
        return False
    stock, plain = (Predictor(tuple(sources), tuned) for tuned in (True, False))
    names = [node.attrs["name"] for node in graph.inputs]
    try:
        own = Original("", lambda: lambda x: plain(dict(zip(names, x, strict=True))), example=None)
        return bool(_fault(stock, Trials(own, graph), graph))
    except GraphqError:
        return False


def _fault_of(files: Files, tuned: bool, trials: Trials, graph: Graph) -> str:
    with tempfile.TemporaryDirectory() as folder:
        copies = [Path(folder, f"model{file.suffix.lower()}") for file in files]
        for copy, data in zip(copies, files.values(), strict=True):
            copy.write_bytes(data)
        return _fault(Predictor(tuple(reversed(copies)), tuned), trials, graph)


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
