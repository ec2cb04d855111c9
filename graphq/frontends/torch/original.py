"""What torch adds to an ``Original``: exported programs, and the precision of its float types."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import nn
from torch.export import ExportedProgram

from graphq.check.original import Original, seeding
from graphq.frontends.calls import Call
from graphq.frontends.framework import Format
from graphq.frontends.original import TF32, of_stateless
from graphq.frontends.torch.private import tree_leaves
from graphq.frontends.torch.tracing.programs import is_user_tensor
from graphq.ir import Array, Graph
from graphq.isolation import quiet


def of_program(program: ExportedProgram, call: Call, graph: Graph, arrays: list[Array]) -> Original:
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    examples = [x.meta["val"] for x, spec in zip(nodes, specs, strict=True) if is_user_tensor(spec)]
    call = replace(call, formats=tuple(Format(x.dtype, x.device) for x in examples))

    @functools.cache
    def module() -> nn.Module:
        with quiet():
            return call.framework.twin(program.module())

    pinned = seeding(graph, call.framework.seeded)
    original = of_stateless("the program", module, call, arrays, pinned)
    return replace(original, precision=precision_of(program))


def precision_of(program: ExportedProgram) -> float:
    graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
    values = tree_leaves([node.meta.get("val") for graph in graphs for node in graph.nodes])
    return coarsest({Format(x.dtype, x.device) for x in values if torch.is_tensor(x)})


def coarsest(formats: Iterable[Format]) -> float:
    """The widest spacing among the floats."""
    floats = [x for x in formats if x.dtype.is_floating_point]
    spacings = [torch.finfo(x.dtype).eps for x in floats]
    spacings += [TF32 for x in floats if x.device.type != "cpu"]
    return float(max(spacings, default=0))
