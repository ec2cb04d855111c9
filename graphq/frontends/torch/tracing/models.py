"""From a user's model and example to a graph, with as many sizes free as the model allows."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from graphq.errors import GraphqError, Untraceable
from graphq.frontends.calls import Call, Interface, binds
from graphq.frontends.eager import example_of, run
from graphq.frontends.framework import Format
from graphq.frontends.original import of_model
from graphq.frontends.state import refuse_changed_objects
from graphq.frontends.torch.eager import TORCH
from graphq.frontends.torch.emitting.model import FloatModule
from graphq.frontends.torch.generation.checking import step_fault
from graphq.frontends.torch.generation.examples import with_decoder_tokens
from graphq.frontends.torch.generation.keywords import can_generate
from graphq.frontends.torch.generation.withheld import withheld_fields
from graphq.frontends.torch.original import coarsest, of_program, precision_of
from graphq.frontends.torch.private import tree_unflatten
from graphq.frontends.torch.tracing.attempts import freest_graph
from graphq.frontends.torch.tracing.caches import without_caches
from graphq.frontends.torch.tracing.exporting import ROOT, Exported, users_line
from graphq.frontends.torch.tracing.inference import at_inference
from graphq.frontends.torch.tracing.mutation import functional
from graphq.frontends.torch.tracing.programs import is_user_tensor, to_graph, updates, user_results
from graphq.frontends.torch.tracing.sizes import Inexpressible
from graphq.frontends.torch.wrapper import QuantizedModule, wrap
from graphq.frontends.traced import TracedModel
from graphq.ir import Array, Graph
from graphq.ir.binding import bind_inputs
from graphq.isolation import TURN
from graphq.model import Runner
from graphq.signature import Slot, leaves_of


@dataclass(frozen=True)
class _Traced(TracedModel):
    """A model that writes text is kept as the ``writer``."""

    writer: Any = None

    def arrays(self, batch: Any) -> list[Array]:
        return super().arrays(with_decoder_tokens(self.writer, batch))

    def step_fault(self, graph: Graph) -> str | None:
        if self.writer is None or self.original is None:
            return None
        return step_fault(self.writer, self.interface, self.original, graph)

    @property
    def wrap(self) -> Callable[[Runner], QuantizedModule]:
        return partial(wrap, self.interface)

    def emit(self, graph: Graph) -> FloatModule:
        return FloatModule(graph, self.interface, self.layers)


def trace(model: Any, example_inputs: Any) -> TracedModel:
    if isinstance(model, QuantizedModule):
        raise GraphqError("This model has been through graphq already; give the float model.")
    if isinstance(model, FloatModule):
        return _trace_fused(model, example_inputs)
    if isinstance(model, ExportedProgram):
        example_inputs = _own_example(model) if example_inputs is None else example_inputs
        with TURN:
            return _trace_program(model, example_inputs)
    call, arrays = example_of(TORCH, model, with_decoder_tokens(model, example_inputs))
    return replace(trace_call(model, call, arrays, ""), marks=TORCH.marks(model, call, arrays))


def trace_call(model: nn.Module, call: Call, arrays: list[Array], path: str) -> TracedModel:
    call = replace(call, implied=_transformers_keywords(model))
    # A cache of past keys is state between calls, which a graph does not have.
    uncached = {"use_cache": False, **call.kwargs}
    has_cache = "use_cache" in call.implied and binds(call.parameters, call.args, uncached)
    traced_call = replace(call, kwargs=uncached) if has_cache else call
    if not all(
        type(x) is Slot or TORCH.is_plain(x) for x, _ in leaves_of((call.args, call.kwargs))
    ):
        refuse_changed_objects(
            type(model).__name__,
            TORCH.twins,
            (traced_call.args, dict(traced_call.kwargs)),
            lambda given: run(model, replace(call, args=given[0], kwargs=given[1]), arrays),
        )
    exported, graph = freest_graph(model, traced_call, arrays, path)
    if exported.branches and (fresh := without_caches(model, traced_call, arrays)) is not None:
        with contextlib.suppress(Untraceable):
            exported, graph = freest_graph(fresh, traced_call, arrays, path)
    interface = _interface(call, exported, graph)
    if has_cache:
        withheld = withheld_fields(model, interface.call, arrays)
        interface = replace(interface, call=replace(interface.call, withheld=withheld))
    traced_call = replace(traced_call, updates=interface.call.updates)
    original, written = of_model(model, traced_call, graph, interface.arrays(arrays))
    retrace = partial(to_graph, exported, call.input_names, [x.shape for x in arrays], ROOT, path)
    original = replace(original, retrace=retrace, precision=precision_of(exported.program))
    writer = model if can_generate(model) else None
    traced = _Traced(graph, interface, writer, layers=TORCH.classes(model, path))
    return traced.finished(original).keeping(model, written)


def wrap_saved(model: nn.Module, interface: Interface, runner: Runner) -> QuantizedModule:
    """``interface`` is from a file, which knows the results' dtypes by name."""
    dtypes = tuple(vars(torch).get(name) for name in interface.call.result_dtypes)
    if not all(isinstance(dtype, torch.dtype) for dtype in dtypes):
        raise GraphqError("It names a dtype that this torch lacks; upgrade torch.")
    call = replace(interface.call, implied=_transformers_keywords(model), result_dtypes=dtypes)
    return wrap(replace(interface, call=call), runner)


def _trace_fused(model: FloatModule, example_inputs: Any) -> TracedModel:
    traced = _Traced(model._compiled.graph, model._interface, layers=model._layers)
    original = traced.original_of(model, example_inputs)
    dtypes = (torch.float32, *model._interface.call.result_dtypes)
    precision = coarsest(Format(dtype, model.device) for dtype in dtypes)
    return replace(traced, original=replace(original, precision=precision))


def _transformers_keywords(model: nn.Module) -> dict[str, Any]:
    if not any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__):
        return {}
    names = ("return_dict", "output_attentions", "output_hidden_states")
    keywords = {name: getattr(model.config, name, None) for name in names}
    return keywords | ({"use_cache": False} if hasattr(model.config, "use_cache") else {})


def _interface(call: Call, exported: Exported, graph: Graph) -> Interface:
    dtypes = tuple(node.meta["val"].dtype for node in user_results(exported.program))
    call = replace(
        call, result=exported.result, result_dtypes=dtypes, updates=updates(exported.program)
    )
    return Interface(call, tuple(node.dtype for node in graph.inputs))


def _trace_program(program: ExportedProgram, example_inputs: Any) -> TracedModel:
    """The program keeps the sizes it was exported with, fixed or free."""
    try:
        program = functional(given := at_inference(program), fresh=False)
        signature = program.graph_signature
        inputs = [spec for spec in signature.input_specs if spec.kind.name == "USER_INPUT"]
        outputs = [spec for spec in signature.output_specs if spec.kind.name == "USER_OUTPUT"]
        args, kwargs = tree_unflatten(_slots(inputs), program.call_spec.in_spec)
        result = tree_unflatten(_slots(outputs), program.call_spec.out_spec)
        names = program.module_call_graph[0].signature.forward_arg_names or []
        names = [*names[: len(args)], *(f"args_{i}" for i in range(len(names), len(args))), *kwargs]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        call, exported = Call(TORCH, parameters, args, kwargs), Exported(program, result)
        leaves = call.signature.batch_leaves(example_inputs)
        retrace = partial(to_graph, exported, call.input_names, [x.shape for x in leaves], "", "")
        graph = retrace()
    except Inexpressible as error:
        raise GraphqError(
            f"Cannot use this ExportedProgram{users_line(error)}: {error}. Give graphq the "
            "torch.nn.Module instead."
        ) from error
    interface = _interface(call, exported, graph)
    bind_inputs(graph, arrays := interface.arrays(leaves))
    original = replace(of_program(given, interface.call, graph, arrays), retrace=retrace)
    return _Traced(graph, interface, layers=_recorded_layers(program)).finished(original)


def _own_example(program: ExportedProgram) -> tuple[Any, ...]:
    if program.example_inputs is None:
        raise GraphqError(
            "This ExportedProgram was saved without its example; give example_inputs."
        )
    args, kwargs = program.example_inputs
    return (*args, *(kwargs[name] for name in program.call_spec.in_spec.child(1).context))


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
