"""An exported program as a graph: its inputs, state, outputs and conditions on sizes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.export.graph_signature import TensorArgument

from graphq.check.original import Hosted, nothing_hosted
from graphq.frontends.calls import output_names
from graphq.frontends.torch import private
from graphq.frontends.torch.tracing.exporting import Exported
from graphq.frontends.torch.tracing.parameters import ParameterPaths
from graphq.frontends.torch.tracing.reader import Reader, needed_by
from graphq.frontends.torch.tracing.sizes import Inexpressible, Sizes, expression, is_shortcut
from graphq.ir import Graph, Guard, Node, ops


def to_graph(
    exported: Exported,
    names: Sequence[str],
    shapes: Sequence[Any],
    root: str,
    prefix: str,
    hosted: Hosted = nothing_hosted,
) -> Graph:
    """``shapes`` are the example's. Layer paths lose ``root`` and gain ``prefix``."""
    program, sizes = exported.program, Sizes()
    reader = Reader(sizes, root, prefix, hosted)
    specs = program.graph_signature.input_specs
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    given = [x for x, spec in zip(examples, specs, strict=True) if is_user_tensor(spec)]
    sizes.declare_inputs(given, shapes)
    inputs = [ops.input_(name=n, type=sizes.type_of(x)) for n, x in zip(names, given, strict=True)]
    reader.built.update(inputs)
    sizes.assume(_export_guards(given) if sizes.dims else ())
    reader.owners = {s.arg.name: s.target.rpartition(".")[0] for s in specs if s.target}
    state, remaining = {**program.state_dict, **program.constants}, iter(inputs)
    held = (spec.target for spec in specs if spec.kind.name in ("PARAMETER", "BUFFER"))
    reader.parameters = ParameterPaths((reader.users_path(path), state[path]) for path in held)
    arguments = [
        next(remaining) if is_user_tensor(spec) else state[spec.target] if spec.target else example
        for spec, example in zip(specs, examples, strict=True)
    ]
    results = user_results(program)
    _check_stateless(program, results)
    values = reader.run(program.graph_module, arguments, results)
    outputs = [x if isinstance(x, Node) else reader.node(x) for x in values]
    guards = [*sizes.declared, *_guards(exported, given, sizes), *reader.guards]
    if broken := [guard for guard in guards if not sizes.holds(guard)]:
        raise Inexpressible(f"the example does not meet the condition {broken[0]}")
    distinct = {str(guard): guard for guard in reversed(guards)}
    paths = output_names(exported.result, [names[index] for index in updates(program)])
    return Graph(tuple(inputs), tuple(outputs), tuple(reversed(distinct.values())), paths)


def is_user_tensor(spec: Any) -> bool:
    return spec.kind.name.startswith("USER") and isinstance(spec.arg, TensorArgument)


def user_results(program: torch.export.ExportedProgram) -> list[fx.Node]:
    """The tensors that it returns, then the new values of the inputs that it overwrites."""
    nodes, specs = program.graph.output_node().args[0], program.graph_signature.output_specs
    return [
        node
        for kind in ("USER_OUTPUT", "USER_INPUT_MUTATION")
        for node, spec in zip(nodes, specs, strict=True)
        if is_user_tensor(spec) and spec.kind.name == kind
    ]


def updates(program: torch.export.ExportedProgram) -> tuple[int, ...]:
    """The inputs that it overwrites."""
    signature = program.graph_signature
    names = [spec.arg.name for spec in signature.input_specs if is_user_tensor(spec)]
    return tuple(map(names.index, signature.user_inputs_to_mutate.values()))


def _check_stateless(program: torch.export.ExportedProgram, results: Sequence[fx.Node]) -> None:
    signature = program.graph_signature
    changed = {spec.target for spec in signature.output_specs if "MUTATION" in spec.kind.name}
    read = {node.name for node in needed_by(results)}
    for spec in signature.input_specs:
        if spec.target and spec.target in changed and spec.arg.name in read:
            raise Inexpressible(
                f"each call changes its {spec.target.rpartition('.')[2]!r}, which the result "
                "depends on (if this is an exported program, export it in eval mode)"
            )


def _guards(exported: Exported, inputs: Sequence[torch.Tensor], sizes: Sizes) -> Iterator[Guard]:
    """The conditions under which the traced path is the one that the model takes."""
    if not sizes.dims:
        return
    environment = private.shape_environment(inputs[0])
    retrace = "give this input as the example"
    for condition, line in exported.branches or ():
        why = f"The model branches on a size at {line}; to take the other way, {retrace}"
        yield from sizes.guards(environment.replace(condition), why)
    why = f"The model was traced for other input sizes; if this one is valid, {retrace}"
    for condition in _export_guards(inputs):
        if not is_shortcut(condition):
            yield from sizes.guards(condition, why)
    if exported.branches is None:
        for size, limits in exported.program.range_constraints.items():
            if size.free_symbols <= {s for x in inputs for s in _symbols(x)}:
                # Export reports a lower limit of 2 for any size, but accepts 0 and 1.
                if limits.lower > 2:
                    yield from sizes.guards(size >= limits.lower, why)
                if limits.upper.is_Integer:
                    yield from sizes.guards(size <= limits.upper, why)


def _export_guards(inputs: Sequence[torch.Tensor]) -> list[sympy.Basic]:
    environment = private.shape_environment(inputs[0])
    return [environment.replace(guard.expr) for guard in environment.guards]


def _symbols(tensor: torch.Tensor) -> set[sympy.Symbol]:
    return {symbol for size in tensor.shape for symbol in expression(size).free_symbols}
