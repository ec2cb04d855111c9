"""One model from the graphs of several layers, and of several forms of call."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from graphq.frontends.framework import Framework
from graphq.frontends.methods.result import Result
from graphq.frontends.methods.shell import is_within, joined
from graphq.frontends.traced import with_shell


def assembled(
    framework: Framework, model: Any, graphs: Sequence[tuple[str, Result]], kept: Collection[int]
) -> Any:
    """``model`` with each graph at its path. Of the float weights within those, some are ``kept``.

    A layer has a graph inside another's if some method calls it alone.
    """
    layers, placed = framework.layers(model), dict[str, Result]()
    for path, given in sorted(graphs, key=lambda graph: len(graph[0])):
        interface = given._interface
        wrap: Any = type(given)
        if path in placed:
            placed[path]._add("", wrap(replace(interface, shell=None), given._runner))
            continue
        stale, read = (shell.stale, shell.read) if (shell := interface.shell) else ((), ())
        result = wrap(with_shell(interface, layers[path], stale, kept, read), given._runner)
        if parents := [parent for parent in placed if is_within(path, parent)]:
            placed[parents[-1]]._add(path.removeprefix(f"{parents[-1]}."), result)
        placed[path] = result
    if "" in placed:
        return placed[""]
    outermost = {p: x for p, x in placed.items() if sum(is_within(p, o) for o in placed) == 1}
    return framework.assembled(model, outermost)


def graphs_in(
    framework: Framework, model: Any, path: str = "", duplicates: bool = False
) -> Iterator[tuple[str, Result]]:
    """The inverse of ``assembled``: a layer's graphs come in order, and before those inside it."""
    if isinstance(model, Result):
        yield path, model
        for name, other in model._others:
            yield from graphs_in(framework, other, joined(path, name), duplicates)
        return
    found: list[str] = []
    for name, layer in framework.layers(model, duplicates=duplicates).items():
        if isinstance(layer, Result) and not any(is_within(name, other) for other in found):
            found.append(name)
            yield from graphs_in(framework, layer, joined(path, name), duplicates)
