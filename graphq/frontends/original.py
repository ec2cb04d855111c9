"""A user's model as the ``Original`` that its graph is checked against."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from graphq.check.original import Original, Seeding, fastest, seeding
from graphq.frontends.calls import Call
from graphq.frontends.eager import as_taken, called, results
from graphq.frontends.state import updated, written_by
from graphq.ir import Array, Graph
from graphq.isolation import quiet

TF32 = 2**-10  # what CUDA's convolutions round to by default


def of_model(
    model: Any, call: Call, graph: Graph, arrays: list[Array]
) -> tuple[Original, set[str]]:
    """Also what its calls write. A model that carries state between calls is ``Untraceable``."""
    framework, name = call.framework, type(model).__name__
    pinned, layers = seeding(graph, framework.seeded), framework.layers(model, duplicates=True)

    def repeatably(twin: Any, arrays: Sequence[Array]) -> list[Array]:
        with pinned():
            return _answers(twin, call, arrays)

    fresh = partial(framework.twin, model)
    written = written_by(name, framework.twins, fresh, repeatably, graph, arrays)
    same_weights = written.isdisjoint(
        f"{path}.{key}".lstrip(".") for path in layers for key in framework.parameters(layers[path])
    )

    def answering() -> Any:
        # A twin could differ from the model, so the model itself answers wherever it safely can.
        learns = any(map(framework.learns, framework.layers(model).values()))
        return fresh(same_weights) if written or learns else model

    return _placed(of_stateless(name, answering, call, arrays, pinned), call, model), written


def of_whole(model: Any, call: Call, arrays: list[Array]) -> Original:
    """A model that is quantized in parts, and so may have any state and change any input."""
    fresh = partial(call.framework.twin, model)
    whole = of_stateless(type(model).__name__, fresh, call, arrays, call.framework.seeded)
    return replace(_placed(whole, call, model), start=lambda: partial(results, fresh(), call))


def _placed(original: Original, call: Call, model: Any) -> Original:
    """A GPU rounds its products more coarsely, and its time says nothing of a CPU's."""
    if call.framework.is_on_host(model):
        return original
    return replace(original, precision=TF32, timed=None)


def of_stateless(
    name: str, model: Callable[[], Any], call: Call, arrays: list[Array], pinned: Seeding
) -> Original:
    def timed(stand_in: Any, arrays: Sequence[Array]) -> float:
        with call.framework.inference(), quiet(), pinned():
            chosen = model() if stand_in is None else stand_in
            return fastest(call.bound(chosen, call.tensors(arrays)))

    return Original(name, lambda: partial(_answers, model(), call), arrays, None, pinned, 0, timed)


def _answers(model: Any, call: Call, arrays: Sequence[Array]) -> list[Array]:
    """A graph's outputs: the results, and then the inputs that the model overwrites."""
    with quiet():
        outputs, after = called(model, call, arrays)
    return outputs + updated(call.input_names, as_taken(call, arrays), after, call.updates)
