"""A quantized model as a ``Bundle``, and a bundle back in an instance of the user's class."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from graphq.bundle import Bundle, Place, Skeleton
from graphq.errors import GraphqError
from graphq.frontends.calls import Call, Interface, parameters_of
from graphq.frontends.framework import Framework
from graphq.frontends.methods.absent import AbsentWeight
from graphq.frontends.methods.assembly import assembled, graphs_in
from graphq.frontends.methods.carried import Attributes
from graphq.frontends.methods.containers import class_names, in_classes
from graphq.frontends.methods.frozen import refuse_change, settings_of
from graphq.frontends.methods.result import Result
from graphq.frontends.methods.shell import is_frameworks_own, is_within, joined
from graphq.frontends.methods.tensors import arrays_of, refilled
from graphq.frontends.traced import with_shell
from graphq.ir import Array
from graphq.model import Compiled, Wrapper
from graphq.signature import flat_signature

_LONGEST_SETTING = 16

Wrapping: TypeAlias = Callable[[Any, Interface, Compiled], Result]
"""Makes the stand-in for a layer, from an interface whose result dtypes are only names."""


def bundle_of(framework: Framework, model: Any) -> Bundle | None:
    """None for a model with no graph, or with one that is still being calibrated."""
    if not isinstance(model, framework.twins.layer):
        return None
    results = list(graphs_in(framework, model))
    graphs = [compiled for _, result in results if (compiled := result._compiled)]
    if not graphs or len(graphs) < len(results):
        return None
    if isinstance(model, Result) and model._interface.shell is None:
        return Bundle(graphs[:1], None)
    owners, read = [] if isinstance(model, Result) else [("", model)], set[str]()
    carried = {k: x for path, result in results for k, x in result._carried(path).items()}
    for path, result in graphs_in(framework, model, duplicates=True):
        interface, state = result._state()
        if (changed := state.get("_changed")) is not None:
            refuse_change(changed)
        if shell := interface.shell:
            owners.append((path, shell.model))
            read.update(joined(path, name) for name in shell.read)
    skeleton = Skeleton(
        type(owners[0][1]).__name__,
        {name: shape for each in owners for name, shape in _shapes(framework, *each)},
        {name: text for each in owners for name, text in _settings(framework, *each, read)},
        {name: array for each in owners for name, array in arrays_of(framework, *each)} | carried,
        tuple(itertools.starmap(_place, results)),
    )
    return Bundle(graphs, skeleton)


def restored(framework: Framework, wrap: Wrapping, bundle: Bundle, into: Any) -> Any:
    """``into`` gives the classes and the settings, and stays as it is."""
    if not isinstance(into, framework.twins.layer) or isinstance(into, Wrapper):
        raise GraphqError(f"into= takes the float model, not this {type(into).__name__}.")
    skeleton = bundle.skeleton
    if skeleton and (difference := next(_differences(framework, skeleton, into), None)):
        raise _misfit(*difference)
    model, kept = refilled(framework, into, skeleton.tensors if skeleton else {})
    layers, graphs = framework.layers(model), []
    for place, graph in zip(skeleton.places if skeleton else [Place()], bundle.graphs, strict=True):
        if place.path not in layers:
            raise _misfit(f"a layer {place.path!r}", "none")
        interface = _interface(framework, layers[place.path], place, graph)
        if skeleton and (carried := interface.call.state):
            arrays = {x.label: skeleton.tensors.get(joined(place.path, x.label)) for x in carried}
            kept.update(map(id, Attributes(framework, layers[place.path], carried).restore(arrays)))
        read = _within(place.path, skeleton.settings if skeleton else ())
        interface = with_shell(interface, layers[place.path], place.stale, kept, read)
        graphs.append((place.path, wrap(layers[place.path], interface, graph)))
    return assembled(framework, model, graphs, kept)


def in_parts(
    framework: Framework, model: Any, graphs: Mapping[str, Compiled], arrays: Mapping[str, Array]
) -> tuple[Bundle, Any]:
    """What ``restored`` needs to put ``graphs`` at their paths in a shell's ``model``.

    ``arrays`` are the other tensors of a state dict, among them the weights that stayed in float.
    """
    weights = {
        id(value): framework.typed(arrays[name], arrays[name].dtype.name)
        for name, value in framework.twins.contents(model)
        if isinstance(value, AbsentWeight) and name in arrays
    }
    model = framework.twins.of(model, weights)
    shapes, places = dict(_shapes(framework, "", model)), tuple(map(Place, graphs))
    skeleton = Skeleton(type(model).__name__, shapes, {}, arrays, places)
    return Bundle(list(graphs.values()), skeleton), model


def _place(path: str, result: Result) -> Place:
    call, shell = result._interface.call, result._interface.shell
    dtypes = tuple(str(dtype).rpartition(".")[2] for dtype in call.result_dtypes)
    stale = shell.stale if shell else ()
    return Place(path, dict(class_names(call.result)), dtypes, stale, call.withheld)


def _interface(framework: Framework, layer: Any, place: Place, model: Compiled) -> Interface:
    signature = model.signature or flat_signature(model.graph)
    parameters, given = parameters_of(framework, layer), dict(signature.arguments)
    pairs = zip(signature.positional, signature.arguments, strict=False)
    args = [given.pop(name) for name, _ in itertools.takewhile(lambda x: x[0] == x[1], pairs)]
    count = len(signature.state)
    inputs, outputs = (x[: len(x) - count] for x in (model.graph.inputs, model.graph.outputs))
    call = Call(
        framework,
        parameters,
        tuple(args),
        given,
        result=in_classes(signature.result, place.classes),
        result_dtypes=place.dtypes or tuple(node.dtype.name for node in outputs),
        updates=signature.updates,
        fills=signature.fills,
        unused=signature.unused,
        state=signature.state,
        withheld=place.withheld,
    )
    try:
        parameters.bind(*args, **given)
        fits = list(call.arguments) == list(signature.arguments) or model.signature is None
    except TypeError:
        fits = False
    if not fits:
        raise _misfit(f"the inputs ({', '.join(signature.arguments)})", f"forward{parameters}")
    return Interface(call, tuple(node.dtype for node in inputs))


def _misfit(theirs: str, ours: str) -> GraphqError:
    return GraphqError(
        f"The file is of a model with {theirs}, but this one has {ours}; give into= a model that "
        "is built like the one that was quantized."
    )


def _differences(framework: Framework, skeleton: Skeleton, into: Any) -> Iterator[tuple[str, str]]:
    """What the file has, and what the model has instead. A subclass will do."""
    if skeleton.name not in (kind.__name__ for kind in type(into).__mro__):
        yield f"the class {skeleton.name}", type(into).__name__
    shapes = dict(_shapes(framework, "", into))
    settings = dict(_settings(framework, "", into, skeleton.settings))
    for name in {**skeleton.shapes, **shapes}:
        if (theirs := skeleton.shapes.get(name)) != (ours := shapes.get(name)):
            yield _weight(name, theirs), _weight(name, ours)
    stale = [joined(place.path, name) for place in skeleton.places for name in place.stale]
    for name, text in skeleton.settings.items():
        is_graphs = any(is_within(name, place.path) for place in skeleton.places)
        if is_graphs and settings.get(name, text) != text and name.partition("[")[0] not in stale:
            yield f"{name}={text}", settings[name]


def _weight(name: str, shape: Sequence[int] | None) -> str:
    return f"no weight {name!r}" if shape is None else f"a weight {name!r} of shape {list(shape)}"


def _layers(framework: Framework, path: str, model: Any) -> Mapping[str, Any]:
    layers = framework.layers(model, path, duplicates=True)
    return {name: x for name, x in layers.items() if not isinstance(x, framework.twins.opaque)}


def _shapes(framework: Framework, path: str, model: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, layer in _layers(framework, path, model).items():
        for key, weight in framework.parameters(layer).items():
            yield joined(name, key), tuple(map(int, weight.shape))


def _within(path: str, names: Iterable[str]) -> list[str]:
    whole = (name.partition("[")[0] for name in names if is_within(name, path))
    return [name.removeprefix(f"{path}.") for name in whole]


def _settings(
    framework: Framework, path: str, model: Any, read: Iterable[str]
) -> Iterator[tuple[str, str]]:
    for name, value in settings_of(framework, model, _within(path, read)):
        if not name.rpartition(".")[2].startswith("_"):
            yield from _texts(joined(path, name), value)
    # A library may rename its own classes, but the framework's say what a layer computes.
    for name, layer in _layers(framework, path, model).items():
        if is_frameworks_own(kind := type(layer)) and kind.__name__ != "Sequential":
            yield joined(name, "class"), kind.__name__
        elif kind.__name__ == "Sequential":
            yield joined(name, "length"), str(len(layer))


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if type(value) in (bool, int, float, str):
        yield name, repr(value if isinstance(value, str | bool) else float(value))
    elif type(value) in (list, tuple, dict) and len(value) <= _LONGEST_SETTING:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _texts(f"{name}[{key!r}]", item)
