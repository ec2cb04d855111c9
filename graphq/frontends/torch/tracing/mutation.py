"""In-place operators in an exported program."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from graphq.frontends.torch.converters import CONVERTERS
from graphq.frontends.torch.private import OpOverload, schema, storage_id, tree_leaves


def table_name(target: Any) -> str:
    return str(target.overloadpacket).removeprefix("aten.")


def out_of_place(target: Any) -> Any:
    """The twin of an in-place operator that returns its result, if it has a converter."""
    name = table_name(target).removesuffix("_")
    if name == table_name(target) or name not in CONVERTERS or "." in name:
        return None
    return getattr(getattr(torch.ops.aten, name), schema(target).overload_name or "default", None)


def functional(program: ExportedProgram, fresh: bool) -> ExportedProgram:
    """``program`` with no in-place operator whose effect anything but its own result shows.

    Functionalizing takes longer than exporting did, so it is skipped where it can be. That is seen
    from which example tensors share memory, which only a ``fresh`` export records.
    """
    graphs = [m.graph for m in program.graph_module.modules() if isinstance(m, fx.GraphModule)]
    writing = [graph for graph in graphs if any(map(_writes, graph.nodes))]
    if all(fresh and _are_private(graph) for graph in writing):
        return program
    return program.run_decompositions({})


def _writes(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema(node.target).is_mutable


def _storages(node: fx.Node) -> set[int]:
    leaves = tree_leaves(node.meta.get("val"))
    dense = [x for x in leaves if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    return set(map(storage_id, dense))


def _are_private(graph: fx.Graph) -> bool:
    """Whether no older view of what is overwritten is read afterwards, or outlives the graph."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    views = defaultdict(list)
    for node in order:
        for storage in _storages(node):
            views[storage].append(node)

    def is_seen(view: fx.Node, writer: fx.Node) -> bool:
        outlives = view.op != "call_function"
        return outlives or any(order[reader] > order[writer] for reader in _readers(view))

    def is_private(writer: fx.Node) -> bool:
        if out_of_place(writer.target) is None or not (storages := _storages(writer.args[0])):
            return False
        if _changes_dtype(writer):
            return False
        older = [view for key in storages for view in views[key] if order[view] < order[writer]]
        return not any(is_seen(view, writer) for view in older)

    return all(map(is_private, filter(_writes, order)))


def _changes_dtype(writer: fx.Node) -> bool:
    """Whether it computes in another dtype than that of the tensor which it overwrites."""
    dtype, values = writer.meta["val"].dtype, (x.meta.get("val") for x in writer.all_input_nodes)
    if table_name(writer.target).startswith("logical_"):
        return bool(dtype != torch.bool)
    return any(torch.promote_types(dtype, x.dtype) != dtype for x in values if torch.is_tensor(x))


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not isinstance(user.meta.get("val"), torch.SymInt)]
