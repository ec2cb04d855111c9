"""Patterns and replacements traced from a small torch or Paddle function or module."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphq import frontend
from graphq.errors import GraphqError
from graphq.ir import FLOAT, Array, Dim, Graph, Node, const, ops
from graphq.ir.size import symbol_name
from graphq.patterns.library import SPELLINGS
from graphq.rewrite import Pattern, host, language, require, rewrite
from graphq.rewrite.pattern import Condition, agrees, as_pattern, call, number_of
from graphq.rewrite.sizes import resized, resized_fields


def _frontend(tensors: tuple[Any, ...]) -> frontend.Frontend:
    for name in (name for x in tensors for name in frontend.frameworks_of(x)):
        return frontend.named(name)
    raise GraphqError("Example needs a torch or Paddle tensor for each of the function's inputs.")


class Example:
    """A torch or Paddle function or module, traced on ``tensors``, for either side of a rule.

    ``.pattern`` matches what it computes. Called on nodes, it builds what it computes.
    """

    def __init__(self, function: Any, *tensors: Any) -> None:
        self._frontend, self._tensors = _frontend(tensors), tensors
        self._module = self._frontend.as_layer(function)
        is_module = self._module is function
        signature = inspect.signature(self._module.forward if is_module else function)
        try:
            self._names = list(signature.bind(*tensors).arguments)
        except TypeError as error:
            raise GraphqError(f"Example needs a tensor for each input: {error}.") from None
        if len(self._names) != len(tensors):
            raise GraphqError("Example needs a function with a named parameter for each tensor.")

    @functools.cached_property
    def graph(self) -> Graph:
        """What it traces to."""
        return frontend.trace(self._module, self._tensors).graph

    @functools.cached_property
    def patterns(self) -> tuple[Pattern, ...]:
        """One for each result. Inputs and parameters are captured by name, with ``_`` for a dot."""
        graph, parameters = self._with_telltale_parameters()
        # Frameworks spell some things differently, but the first built-in rules settle on one way.
        settled = rewrite(graph, SPELLINGS).graph
        plain, names = _patterns(rewrite(graph, ()).graph, self._names, parameters)
        tidy, tidy_names = _patterns(settled, self._names, parameters)
        if len(plain) > 1 or names != tidy_names:
            return tidy if names == tidy_names else plain
        return (tidy[0] | plain[0],)

    @property
    def pattern(self) -> Pattern:
        if len(self.patterns) != 1:
            raise GraphqError("This example has several results; write @rule(*example.patterns).")
        return self.patterns[0]

    def __call__(self, *operands: Node | Array) -> Any:
        """Its result on these operands, or a tuple of its results."""
        nodes = [x if isinstance(x, Node) else const(x) for x in operands]
        if len(nodes) != len(self._names):
            raise GraphqError(f"The example takes ({', '.join(self._names)}), not {len(nodes)}.")
        results = _inlined(self.graph, nodes)
        return results[0] if len(results) == 1 else results

    def _with_telltale_parameters(self) -> tuple[Graph, dict[bytes, str]]:
        """A graph whose parameters have random values, by which its constants can be named."""
        if not list(self._module.parameters()):
            return self.graph, {}
        module, random, names = copy.deepcopy(self._module), np.random.default_rng(0), {}
        for name, parameter in module.named_parameters():
            values = random.uniform(0.5, 1.5, tuple(parameter.shape)).astype(FLOAT)
            self._frontend.assign(parameter, values)
            names[_contents(values)] = name.replace(".", "_")
        return frontend.trace(module, self._tensors).graph, names


def _contents(values: Array) -> bytes:
    """The same for a parameter that is reshaped or transposed."""
    return np.sort(values, axis=None).tobytes()


def _patterns(
    graph: Graph, inputs: list[str], parameters: Mapping[bytes, str]
) -> tuple[tuple[Pattern, ...], set[str]]:
    """A pattern for each output, and the names of the parameters that they capture."""
    done = {node: getattr(language.value, x) for node, x in zip(graph.inputs, inputs, strict=True)}
    names: dict[Node, str] = {}
    for node in graph.nodes:
        if node.is_const and _contents(node.value) in parameters:
            names[node] = parameters[_contents(node.value)]
        elif node.op is ops.batch_norm:
            for operand, role in zip(node.inputs[1:], ("scale", "shift"), strict=True):
                if operand.is_const:
                    names[operand] = f"{node.layer.replace('.', '_')}_{role}".lstrip("_")
    for node in graph.nodes:
        if node in names:
            done[node] = getattr(language.const, names[node])
        elif node not in done:
            done[node] = _literal(node) if node.is_const else _like(node, done)
    return tuple(done[node] for node in graph.outputs), set(names.values())


def _literal(node: Node) -> Pattern:
    values = node.value
    if values.size == 1:
        return as_pattern(values.item())
    if not values.any():  # a missing bias, at any width
        return language.const._.where(lambda found: not found.any(), "be all zero")
    return language.const._.where(
        lambda found: found.shape == values.shape and np.allclose(found, values, 1e-5, 0),
        "equal the example's constant",
    )


def _like(model: Node, done: Mapping[Node, Pattern]) -> Pattern:
    operands = [done[operand] for operand in model.inputs]
    if model.op is ops.host:
        return host(model.attrs["call"].name, *operands, **model.attrs["call"].attrs).operands[0]
    if model.op is ops.item:
        return call("item", operands, {"index": model.attrs["index"]})
    if not operands:
        raise GraphqError(
            f"An example cannot be a pattern if it makes a tensor from a size ({model.op.name}); "
            "take that tensor as an input instead."
        )
    if model.op.elementwise:
        return _arithmetic(model, operands) or call(model.op.name, operands, dict(model.attrs))
    pattern = call(model.op.name, operands)
    conditions = tuple(_same_attribute(model, key) for key in model.attrs)
    pattern = replace(pattern, conditions=conditions)
    return pattern.where(rank=model.rank) if model.attrs else pattern


def _arithmetic(model: Node, operands: list[Pattern]) -> Pattern | None:
    """In the operators that match either framework's form of the arithmetic, if there are two."""
    name = model.op.name
    if name in ("power", "neg"):
        return operands[0] ** model.attrs["exponent"] if name == "power" else -operands[0]
    literals = [i for i, operand in enumerate(operands) if operand.read is number_of]
    if len(literals) != 1 or len(operands) != 2:
        return None
    (at,) = literals
    number, other = model.inputs[at].value.item(), operands[1 - at]
    spellings: dict[tuple[str, bool], Callable[[], Pattern]] = {
        ("add", number < 0): lambda: other - -number,
        ("sub", True): lambda: other - number if at else number - other,
        ("mul", 0 < abs(number) <= 1): lambda: -other if number == -1 else other / (1 / number),
        ("div", at == 1): lambda: other / number,
    }
    return spellings[name, True]() if (name, True) in spellings else None


def _same_attribute(model: Node, key: str) -> Condition:
    """Sizes in the attribute are read as those of the operands, whatever they are called."""

    def holds(node: Node) -> bool:
        sizes: dict[str, Dim] = {}
        for ours, theirs in zip(model.inputs, node.inputs, strict=True):
            for size, actual in zip(ours.shape, theirs.shape, strict=False):
                sizes.setdefault(symbol_name(size) or "", actual)
        wanted = resized(model.attrs[key], sizes)
        return node.attrs[key] is None if wanted is None else agrees(wanted, node.attrs[key])

    return Condition(
        f"have {key}={model.attrs[key]}, as in the example",
        holds,
        lambda node: f"it has {key}={node.attrs[key]}",
    )


def _inlined(graph: Graph, operands: list[Node]) -> tuple[Node, ...]:
    """``graph`` on other operands, with the conditions under which it was traced."""
    elementwise = all(
        node.op.elementwise or node.op.name in ("const", "input") for node in graph.nodes
    )
    sizes: dict[str, Dim] = {}
    for given, actual in zip(graph.inputs, operands, strict=True):
        misfit = f"the example was traced for {given.type}, which does not cover {actual.type}"
        require(given.dtype == actual.dtype and (elementwise or given.rank == actual.rank), misfit)
        for size, found in zip(reversed(given.shape), reversed(actual.shape), strict=False):
            wanted = sizes.setdefault(name, found) if (name := symbol_name(size)) else size
            require(wanted == found or (elementwise and (name or size == 1)), misfit)
    done = dict(zip(graph.inputs, operands, strict=True))
    for node in graph.nodes:
        if node not in done:
            attrs = resized_fields(node, sizes)["attrs"]
            done[node] = node.op(*(done[operand] for operand in node.inputs), **attrs)
    guards = resized(graph.guards, sizes)
    for guard in guards:
        require(guard.could_hold(), f"the example was traced for sizes at which {guard}")
    kept = tuple(guard for guard in guards if not isinstance(guard.left - guard.right, int))
    results = (done[node] for node in graph.outputs)
    return tuple(replace(node, guards=node.guards + kept) if kept else node for node in results)
