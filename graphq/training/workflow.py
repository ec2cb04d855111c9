"""Quantization-aware training: from a user's model to a trainable one, and from that to int8."""

from __future__ import annotations

import importlib
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphq import frontend
from graphq.check.fidelity import decibels
from graphq.errors import GraphqError, Untraceable
from graphq.frontend import Marks, Traced
from graphq.guard.rerouting import Once
from graphq.ir import Array, ops
from graphq.ir.batches import is_separable, split_batch
from graphq.model import Compiled
from graphq.notes import Notes, outline
from graphq.patterns.loading import RuleSource, chosen
from graphq.pipeline import steps
from graphq.quant.config import QConfig
from graphq.quant.selection import Choice, Layers, QConfigs, Selector, choose, layer_names
from graphq.training import conversion
from graphq.training.backend import Backend
from graphq.training.deployment import UNSIMULATED, Deployed, deployed, with_trained_weights
from graphq.training.installation import Installer, perturb_vectors
from graphq.training.simulation import Recording, Simulation

_log = logging.getLogger("graphq")

_ATTRIBUTE = "_graphq_training"
_WRAPPED = ("module", "_layers", "_orig_mod")  # where data-parallel and compiled models keep theirs
_ROWS = 4
_SUSPICIOUS_DB = 20


@dataclass(frozen=True)
class _Settings:
    example: Any
    choices: Mapping[str, Choice]
    rules: RuleSource

    def __deepcopy__(self, memo: object) -> _Settings:
        return self  # rules know their ops by identity


@dataclass(frozen=True)
class Training:
    simulation: Simulation
    settings: _Settings


@dataclass(frozen=True)
class _Traces:
    """A model as one graph under the path ``""``, or as the ``parts`` that can be traced.

    ``arrays`` are a few rows to run a whole model on.
    """

    traced: Mapping[str, Traced]
    parts: Any = None
    arrays: Sequence[Array] | None = None

    @classmethod
    def of(cls, model: Any, example: Any) -> _Traces:
        try:
            whole = frontend.trace(model, example)
        except Untraceable as error:
            parts = frontend.of(model).trace_parts(model, example, error, ())
            return cls(parts.traced, parts)
        arrays = whole.arrays(example)
        arrays = split_batch(arrays, _ROWS)[0] if is_separable(whole.graph) else arrays
        return cls({"": whole}, arrays=list(map(_varied, arrays)))

    def deployed(
        self, path: str, simulation: Simulation, recording: Recording, settings: _Settings
    ) -> Deployed:
        traced, rules = self.traced[path], chosen(settings.rules)
        outputs = frozenset(traced.quantized_outputs)
        graph = with_trained_weights(traced.graph, path, simulation, recording)
        return deployed(graph, recording, settings.choices, rules, self.arrays, outputs)


def _varied(array: Array) -> Array:
    """An example of zeros would make every tensor look alike."""
    if array.dtype.kind != "f" or array.size < 2 or array.min() != array.max():
        return array
    return np.random.default_rng(0).random(array.shape).astype(array.dtype)


def training_of(model: Any) -> Training | None:
    """What ``prepared`` left in ``model``, or in the model that it wraps."""
    found = getattr(model, _ATTRIBUTE, None)
    if isinstance(found, Training):
        return found
    # A user's own class may have a layer of such a name, and do more than call it.
    names = _WRAPPED if type(model).__module__.startswith(("torch.", "paddle.")) else ()
    inner = (getattr(model, name) for name in names if hasattr(model, name))
    return next(filter(None, map(training_of, inner)), None)


def refuse_trained(model: Any) -> None:
    if training_of(model):
        raise GraphqError(
            "This model has been through prepare_qat; give it to graphq.convert, or give the float "
            "model here."
        )


def prepared(
    model: Any,
    example: Any,
    qconfig: QConfigs,
    skip: Collection[Selector],
    rules: RuleSource,
    learned: bool,
) -> Any:
    refuse_trained(model)
    if (name := frontend.name_of(model)) == "onnx":
        raise GraphqError("An ONNX model cannot be trained; give it to quantize or prepare.")
    backend: Backend = importlib.import_module(f"graphq.training.{name}_backend").BACKEND
    probe = backend.copied(model)
    backend.make_standalone(probe)
    perturb_vectors(backend, probe)
    traces = _Traces.of(probe, example)
    for traced in traces.traced.values() if rules else ():
        steps.fused(traced, chosen(rules))  # it raises on a rule that changes the answer
    settings = _Settings(backend.detached(example), _choices(traces, qconfig, skip), rules)
    unrounded = Simulation(backend, probe)
    recording = unrounded.record(example, traces.arrays)
    simulation = Simulation(backend, backend.copied(model))
    missed: set[str] = set()
    for path in traces.traced:
        found = traces.deployed(path, unrounded, recording, settings)
        Installer(simulation, found, recording, learned).install(traces.arrays)
        missed |= {n.layer for n, why in found.placement.choices.items() if why == UNSIMULATED}
    if not simulation.products:
        raise GraphqError(
            "No layer is left to train with fake quantization; give a model with convolution or "
            "linear layers, and check qconfig and skip."
        )
    if missed:
        _log.warning(
            "graphq: Weights in %s are used outside the framework's convolution and linear layers, "
            "so they stay in float.",
            ", ".join(repr(path) if path else "the model's own forward" for path in sorted(missed)),
        )
    simulation.model.__dict__[_ATTRIBUTE] = Training(simulation, settings)
    return simulation.model


def _choices(traces: _Traces, qconfig: QConfigs, skip: Collection[Selector]) -> dict[str, Choice]:
    nodes = [node for traced in traces.traced.values() for node in traced.graph.nodes]
    if any(node.op is ops.dequantize for node in nodes):
        raise GraphqError(
            "This model has fake quantizers of its own. Give it to graphq.quantize, which keeps "
            "their scales, or give prepare_qat the float model."
        )
    owner = traces.parts or traces.traced[""]
    marks: Marks = {
        path: mark and {name: value for name, value in mark.items() if "observer" not in name}
        for path, mark in getattr(owner, "marks", {}).items()
    }
    names = layer_names(traced.graph for traced in traces.traced.values())
    choices = choose(Layers.of(names, owner.layers), qconfig, skip, marks)
    if any(getattr(c, "weight_bits", None) == 4 for c in choices.values()):
        raise GraphqError(
            "Training has no 4-bit weights; leave weight_bits out, or calibrate with "
            "graphq.quantize."
        )
    if any(getattr(c, "activation_granularity", "") == "example" for c in choices.values()):
        raise GraphqError(
            "Training has no scale for each example; leave activation_granularity at 'auto', or "
            "calibrate with graphq.quantize."
        )
    if any(
        c.weight_observer != "minmax" or c.activation_observer not in ("auto", "minmax")
        for c in choices.values()
        if isinstance(c, QConfig)
    ):
        _log.warning(
            "graphq: Training has no observers but 'auto' and 'minmax', and uses the default for "
            "the others. learn_scales=True lets it find where to clip."
        )
    return choices


def converted(training: Training) -> Any:
    simulation, settings = training.simulation, training.settings
    _check_trained(simulation)
    copy = simulation.backend.copied(simulation.model)
    standalone = copy.__dict__.pop(_ATTRIBUTE).simulation
    standalone.unwrap()
    simulation.backend.make_standalone(copy)
    traces = _Traces.of(copy, settings.example)
    recording = simulation.record(settings.example, traces.arrays)
    wrapped, warning = {}, Once()
    for path, traced in traces.traced.items():
        found = traces.deployed(path, standalone, recording, settings)
        graph, layers, guard = conversion.converted(simulation, found)
        shapes = () if traces.parts else tuple(x.shape for x in traced.arrays(settings.example))
        messages = (traces.parts.reason,) if traces.parts else ()
        notes = Notes(layers, dict(found.counts), shapes, None, messages, outline(traced.graph))
        compiled = Compiled(graph, traced.signature, notes, (), guard, warning).ready()
        wrapped[path] = traced.wrap(compiled)
    if traces.arrays is None:
        _log.warning("graphq: %s", traces.parts.reason)
        return traces.parts.assemble(wrapped)
    # The example may be noise, which training clips and the range guard does not.
    _check_match(recording.results, compiled.program(traces.arrays)[: len(graph.outputs)])
    return wrapped[""]


def _check_trained(simulation: Simulation) -> None:
    backend = simulation.backend
    present = backend.layers(simulation.model)
    for path, layer in simulation.layers.items():
        if present.get(path) is not layer:
            raise GraphqError(
                f"Layer {path!r} was replaced after prepare_qat, so it did not train as it would "
                "be deployed; change the model's layers first, then call prepare_qat."
            )
    if not any(quantizer.batches for quantizer in simulation.quantizers()):
        raise GraphqError(
            "The model has seen no data; call it on some real batches in train mode, with its "
            "ranges not frozen, before convert."
        )
    for name, tensor in simulation.model.state_dict().items():
        if backend.is_float(tensor) and np.isnan(backend.numpy(tensor)).any():
            raise GraphqError(
                f"{name} holds NaN, so training has diverged; go back to an earlier checkpoint and "
                "lower the learning rate."
            )


def _check_match(simulated: Sequence[Array], real: Sequence[Array]) -> None:
    ratio = decibels(simulated, real) if len(simulated) == len(real) else None
    if ratio is not None and ratio < _SUSPICIOUS_DB:
        _log.warning(
            "graphq: On the example, the converted model matches the trained one to only %.0f dB; "
            "check its accuracy. Custom rules that change a layer's input or weight cause this.",
            ratio,
        )
