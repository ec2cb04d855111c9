"""Quantizing what the user's own code has called, on a model that was prepared with no example."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from graphq import frontend
from graphq.errors import GraphqError, Untraceable
from graphq.frontends.methods.assembly import assembled, graphs_in
from graphq.frontends.methods.recording import Entry, Log, log_of, without_recording
from graphq.frontends.methods.shell import is_within, joined
from graphq.model import Wrapper
from graphq.patterns.loading import RuleSource
from graphq.pipeline import steps
from graphq.pipeline.preparation import Preparation, calibrate, preparation_of
from graphq.quant.selection import QConfigs, Selector
from graphq.signature import leaves_of

_Call: TypeAlias = tuple[Log, Entry]
_log = logging.getLogger("graphq")
_MOST_FORMS = 8
_SETTINGS = "_graphq_settings"


@dataclass(frozen=True)
class Settings:
    qconfig: QConfigs
    skip: Collection[Selector]
    rules: RuleSource


def prepared(model: Any, settings: Settings) -> Any:
    if isinstance(model, Wrapper) or log_of(model):
        raise GraphqError("This model has been through graphq already; give the float model.")
    twin = frontend.of(model).recording(model)
    vars(twin)[_SETTINGS] = settings
    return twin


def converted(
    models: Sequence[Any],
    min_sqnr: float | None,
    evaluate: Callable[[Any], float] | None,
    max_drop: float,
) -> Any:
    """Each graph has an equal share of ``max_drop``, and is scored with the later ones in float."""
    logs = _logs(models)
    framework, model = logs[0].framework, without_recording(models[0])
    forms, in_float = _all_forms(model, logs, vars(model).pop(_SETTINGS))
    read = set().union(*(log.read for log in logs))

    def whole(results: Sequence[Any]) -> Any:
        pairs = zip(forms, results, strict=True)
        graphs = [x for (path, _), result in pairs for x in graphs_in(framework, result, path)]
        layers, paths = framework.layers(model, duplicates=True), {path for path, _ in graphs}
        unique = framework.layers(model)
        by_python = [path for path in {*in_float, *dict(forms)} if path not in paths]
        kept = {
            id(tensor)
            for path, layer in layers.items()
            for registry in framework.twins.registries[1:]
            for key, tensor in vars(layer)[registry].items()
            if joined(path, key) in read or (path in unique and _is_left(path, by_python, paths))
        }
        return assembled(framework, model, graphs, kept)

    def score(index: int, candidate: Any) -> float:
        assert evaluate is not None
        return evaluate(whole([*results[:index], candidate, *results[index + 1 :]]))

    results = [preparation.in_float() if evaluate else None for _, preparation in forms]
    for index, (_, preparation) in enumerate(forms):
        scoring = partial(score, index) if evaluate else None
        results[index] = steps.converted(preparation, min_sqnr, scoring, max_drop / len(forms))
    return whole(results)


def _logs(models: Sequence[Any]) -> list[Log]:
    logs = [log for model in models if (log := log_of(model))]
    if len(logs) < len(models) or len({type(model) for model in models}) > 1:
        raise GraphqError("The prepared models differ; prepare each from the same model.")
    if not any(log.entries for log in logs):
        raise GraphqError(
            "The prepared model has seen no data; use it on some real inputs before convert."
        )
    return list(dict.fromkeys(logs))


def _is_left(path: str, by_python: Collection[str], graphs: Collection[str]) -> bool:
    """Whether the layer lies in one that the framework runs, and in none of that one's graphs."""
    return any(
        is_within(path, site) and not any(is_within(path, x) and is_within(x, site) for x in graphs)
        for site in by_python
    )


def _all_forms(
    model: Any, logs: Sequence[Log], settings: Settings
) -> tuple[list[tuple[str, Preparation]], list[str]]:
    """By the path of the layer that was called; and the paths where nothing could be traced."""
    calls: dict[str, list[_Call]] = {}
    for log in logs:
        for entry in log.entries:
            calls.setdefault(entry.path, []).append((log, entry))
    forms, errors = [], {}
    for path, own in calls.items():
        try:
            forms += [(path, form) for form in _forms(model, path, own, settings)]
        except Untraceable as error:
            errors[path] = error
    if not forms:
        raise next(iter(errors.values()))
    for path, reason in errors.items():
        _log.warning("graphq: %r stays in float. %s", path, reason)
    return forms, list(errors)


def _forms(
    model: Any,
    path: str,
    calls: Sequence[_Call],
    settings: Settings,
    obstacle: Untraceable | None = None,
) -> list[Preparation]:
    """A call that no graph so far takes is the example for another."""
    layer = calls[0][0].framework.layers(model)[path]
    site, waiting = frontend.of(model).site(model, path, obstacle), calls
    forms: list[Preparation] = []
    while waiting:
        log, entry = example = min(waiting, key=_unsuitability)
        preparation, observe = preparation_of(
            layer, log.arguments(entry), settings.qconfig, settings.skip, settings.rules, site
        )
        if forms and (preparation.parts is None) != (forms[0].parts is None):
            # A layer is either a graph or the user's own code, for every form alike.
            reason = f"Cannot trace every form of call of {type(layer).__name__}."
            return _forms(model, path, calls, settings, Untraceable(reason))
        refused: list[tuple[_Call, GraphqError]] = []
        calibrate(partial(_observed, observe, example, refused), waiting)
        forms.append(preparation)
        if len(forms) == _MOST_FORMS and refused:
            raise GraphqError(
                f"{type(layer).__name__} was called in more than {_MOST_FORMS} ways that each need "
                f"a graph; pass what varies as a tensor. {refused[0][1]}"
            )
        waiting = [call for call, _ in refused]
    return forms


def _observed(
    observe: Callable[[Any], object],
    example: _Call,
    refused: list[tuple[_Call, GraphqError]],
    call: _Call,
) -> None:
    try:
        observe(call[0].arguments(call[1]))
    except GraphqError as error:
        if call is example:
            raise
        refused.append((call, error))


def _unsuitability(call: _Call) -> tuple[int, ...]:
    """An example should have every tensor and little else, and no axis of 1, which stays fixed."""
    shapes, values = call[1].shapes, len(leaves_of(call[1].template))
    return (
        -len(shapes),
        values,
        sum(shape.count(1) for shape in shapes),
        sum(map(math.prod, shapes)),
    )
