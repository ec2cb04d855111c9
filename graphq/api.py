"""The functions that users call. docs/api.md is their reference."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from graphq import frontend
from graphq.errors import GraphqError, explains_no_memory
from graphq.frontends.methods.recording import log_of
from graphq.ir import Graph
from graphq.patterns.loading import RuleSource, chosen
from graphq.pipeline import recorded, steps
from graphq.pipeline.climb.search import FLOOR_DB
from graphq.pipeline.preparation import Preparation, calibrate, merged, preparation_of, resumed
from graphq.quant.selection import QConfigs, Selector
from graphq.training import workflow


@explains_no_memory
def quantize(
    model: Any,
    example_inputs: Any,
    *,
    calibration: Iterable[Any] | None = None,
    qconfig: QConfigs = None,
    skip: Collection[Selector] = (),
    rules: RuleSource = (),
    min_sqnr: float | None = None,
    evaluate: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
) -> Any:
    """A model that is called like ``model`` and runs on int8 kernels. ``model`` is not changed.

    ``example_inputs`` is a tensor, a tuple of positional arguments or a mapping of keyword ones,
    and ``calibration`` an iterable of those; without it, ranges are estimated from the example.
    ``qconfig`` and ``skip`` choose the layers and their settings, and ``rules`` adds rewrites.
    Operands climb to 16 bits or to float until a typical example has ``min_sqnr`` dB; 0 stops that.
    The default is 20, and 4-bit weights may take that down to 12.
    With ``evaluate(model) -> score`` and ``max_drop``, they climb on until the score is within that
    much of float's.
    """
    _check_limit(evaluate, max_drop)
    if min_sqnr is not None:
        _check_amount("min_sqnr", min_sqnr)
    workflow.refuse_trained(model)
    batches = [example_inputs] if calibration is None else _batches(calibration, example_inputs)
    preparation, observe = preparation_of(model, example_inputs, qconfig, skip, rules)
    if calibration is None:
        for _ in range(preparation.calls_to_settle):
            observe(example_inputs)
        for piece in preparation.pieces.values():
            piece.calibrator.add_synthetic_images()
    else:
        calibrate(observe, batches)
    if not preparation.examples:
        raise GraphqError(
            "The calibration data is empty; give at least one example, and a fresh generator if "
            "this one was used before."
        )
    return steps.converted(preparation, min_sqnr, evaluate, max_drop or 0)


@explains_no_memory
def prepare(
    model: Any,
    example_inputs: Any = ...,
    *,
    qconfig: QConfigs = None,
    skip: Collection[Selector] = (),
    rules: RuleSource = (),
) -> Any:
    """A float model that records ranges whenever it is called, to be given to ``convert``.

    With no ``example_inputs`` it is a copy of ``model``, and ``convert`` traces whatever the copy's
    own methods, or a pipeline, have called.
    """
    workflow.refuse_trained(model)
    if example_inputs is ...:
        return recorded.prepared(model, recorded.Settings(qconfig, skip, rules))
    preparation, _ = preparation_of(model, example_inputs, qconfig, skip, rules)
    prepared = preparation.observing()
    vars(prepared)["_preparation"] = preparation
    return prepared


@explains_no_memory
def prepare_qat(
    model: Any,
    example_inputs: Any,
    *,
    qconfig: QConfigs = None,
    skip: Collection[Selector] = (),
    rules: RuleSource = (),
    learn_scales: bool = False,
) -> Any:
    """A copy of ``model`` that trains with fake quantization, to be given to ``convert``.

    With ``learn_scales``, each scale has a factor among the parameters, which the optimizer learns.
    """
    return workflow.prepared(model, example_inputs, qconfig, skip, rules, learn_scales)


def freeze(model: Any, *, ranges: bool = True, batch_norm: bool = True) -> None:
    """Fix the activation ranges and batch-norm statistics of ``prepare_qat``'s result.

    Whichever is given as False follows the data again.
    """
    if (training := workflow.training_of(model)) is None:
        raise GraphqError(f"freeze takes the result of prepare_qat, not a {type(model).__name__}.")
    training.simulation.freeze(ranges, batch_norm)


@explains_no_memory
def convert(
    prepared: Any,
    *others: Any,
    min_sqnr: float | None = None,
    evaluate: Callable[[Any], float] | None = None,
    max_drop: float | None = None,
) -> Any:
    """The int8 model for what ``prepared`` has seen, and the ``others`` that shared the work."""
    _check_limit(evaluate, max_drop)
    if min_sqnr is not None:
        _check_amount("min_sqnr", min_sqnr)
    if training := workflow.training_of(prepared):
        if others or evaluate or min_sqnr not in (None, 0, FLOOR_DB):
            raise GraphqError(
                "The result of prepare_qat is converted alone and as it was trained; to keep "
                "layers in float, give prepare_qat skip=."
            )
        return workflow.converted(training)
    if log_of(prepared):
        return recorded.converted([prepared, *others], min_sqnr, evaluate, max_drop or 0)
    preparation, *rest = map(_preparation, (prepared, *others))
    if rest:
        preparation = merged(preparation, rest)
    if not preparation.examples:
        raise GraphqError(
            "The prepared model has seen no data; call it on some real batches before convert."
        )
    return steps.converted(resumed(preparation), min_sqnr, evaluate, max_drop or 0)


@explains_no_memory
def fuse(
    model: Any,
    example_inputs: Any,
    *,
    rules: RuleSource = (),
    layers: Sequence[Sequence[str]] | None = None,
    inplace: bool = False,
) -> Any:
    """A float model of the same kind, with batch norms folded and the other rewrites made.

    With ``layers``, such as ``[["conv1", "bn1"]]``, only those groups are fused, and the result is
    of the model's own class: a copy, unless ``inplace``.
    """
    workflow.refuse_trained(model)
    if layers is not None:
        if rules:
            raise GraphqError("fuse takes layers= or rules=, not both; call it twice.")
        return frontend.of(model).fuse_layers(model, example_inputs, layers, inplace)
    if inplace:
        raise GraphqError("inplace=True needs layers=; without them, fuse builds a new model.")
    rule_set = chosen(rules)
    return steps.fused(frontend.trace(model, example_inputs), rule_set)


@explains_no_memory
def trace(model: Any, example_inputs: Any) -> Graph:
    """The model's graph, before any rewrite. Print it to read it."""
    workflow.refuse_trained(model)
    return frontend.trace(model, example_inputs).graph


def _preparation(prepared: Any) -> Preparation:
    preparation = getattr(prepared, "_preparation", None)
    if not isinstance(preparation, Preparation):
        raise GraphqError(
            f"convert takes the result of prepare or prepare_qat, not a {type(prepared).__name__}."
        )
    return preparation


def _batches(calibration: Any, example: Any) -> Iterable[Any]:
    """``calibration`` as batches, also where it is a single one."""
    rank = getattr(calibration, "ndim", None)
    first = example[0] if isinstance(example, tuple) and len(example) == 1 else example
    if isinstance(calibration, Mapping) or (rank and rank == getattr(first, "ndim", None)):
        return [calibration]
    iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if isinstance(calibration, str | bytes | os.PathLike) or not iterable:
        raise GraphqError(
            f"calibration cannot be a {type(calibration).__name__}; give a list, a DataLoader or a "
            "generator of batches, each like the example."
        )
    batches: Iterable[Any] = calibration
    return batches


def _check_limit(evaluate: object, max_drop: object) -> None:
    if evaluate is None and max_drop is None:
        return
    if not callable(evaluate) or max_drop is None:
        raise GraphqError(
            "evaluate and max_drop go together: give a function from a model to its score, and the "
            "largest drop in that score that you accept."
        )
    _check_amount("max_drop", max_drop)


def _check_amount(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise GraphqError(f"{name} must be a number, zero or more, not {value!r}.")
