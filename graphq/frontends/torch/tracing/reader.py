"""The operators of an fx graph as nodes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from graphq.check.original import Hosted
from graphq.errors import GraphqError
from graphq.frontends.torch import private
from graphq.frontends.torch.converters import CONVERTERS
from graphq.frontends.torch.converters.selection import FINDS_A_SIZE
from graphq.frontends.torch.host import host_call
from graphq.frontends.torch.private import OpOverload, tree_leaves, tree_map_only
from graphq.frontends.torch.tensors import to_array
from graphq.frontends.torch.tracing import control
from graphq.frontends.torch.tracing.mutation import out_of_place, table_name
from graphq.frontends.torch.tracing.parameters import ParameterPaths, tensors_in
from graphq.frontends.torch.tracing.sizes import Inexpressible, Sizes
from graphq.frontends.torch.tracing.symbolic import STANDS_FOR
from graphq.ir import Guard, Node, Origin, Size, TensorType, ancestors, const, located, ops
from graphq.ir.flow import Nesting
from graphq.ir.graph import all_located

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# How many arguments come before the body, in the operators that only set a mode around it.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


class Reader:
    """Walks fx graphs. A value is a node, a size, a tensor that no input affects, or plain."""

    def __init__(self, sizes: Sizes, root: str, prefix: str, hosted: Hosted) -> None:
        self.sizes, self.hosted = sizes, hosted
        self.root, self.prefix = root, prefix
        self.guards: list[Guard] = []
        self.nesting = Nesting()
        self.built: set[Node] = set()
        self.constants: dict[int, tuple[torch.Tensor, Node]] = {}
        self.owners: Mapping[str, str] = {}
        self.parameters = ParameterPaths(())

    def run(self, module: fx.GraphModule, arguments: Sequence[Any], wanted: Any = None) -> Any:
        """The results of ``module``, or the values of the fx nodes in ``wanted``."""
        graph = module.graph
        wanted = graph.output_node().args[0] if wanted is None else wanted
        values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        needed = needed_by(wanted)
        for node in graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function" and node in needed:
                try:
                    values[node] = self._value(node, values)
                except Inexpressible as error:
                    error.trace = error.trace or node.meta.get("stack_trace") or ""
                    raise
        return fx.map_arg(wanted, values.__getitem__)

    def node(self, tensor: torch.Tensor) -> Node:
        """One constant for each tensor, however many ops read it."""
        if id(tensor) not in self.constants:
            dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
            small = dense[tuple(slice(None if step else 1) for step in dense.stride())]
            if small.dtype == torch.bool and small.numel() and small.all():
                small = torch.tensor(True)  # a mask that hides nothing
            array = np.array(to_array(small), order="C")
            array.flags.writeable = False
            node = const(array, array.dtype)
            if small.shape != tensor.shape:
                node = ops.expand(node, shape=tuple(tensor.shape))
            node = located(node, (), Origin(parameters=self.parameters.of(tensor)))
            self.built.update(ancestors([node]))
            self.constants[id(tensor)] = tensor, node
        return self.constants[id(tensor)][1]

    def users_path(self, path: str) -> str:
        """A path in the program, as it is in the user's whole model."""
        return f"{self.prefix}.{path.removeprefix(self.root).lstrip('.')}".strip(".")

    def _value(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        example, target = node.meta.get("val"), STANDS_FOR.get(node.target, node.target)
        if isinstance(example, _SYMBOLIC):
            return self.sizes.scalar(example)
        if isinstance(example, int | float):
            return example
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if target is operator.getitem:
            return args[0][args[1]]
        if (skipped := _REGIONS.get(getattr(target, "__name__", ""))) is not None:
            return self.run(args[skipped], args[skipped + 1 :])
        if not isinstance(target, OpOverload):
            if read := control.READERS.get(getattr(target, "__name__", "")):
                return self._flow(node, read, args)
            raise Inexpressible(f"it uses {target}, which holds a graph of its own")
        if private.schema(target).is_mutable:
            target = out_of_place(target)
        if _is_foldable(target, (args, kwargs)):
            result = target(*args, **kwargs)
            result = result.to(example.dtype) if isinstance(example, torch.Tensor) else result
            self.parameters.derive((args, kwargs), result)
            return result
        # A converter may make a constant anew, so the ops that it gives have the paths too.
        origin = Origin(self._layer(node), parameters=self.parameters.of((args, kwargs)))
        args, kwargs = tree_map_only(torch.Tensor, self.node, (args, dict(kwargs)))
        results = self._converted(node, target, args, kwargs) or self._host(
            node, target, args, kwargs
        )
        placed = iter(all_located([result for result in results if result], self.built, origin))
        results = [result and next(placed) for result in results]
        self.built.update(ancestors([result for result in results if result], stop=self.built))
        if table_name(target) == "squeeze":
            self._guard_squeeze(node, *args)
        return results[0] if isinstance(example, torch.Tensor) else results

    def _flow(self, node: fx.Node, read: Callable[..., list[Node]], args: Any) -> list[Node]:
        outer, layer = self.owners, self._layer(node)
        self.owners = control.owners_inside(node, args, outer)
        try:
            results = read(self, layer, *args)
        finally:
            self.owners = outer
        for result, tensor in zip(results, tensors_in(node.meta["val"]), strict=True):
            self.sizes.declare_results([tensor], result.shape)
        self.built.update(ancestors(results, stop=self.built))
        return results

    def _converted(self, node: fx.Node, target: Any, args: Any, kwargs: Any) -> list[Any]:
        """The converter's results, or nothing where they would not be what torch gives."""
        converter, example = CONVERTERS.get(table_name(target)), node.meta["val"]
        if converter is None or self.hosted(table_name(target), self._layer(node)):
            return []
        if table_name(target) == "graphq.count_to":
            self.sizes.declare_results([example])
        if table_name(target) in FINDS_A_SIZE:
            self.sizes.declare_results(tensors_in(example))
        try:
            types = [self.sizes.type_of(tensor) for tensor in tensors_in(example)]
            operands = [x for x in tree_leaves(args) if isinstance(x, Node)]
            if not all(map(_is_native, [*types, *(x.type for x in operands)])):
                return []
            out = types[0] if isinstance(example, torch.Tensor) else tuple(types)
            given = converter(out, *args, **kwargs)
        except (GraphqError, TypeError):  # the latter is an overload that it does not take
            return []
        results = list(given) if isinstance(given, list | tuple) else [given]
        results += [None] * (len(types) - len(results))
        used = [0] if isinstance(example, torch.Tensor) else _used_results(node)
        return results if all(self._fits(results[i], types[i]) for i in used) else []

    def _fits(self, result: Node | None, expected: TensorType) -> bool:
        if result is None or (result.dtype, result.rank) != (expected.dtype, expected.rank):
            return False
        return all(map(self.sizes.agree, result.shape, expected.shape))

    def _host(self, node: fx.Node, target: Any, args: Any, kwargs: Any) -> list[Any]:
        examples = tree_leaves(node.meta["val"])
        tensors = tensors_in(examples)
        if any(x is not None and not isinstance(x, torch.Tensor) for x in examples):
            raise Inexpressible(f"it uses the Python value that {target} returns")
        if "as_strided" in str(target) and not _is_dense(node.args[0].meta["val"]):
            raise Inexpressible("it calls as_strided on a view")
        self.sizes.declare_results(tensors)
        call, operands = host_call(target, args, kwargs)
        types = [self.sizes.type_of(tensor) for tensor in tensors]
        results = ops.host_results(call, self.nesting.pinned(operands), types, self._layer(node))
        self.built.update(ancestors(results, stop=self.built))
        return [None if x is None else results.pop(0) for x in examples]

    def _guard_squeeze(self, node: fx.Node, x: Node, dims: Any = None) -> None:
        """An axis that squeeze kept in the example would vanish at size 1."""
        dims = range(x.rank) if dims is None else [dims] if isinstance(dims, int) else dims
        why = (
            "The model calls squeeze() on an axis that was longer than 1 when it was traced; name "
            "only the axes to drop, or use flatten"
        )
        sizes = [size for dim in dims if x.rank and isinstance(size := x.shape[dim], Size)]
        self.guards += [Guard(size, "!=", 1, why) for size in sizes]

    def _layer(self, node: fx.Node) -> str:
        """A module without submodule calls, as export makes, still has its parameters' paths."""
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        owners = [self.owners[x.name] for x in node.all_input_nodes if x.name in self.owners]
        found = map(self.users_path, [*paths[-1:], *owners])
        return next((path for path in found if path != self.prefix), self.prefix)


def needed_by(results: Any) -> set[fx.Node]:
    """The fx nodes that ``results`` depend on. A symbolic number needs none: it has a formula."""
    stack = [leaf for leaf in tree_leaves(results) if isinstance(leaf, fx.Node)]
    needed = set(stack)
    while stack:
        node = stack.pop()
        symbolic = isinstance(node.meta.get("val"), _SYMBOLIC)
        # A size that depends on values is known only once the op that finds it has run.
        if not symbolic or any(str(s)[0] == "u" for s in node.meta["val"].node.expr.free_symbols):
            fresh = set(node.all_input_nodes) - needed
            needed |= fresh
            stack += fresh
    return needed


def _used_results(node: fx.Node) -> list[int]:
    return [user.args[1] for user in node.users if user.users]


def _is_native(type: TensorType) -> bool:
    return type.dtype.kind != "c"


def _is_dense(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_contiguous() and tensor.storage_offset() == 0)


def _is_foldable(target: Any, arguments: Any) -> bool:
    """Work on constants is done now, by torch: reparametrised weights need no converters."""
    if any(isinstance(leaf, Node | Size) for leaf in tree_leaves(arguments)):
        return False
    name = table_name(target)
    random = torch.Tag.nondeterministic_seeded in target.tags
    # A quantized weight must keep its scales.
    return not random and not ("quantize" in name and name in CONVERTERS)
