"""A model that carries tensors from call to call, as a graph that takes and gives them too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from graphq.check.inputs import suits, varied
from graphq.check.original import Hosted, Original
from graphq.check.streams import Stream
from graphq.errors import GraphqError, Untraceable
from graphq.frontend import Carrying
from graphq.frontends.calls import Call, Interface, output_names
from graphq.frontends.eager import agree, example_of, results
from graphq.frontends.methods.carried import Attributes
from graphq.frontends.methods.resets import obstacle
from graphq.frontends.original import of_whole
from graphq.frontends.streaming import Streaming, Unfit, as_call, streaming_of
from graphq.frontends.torch.eager import TORCH
from graphq.frontends.torch.tracing.models import trace_call
from graphq.frontends.traced import TracedModel, with_shell
from graphq.ir import Array, Graph
from graphq.model import Runner, Wrapper
from graphq.signature import Carried, slots

_CALLS = 6
_SHARE, _SLACK = 1e-2, 1e-6  # each call is checked alone too; this looks for state gone astray


def trace_stream(model: Any, example_inputs: Any) -> TracedModel | None:
    """None for a model with no such state, and ``Untraceable`` if a graph cannot carry it."""
    if not isinstance(model, nn.Module) or isinstance(model, (Wrapper, *TORCH.twins.opaque)):
        return None
    call, arrays = example_of(TORCH, model, example_inputs)
    try:
        if not TORCH.is_on_host(model) or not (found := streaming_of(model, call, arrays)):
            return None
        if why := obstacle(TORCH, model, [x.name for x in found.carried], found.unread):
            raise Unfit(why)
        traced = _traced(model, call, arrays, found)
    except Unfit as error:
        raise Untraceable(f"A graph cannot carry its state, as {error}.") from error
    except Exception as error:  # made-up state may make anything go wrong
        raise Untraceable("") from error  # which adds nothing to the reason for the whole model
    return replace(traced, marks=TORCH.marks(model, call, arrays))


def _traced(model: nn.Module, call: Call, arrays: list[Array], found: Streaming) -> TracedModel:
    carried, count = found.carried, len(found.carried)
    inner = trace_call(_bare(model, carried), found.functional(call), found.widest, "")
    graph, original, shell = inner.graph, inner.original, inner.interface.shell
    assert original is not None
    assert shell is not None
    traced_call = inner.interface.call
    result = traced_call.result[0]
    writes_more = traced_call.updates or not found.unread.issuperset(shell.stale)
    if writes_more or traced_call.implied or not slots(result):
        raise Unfit("its calls write other things too")
    ends = zip(carried, graph.inputs[-count:], graph.outputs[-count:], strict=True)
    if any(not each.dtype == old.dtype == new.dtype for each, old, new in ends):
        raise Unfit("the graph would hold it in another type")
    if not all(suits(graph, each) for each in (found.example, *found.others)):
        raise Unfit("the model takes sizes that its graph would not")
    dtypes = traced_call.result_dtypes[:-count]
    outer = as_call(traced_call, Call, formats=call.formats, result=result, result_dtypes=dtypes)
    kept = set(map(id, Attributes(TORCH, model, carried).get()))
    interface = Interface(outer, inner.interface.dtypes[:-count])
    interface = with_shell(interface, model, shell.stale, kept, shell.read)
    whole, own = of_whole(model, call, arrays), interface.arrays(arrays)
    names = output_names(result, traced_call.input_names[-count:])
    retrace = original.retrace

    def renamed(hosted: Hosted) -> Graph:
        assert retrace is not None
        return replace(retrace(hosted), output_names=names)

    original = replace(
        original,
        example=[*own, *found.example[-count:]],
        retrace=renamed,
        timed=partial(_timed, whole, count),
    )
    return replace(
        inner,
        graph=replace(graph, output_names=names),
        interface=interface,
        original=original,
        carrying=Carrying(found.start, partial(_follows, model, call, own, found)),
    )


def _bare(model: nn.Module, carried: Sequence[Carried]) -> nn.Module:
    """A twin whose state is plain attributes and None, so that export takes no note of it."""
    twin = TORCH.twin(model, same_weights=True)
    attributes = Attributes(TORCH, twin, carried)
    for holder, key in attributes.holders():
        del holder[key]
    attributes.set([None] * len(carried))
    return twin


def _timed(whole: Original, count: int, stand_in: Any, arrays: Sequence[Array]) -> float:
    assert whole.timed is not None
    return whole.timed(stand_in, arrays[:-count])


def _follows(
    model: nn.Module, call: Call, example: Sequence[Array], found: Streaming, runner: Runner
) -> bool:
    """Whether ``runner`` answers call after call as the model does, each on its own state."""
    twin, stream = TORCH.twin(model), Stream(runner, found.carried, found.start)
    for seed in range(_CALLS):
        arrays = varied(example, seed, integers=False)
        try:
            with TORCH.seeded():
                expected = results(twin, call, arrays)
            with TORCH.seeded():
                answers = stream(arrays)
        except GraphqError:
            return False
        if not agree(answers, expected, _SHARE, _SLACK):
            return False
    return True
