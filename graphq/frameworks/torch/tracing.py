"""From a user's model and example to a graph, with as many sizes free as the model allows."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils._pytree import tree_unflatten

from graphq.errors import GraphqError
from graphq.frameworks import Engine, Untraceable
from graphq.frameworks.signature import Slot
from graphq.frameworks.torch.calls import (
    Call,
    arguments_of,
    as_tensors,
    binds,
    filled,
    is_plain,
    parameters_of,
    split,
)
from graphq.frameworks.torch.emit import FloatModule
from graphq.frameworks.torch.exporting import ROOT, Exported, borrowed, export, users_line
from graphq.frameworks.torch.module import Interface, QuantizedModule, wrap
from graphq.frameworks.torch.mutation import functional
from graphq.frameworks.torch.programs import is_user_tensor, to_graph, user_results
from graphq.frameworks.torch.sizes import Inexpressible
from graphq.frameworks.torch.tensors import described
from graphq.ir import Array, Graph
from graphq.ir.binding import bind_inputs

# Stands in for a batch of 1, which operators would take for a broadcast. Few other axes are 7 long
# and free, so export seldom mistakes the two for one size.
_WIDE_BATCH = 7
_Attempt = tuple[list[torch.Tensor], list[list[int]]]


@dataclass(frozen=True)
class Traced:
    graph: Graph
    layers: Mapping[str, type]
    interface: Interface
    marks: Mapping[str, Mapping[str, Any] | None] = field(default_factory=dict)
    quantized_outputs: tuple[str, ...] = ()

    def arrays(self, batch: Any) -> list[Array]:
        return self.interface.arrays(self.interface.call.batch_leaves(batch))

    def wrap(self, engine: Engine) -> nn.Module:
        return wrap(self.interface, engine)

    def emit(self, graph: Graph) -> nn.Module:
        return FloatModule(graph, self.interface, self.layers)


def trace(model: Any, example_inputs: Any) -> Traced:
    if isinstance(model, QuantizedModule):
        raise GraphqError("This model has been through graphq already; give the float model.")
    if isinstance(model, FloatModule):
        traced = Traced(model.current_graph(), model._layers, model._interface)
    elif isinstance(model, ExportedProgram):
        traced = _trace_program(model, example_inputs)
    elif isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        return trace_module(model, *arguments_of(example_inputs, parameters_of(model.forward)))
    else:
        raise GraphqError(
            f"Cannot trace a {type(model).__name__}; give the torch.nn.Module or an "
            "ExportedProgram first, and the example inputs second."
        )
    bind_inputs(traced.graph, traced.arrays(example_inputs))
    return traced


def trace_module(
    model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any], path: str = ""
) -> Traced:
    """``path`` is the model's own, if it is part of another."""
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise GraphqError("The model has lazy layers with no weights yet; call it once first.")
    if any(tensor.is_meta for tensor in model.parameters()):
        raise GraphqError("The model's weights are on the meta device; load them first.")
    parameters = parameters_of(model.forward)
    implied = _transformers_keywords(model)
    template, tensors = split(as_tensors((args, dict(kwargs))))
    if not tensors:
        raise GraphqError("example_inputs holds no tensor; give what the model is called with.")
    call = Call(parameters, *template, implied)
    # A cache of past keys is state between calls, which a graph does not have.
    uncached = {"use_cache": False, **call.kwargs}
    has_cache = "use_cache" in implied and binds(parameters, args, uncached)
    traced_call = replace(call, kwargs=uncached) if has_cache else call
    exported, graph = _freest_graph(model, traced_call, _like_weights(tensors, model), path)
    layers = {
        f"{path}.{name}".strip("."): nn.utils.parametrize.type_before_parametrizations(module)
        for name, module in model.named_modules(remove_duplicate=False)
    }
    return Traced(graph, layers, _interface(call, exported, graph, kept_attributes(model)))


def kept_attributes(model: nn.Module) -> dict[str, Any]:
    """What callers read off a model: its ``config``, and plain values such as ``num_classes``."""
    public = {k: v for k, v in vars(model).items() if k[0] != "_" and k != "training"}
    kept = {name: value for name, value in public.items() if is_plain(value)}
    for name in ("config", "main_input_name", "input_modalities"):
        if not isinstance(value := getattr(model, name, model), nn.Module):
            kept[name] = value
    return copy.deepcopy(kept) | {"_class_name": type(model).__name__}


def _transformers_keywords(model: nn.Module) -> dict[str, Any]:
    if not any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return {}
    names = ("return_dict", "output_attentions", "output_hidden_states")
    keywords = {name: getattr(model.config, name, None) for name in names}
    return keywords | ({"use_cache": False} if hasattr(model.config, "use_cache") else {})


def _like_weights(tensors: Sequence[torch.Tensor], model: nn.Module) -> list[torch.Tensor]:
    """Plain tensors on the model's device. NumPy's default, float64, takes the model's type."""
    weights = [p for p in model.parameters() if p.is_floating_point()]
    dtypes = {weight.dtype for weight in weights}

    def suited(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.detach().as_subclass(torch.Tensor).contiguous()
        if tensor.dtype == torch.float64 and len(dtypes) == 1:
            tensor = tensor.to(weights[0].dtype)
        return tensor.to(weights[0].device) if weights else tensor

    return [suited(tensor) for tensor in tensors]


def _attempts(tensors: list[torch.Tensor]) -> Iterator[_Attempt]:
    """Inputs to trace with, and their free axes: from the most free to none."""
    first = next((tensor for tensor in tensors if tensor.ndim), tensors[0])
    # Sequence-first layers have the batch second.
    batch = int(first.ndim in (2, 3) and first.shape[0] != 1 and first.shape[1] == 1)
    narrow = [i for i, x in enumerate(tensors) if x.ndim > batch and x.shape[batch] == 1]
    choices = [tensors]
    if first.ndim and first.shape[batch] == 1:
        widened = [narrow, narrow[:1]] if len(narrow) > 1 else [narrow]
        choices[:0] = [
            [
                x.repeat_interleave(_WIDE_BATCH, batch) if i in some else x
                for i, x in enumerate(tensors)
            ]
            for some in widened
        ]
    for axes in (range(max(x.ndim for x in tensors)), [batch]):
        for inputs in choices:
            free = [[a for a in axes if a < x.ndim and x.shape[a] > 1] for x in inputs]
            if any(free):
                yield inputs, free


def _freest_graph(
    model: nn.Module, call: Call, tensors: list[torch.Tensor], path: str
) -> tuple[Exported, Graph]:
    def attempt(inputs: list[torch.Tensor], free: list[list[int]]) -> tuple[Exported, Graph]:
        exported = export(model, call, inputs, free)
        graph = to_graph(exported, call.input_names, [x.shape for x in tensors], ROOT, path)
        bind_inputs(graph, described(tensors))  # a widened batch may have been frozen
        if any(node.op.name == "host" for node in graph.nodes):
            _check_example(model, call, tensors)  # export lets some wrong dtypes through
        return exported, graph

    fixed = None
    for inputs, free in _attempts(tensors):
        try:
            return attempt(inputs, free)
        except Exception:
            fixed = fixed or _with_fixed_sizes(model, call, tensors, attempt)
    return fixed or _with_fixed_sizes(model, call, tensors, attempt)


def _with_fixed_sizes(
    model: nn.Module,
    call: Call,
    tensors: list[torch.Tensor],
    attempt: Callable[..., tuple[Exported, Graph]],
) -> tuple[Exported, Graph]:
    """The last resort. If it fails, so would every other attempt."""
    try:
        return attempt(tensors, [[] for _ in tensors])
    except Exception as error:
        _check_example(model, call, tensors)
        raise Untraceable(
            f"Cannot trace {type(model).__name__}{users_line(error)}: {_reason(error)}. Move that "
            "step out of forward, or write it with tensor operations such as torch.where."
        ) from error


def _check_example(model: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> None:
    args, kwargs = filled((call.args, dict(call.kwargs)), [tensor.clone() for tensor in tensors])
    try:
        with borrowed(model), torch.random.fork_rng([]):
            model(*args, **kwargs)
    except Exception as error:
        given = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
        raise GraphqError(
            f"The model itself fails on the example ({given}){users_line(error)}: {error}. Check "
            "the example's rank, channels and dtype."
        ) from error


def _reason(error: Exception) -> str:
    if "DataDependent" in type(error).__name__:
        return "its control flow or a size depends on a tensor's values"
    if ".numpy()" in str(error):
        return "it hands a tensor to NumPy"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _interface(
    call: Call, exported: Exported, graph: Graph, attributes: dict[str, Any]
) -> Interface:
    dtypes = tuple(node.meta["val"].dtype for node in user_results(exported.program))
    call = replace(call, result=exported.result, result_dtypes=dtypes)
    return Interface(call, tuple(node.dtype for node in graph.inputs), attributes)


def _trace_program(program: ExportedProgram, example_inputs: Any) -> Traced:
    """The program keeps the sizes it was exported with, fixed or free."""
    try:
        program = functional(program, fresh=False)
        signature = program.graph_signature
        inputs = [spec for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        outputs = [spec for spec in signature.output_specs if spec.kind.name == "USER_OUTPUT"]
        args, kwargs = tree_unflatten(_slots(inputs), program.call_spec.in_spec)
        result = tree_unflatten(_slots(outputs), program.call_spec.out_spec)
        names = program.module_call_graph[0].signature.forward_arg_names or []
        names = [*names[: len(args)], *(f"args_{i}" for i in range(len(names), len(args))), *kwargs]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        call, exported = Call(parameters, args, kwargs, {}), Exported(program, result)
        shapes = [x.shape for x in call.batch_leaves(example_inputs)]
        graph = to_graph(exported, call.input_names, shapes, "", "")
    except Inexpressible as error:
        raise GraphqError(
            f"Cannot use this ExportedProgram{users_line(error)}: {error}. Give graphq the "
            "torch.nn.Module instead."
        ) from error
    return Traced(graph, _recorded_layers(program), _interface(call, exported, graph, {}))


def _slots(specs: Sequence[Any]) -> list[Any]:
    indices = iter(range(len(specs)))
    if not all(is_user_tensor(spec) or hasattr(spec.arg, "value") for spec in specs):
        raise Inexpressible("it takes or returns a symbolic number")
    return [Slot(next(indices)) if is_user_tensor(spec) else spec.arg.value for spec in specs]


def _recorded_layers(program: ExportedProgram) -> dict[str, type]:
    """A program has only the names of its layers' classes, so only torch's own are found."""
    stacks = [node.meta.get("nn_module_stack", {}) for node in program.graph.nodes]
    names = {path: str(name) for stack in stacks for path, name in stack.values()}
    return {
        path: getattr(nn, name.rpartition(".")[2], nn.Module)
        if name.startswith("torch.nn.")
        else nn.Module
        for path, name in names.items()
    }
