"""In-place operators in an exported program."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils._pytree import tree_leaves

from graphq.frameworks.torch.aten import CONVERTERS


def table_name(target: Any) -> str:
    return str(target.overloadpacket).removeprefix("aten.")


def out_of_place(target: Any) -> Any:
    """The twin of an in-place operator that returns its result, if it has a converter."""
    name = table_name(target).removesuffix("_")
    if name == table_name(target) or name not in CONVERTERS or "." in name:
        return None
    return getattr(getattr(torch.ops.aten, name), target._overloadname, None)


def functional(program: ExportedProgram, fresh: bool) -> ExportedProgram:
    """``program`` with no in-place operator whose effect anything but its own result shows.

    Functionalizing takes longer than exporting did, so it is skipped where it can be. That is seen
    from which example tensors share memory, which only a ``fresh`` export records.
    """
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
    writers = [node for graph in graphs for node in graph.nodes if _writes(node)]
    if not writers or (fresh and _are_private(writers, program)):
        return program
    return program.run_decompositions({})


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _storages(node: fx.Node) -> set[int]:
    leaves = tree_leaves(node.meta.get("val"))
    dense = [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    return {tensor.untyped_storage()._cdata for tensor in dense}


def _are_private(writers: list[fx.Node], program: ExportedProgram) -> bool:
    """Whether no older view of what each one overwrites is read afterwards."""
    order = {node: position for position, node in enumerate(program.graph.nodes)}
    views = defaultdict(list)
    for node in order:
        for storage in _storages(node):
            views[storage].append(node)
    specs = program.graph_signature.input_specs
    state = {spec.arg.name for spec in specs if spec.kind != InputKind.USER_INPUT}

    def is_private(writer: fx.Node) -> bool:
        if writer not in order or out_of_place(writer.target) is None:
            return False
        shared = [view for storage in _storages(writer.args[0]) for view in views[storage]]
        return not any(
            view.name in state or any(order[user] > order[writer] for user in _readers(view))
            for view in shared
            if order[view] < order[writer]
        )

    return all(map(is_private, writers))


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not isinstance(user.meta.get("val"), torch.SymInt)]
