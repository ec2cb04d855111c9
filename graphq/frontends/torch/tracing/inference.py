"""A program that was exported in train mode, as it would run at inference."""

from __future__ import annotations

import copy
import re
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from graphq.errors import GraphqError
from graphq.frontends.torch.private import OpOverload, schema, set_graph_module

_AT_INFERENCE = {"train": False, "training": False, "use_input_stats": False, "dropout_p": 0.0}
_DROPPING_LAYERS = re.compile("Dropout|DropPath|DropBlock|StochasticDepth|RReLU")


def at_inference(program: ExportedProgram) -> ExportedProgram:
    """``program`` with no dropout, and with norms that use their running statistics.

    The result shares its weights with ``program``, which stays as it is.
    """
    if not any(map(_settings, _nodes(program))):
        _check_no_dropping(program, trained=False)
        return program
    result = copy.copy(program)
    set_graph_module(result, copy.deepcopy(program.graph_module))
    buffers = program.graph_signature.inputs_to_buffers
    counters = {name for name, path in buffers.items() if path.endswith("num_batches_tracked")}
    for old, node in zip(_nodes(program), _nodes(result), strict=True):
        node.name = old.name  # copying renames `input`, and the signature refers to it
        for name, value in _settings(node).items():
            if name in node.kwargs:
                node.update_kwarg(name, value)
            else:
                node.update_arg(list(_arguments(node)).index(name), value)
        if node.target is torch.ops.aten.add_.Tensor and node.args[0].name in counters:
            node.replace_all_uses_with(node.args[0])
            node.graph.erase_node(node)
    for module in _modules(result):
        module.recompile()
    _check_no_dropping(result, trained=True)
    return result


def _modules(program: ExportedProgram) -> list[fx.GraphModule]:
    return [m for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]


def _nodes(program: ExportedProgram) -> list[fx.Node]:
    return [node for module in _modules(program) for node in module.graph.nodes]


def _arguments(node: fx.Node) -> dict[str, Any]:
    """What one of ATen's operators is given, by name."""
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return {}
    names = (argument.name for argument in schema(node.target).arguments)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def _settings(node: fx.Node) -> dict[str, Any]:
    """The arguments of ``node`` that are different at inference."""
    given = _arguments(node)
    if "momentum" in given and given.get("running_mean") is None:
        return {}  # a norm that keeps no statistics always uses the input's
    return {k: v for k, v in _AT_INFERENCE.items() if k in given and given[k] != v}


def _check_no_dropping(program: ExportedProgram, trained: bool) -> None:
    """Stochastic depth, and dropout once it is decomposed, have no switch to turn off."""
    for node in _nodes(program):
        draws = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if not draws or _has_switch(node):
            continue
        layers = [str(kind) for _, kind in node.meta.get("nn_module_stack", {}).values()]
        if trained or any(map(_DROPPING_LAYERS.search, layers[-1:])):
            raise GraphqError(
                f"This ExportedProgram was exported in train mode, and draws random numbers in "
                f"{node.target}; call eval() on the model and export it again."
            )


def _has_switch(node: fx.Node) -> bool:
    return any(argument.name in _AT_INFERENCE for argument in schema(node.target).arguments)
