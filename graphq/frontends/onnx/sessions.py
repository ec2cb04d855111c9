"""Running a model, or a piece of one, in onnxruntime."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import re
import secrets
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, helper

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.forking import NO_FORK
from graphq.frontends.onnx import protos
from graphq.ir import Array

_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
_DRAWING = {
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    *("Bernoulli", "Multinomial"),
}
_INTEGER_PRODUCTS = ("Integer", "QLinear", "QGemm", "DynamicQuantize", "QAttention")
_EXACT_SUMS = {"session.x64quantprecision": "1", "session.disable_quant_qdq": "1"}
"""Without VNNI, onnxruntime's sums of bytes saturate unless it may rewrite the model so."""
_SEEDS = 2**24  # a seed is a float32
_SEEDED = contextvars.ContextVar[dict["Session", Any] | None]("seeded", default=None)
_BOILERPLATE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ .*?\)( const)? ")


@functools.cache
def runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it would report graphq's use of it
    try:
        with NO_FORK:
            import onnxruntime
    except ModuleNotFoundError as error:
        raise GraphqError(
            "This model needs onnxruntime, which is not installed; install graphq's [onnx] extra."
        ) from error
    return onnxruntime


@functools.cache
def _kernels() -> set[tuple[str, str]]:
    known = runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    return {(x.domain, x.op_name) for x in known if x.provider == "CPUExecutionProvider"}


def check_computes(nodes: Iterable[NodeProto], opsets: Mapping[str, int]) -> None:
    """An op of the standard, or one with a CPU kernel, names no file and no library."""
    for node in protos.nested(nodes):
        domain = protos.domain_of(node)
        is_known = protos.schema_of(node, opsets) or (domain, node.op_type) in _kernels()
        if domain not in _DOMAINS or not is_known:
            raise GraphqError(
                f"The op {protos.op_name(node)!a:.100} is neither ONNX's nor one that onnxruntime "
                "has for any CPU, and graphq loads no custom ops; export the model without it."
            )


def is_random(node: NodeProto) -> bool:
    """A dropout is so only with the input that can put it in training mode."""
    is_dropout = node.op_type.endswith("Dropout") and any(node.input[2:])
    return is_dropout or node.op_type in (*_DRAWING, "Sampling")


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """A random op draws the same numbers each time, whether in its model or as a host op."""
    token = _SEEDED.set({})
    try:
        yield
    finally:
        _SEEDED.reset(token)


def summary(error: Exception) -> str:
    return _BOILERPLATE.sub("", " ".join(str(error).split()))[:400].rstrip(".")


class Session:
    """It raises onnxruntime's own errors, which have no common class.

    By default it runs each node as it is written, with exact sums, and starts no thread, so a fork
    cannot hang it.
    """

    def __init__(
        self,
        model: ModelProto,
        weights: Mapping[str, Array] = {},
        threads: int = 1,
        tuning: Mapping[str, str] | None = None,
    ) -> None:
        kinds = " ".join({node.op_type for node in protos.nested(model.graph.node)})
        if tuning is None and any(word in kinds for word in _INTEGER_PRODUCTS):
            tuning = _EXACT_SUMS
        self._model, self._threads, self._tuning = model, threads, tuning
        self._weights = {k: runtime().OrtValue.ortvalue_from_numpy(x) for k, x in weights.items()}
        self.is_random = any(map(is_random, protos.nested(model.graph.node)))

    @cached_property
    def started(self) -> Any:
        return self._start(is_seeded=False)

    def __call__(self, feed: Mapping[str, Array], seconds: float | None = None) -> Sequence[Any]:
        """It is stopped after ``seconds``."""
        if self.is_random and (pinned := _SEEDED.get()) is not None:
            session = pinned.get(self) or pinned.setdefault(self, self._start(is_seeded=True))
        else:
            session = self.started
        if seconds is None:
            return list(session.run(None, feed))
        options = runtime().RunOptions()
        timer = threading.Timer(seconds, setattr, (options, "terminate", True))
        timer.start()
        try:
            return list(session.run(None, feed, options))
        finally:
            timer.cancel()

    def _start(self, is_seeded: bool) -> Any:
        ort, model = runtime(), protos.copied(self._model)
        for node in protos.nested(model.graph.node):
            node.name = ""  # onnxruntime refuses two of one name
            if is_random(node) and not protos.domain_of(node):
                _seed(node, is_seeded)
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 4
        if self._tuning is None:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = False
        for entry in {"session.load_model_format": "ONNX", **(self._tuning or {})}.items():
            options.add_session_config_entry(*entry)
        if self._weights:
            options.add_external_initializers(list(self._weights), list(self._weights.values()))
        with NO_FORK:
            data = model.SerializeToString()
            return ort.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=0)


def _seed(node: NodeProto, is_fixed: bool) -> None:
    """Left alone, onnxruntime would give every host op the same numbers."""
    if all(attribute.name != "seed" for attribute in node.attribute):
        seed = zlib.crc32(node.output[0].encode()) if is_fixed else secrets.randbits(32)
        kind = float if node.op_type in _DRAWING else int
        node.attribute.append(helper.make_attribute("seed", kind(seed % _SEEDS)))
