"""TorchScript modules as Python ones that step through their code, which export can follow."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from graphq.frontends.torch import private
from graphq.frontends.torch.tracing.sizes import Inexpressible
from graphq.frontends.torch.tracing.symbolic import BY_NAME


def _divided(a: Any, b: Any, rounding: str | None = None) -> Any:
    return a // b if rounding else a / b  # these are sizes, so not negative


# TorchScript knows a dtype by its place here.
_DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64, torch.complex32, torch.complex64),
    *(torch.complex128, torch.bool, torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
)
_OPERATORS = ("mul", "neg", "eq", "ne", "lt", "le", "gt", "ge", "pow", "floordiv")
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(operator, name) for name in ("__and__", "__or__")},
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "div": _divided,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,
    "Int": torch.sym_int,
    "Float": torch.sym_float,
    "Bool": lambda a: a != 0,
    "ScalarImplicit": lambda a: a,
    "min": lambda *a: torch.sym_min(*a) if a[1:] else min(*a),
    "max": lambda *a: torch.sym_max(*a) if a[1:] else max(*a),
}
_ON_ANYTHING: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("unchecked_cast", "NumToTensor", "data"), lambda x: x),
    **dict.fromkeys(("warn", "Uninitialized"), lambda *_: None),
    **dict.fromkeys(("__getitem__", "TupleIndex"), operator.getitem),
    "ListConstruct": lambda *items: list(items),
    "DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "len": lambda x: x.shape[0] if torch.is_tensor(x) else len(x),
    "dim": torch.Tensor.dim,
    "numel": lambda x: math.prod(x.shape),
    **{name: operator.attrgetter(name) for name in ("device", "layout", "is_nested")},
    "dtype": lambda x: _DTYPES.index(x.dtype),
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "__not__": torch.sym_not,
    "__range_length": lambda low, high, step: torch.sym_max(-((low - high) // step), 0),
    "__derive_index": lambda index, start, step: start + index * step,
    "format": lambda text, *_: text,
}
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("list", "keys"), list),
    "append": lambda items, item: items.append(item) or items,
    "extend": list.extend,
    "_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "values": lambda mapping: list(mapping.values()),
    "items": lambda mapping: list(mapping.items()),
    "__contains__": operator.contains,
    "add": operator.add,
    "add_": operator.iadd,
    "eq": operator.eq,
    "ne": operator.ne,
}
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class _Block:
    """Read before export starts, when a constant tensor can still be asked for its number."""

    inputs: Sequence[int]
    steps: Sequence[tuple[Any, list[int], list[int], list[_Block]]]
    outputs: Sequence[int]


def _read(block: Any, constants: dict[int, Any], numbers: dict[int, Any]) -> _Block:
    def ids(values: Any) -> list[int]:
        return [value.unique() for value in values]

    steps = []
    for node in block.nodes():
        if node.kind() != "prim::Constant":
            inner = [_read(each, constants, numbers) for each in node.blocks()]
            steps.append((node, ids(node.inputs()), ids(node.outputs()), inner))
        elif node.output().uses():
            constants[node.output().unique()] = value = node.output().toIValue()
            if torch.is_tensor(value) and not value.ndim:
                numbers[id(value)] = value.item()
    return _Block(ids(block.inputs()), steps, ids(block.outputs()))


class _Method:
    def __init__(self, method: Any) -> None:
        self.graph, self.parameters = method.inlined_graph, method.schema.arguments[1:]
        self.constants: dict[int, Any] = {}
        self.numbers: dict[int, Any] = {}
        self.body = _read(self.graph, self.constants, self.numbers)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        rest = (kwargs.get(x.name, x.default_value) for x in self.parameters[len(args) :])
        # The code may append to a constant list.
        values = {k: [*x] if isinstance(x, list) else x for k, x in self.constants.items()}
        return self._run(self.body, [module, *args, *rest], values, {})[0]

    def _run(
        self, block: _Block, given: Sequence[Any], values: dict[int, Any], owners: dict[int, Any]
    ) -> list[Any]:
        values.update(zip(block.inputs, given, strict=True))
        for node, inputs, outputs, blocks in block.steps:
            args, name = [values[index] for index in inputs], node.kind().partition("::")[2]
            if name == "If":
                results = self._run(blocks[0 if args[0] else 1], (), values, owners)
            elif name == "Loop":
                (most, goes_on, *results), count = args, 0
                while goes_on and count < most:
                    goes_on, *results = self._run(blocks[0], [count, *results], values, owners)
                    count += 1
            elif name == "GetAttr":
                results = [value := getattr(args[0], node.s("name"))]
                if torch.is_tensor(value) and isinstance(args[0], nn.Module):
                    owners[id(value)] = args[0]
            else:
                # Going through a weight's own layer gives the op that layer's name.
                step = partial(self._step, node, name, args)
                leaves = private.tree_leaves(args)
                owner = next((owners[id(x)] for x in leaves if id(x) in owners), None)
                result = step() if owner is None else owner(_Step(step))
                is_one = len(outputs) == 1 and not name.endswith(("Unpack", "Chunk"))
                results = [result] if is_one else result if outputs else []
            values.update(zip(outputs, results, strict=True))
        return [values[index] for index in block.outputs]

    def _step(self, node: Any, name: str, args: list[Any]) -> Any:
        if name in ("ListUnpack", "TupleUnpack"):
            return args[0]
        if name == "TupleConstruct":
            return tuple(args)
        if name in _ON_ANYTHING:
            return _ON_ANYTHING[name](*args)
        if name in _ON_CONTAINERS and isinstance(args[0], list | tuple | dict | str):
            return _ON_CONTAINERS[name](*args)
        numbers = [self.numbers.get(id(x), x) for x in args]
        if name in _ON_NUMBERS and all(isinstance(x, (*_NUMBERS, str | None)) for x in numbers):
            return _ON_NUMBERS[name](*numbers)
        if name == "RaiseException":
            raise Inexpressible(f"its TorchScript code raises an error: {args[0]}")
        if node.schema() == "(no schema)" or name == "SetAttr":
            raise Inexpressible(f"its TorchScript code uses {node.kind()}")
        return _operator(node, name, args)


def _operator(node: Any, name: str, args: list[Any]) -> Any:
    schema = private.parse_schema(node.schema())
    positional, named = [], {}
    for parameter, x in zip(schema.arguments, args, strict=True):
        if str(parameter.type) == "Tensor" and isinstance(x, _NUMBERS):  # a traced size
            x = torch.full((), x)
        if parameter.name == "dtype" and isinstance(x, int):
            x = _DTYPES[x]
        if parameter.kwarg_only:
            named[parameter.name] = x
        else:
            positional.append(x)
    packet = getattr(getattr(torch.ops, node.kind().partition("::")[0]), name)
    overload = getattr(packet, schema.overload_name or "default")
    return BY_NAME.get(overload.name(), overload)(*positional, **named)


class _Step:
    def __init__(self, run: Callable[[], Any]) -> None:
        self.run = run


class _Interpreted(nn.Module):
    """It has the weights and the children of ``script``, and asks that for anything else."""

    def __init__(self, script: Any, is_outermost: bool) -> None:
        super().__init__()
        for name, weight in script.named_parameters(recurse=False):  # a copy's are bare tensors
            vars(self)[private.PARAMETERS][name] = nn.Parameter(weight, requires_grad=False)
        vars(self)[private.BUFFERS].update(script.named_buffers(recurse=False))
        for name, child in private.script_children(script):
            vars(self)[private.CHILDREN][name] = _Interpreted(child, False)
        methods = private.script_methods(script) if is_outermost else {}
        read = {name: partial(_Method(method), self) for name, method in methods.items()}
        self.training = False
        self.find: Callable[[str], Any] = lambda name: (
            read[name] if name in read else getattr(script, name)
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if "find" not in vars(self) or name.startswith("__"):
                raise
        return self.find(name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], _Step):
            return args[0].run()
        return self.find("forward")(*args, **kwargs)


def interpreted(twin: nn.Module) -> nn.Module:
    """``twin``, with Python modules in the place of its TorchScript ones."""
    if isinstance(twin, torch.jit.ScriptModule):
        return _Interpreted(twin, True)
    children = vars(twin)[private.CHILDREN]
    children.update({name: interpreted(x) for name, x in children.items() if x is not None})
    return twin
