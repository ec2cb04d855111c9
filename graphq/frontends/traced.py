"""A torch or Paddle model as a graph, with the way back to a model that is called like it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Self, TypeAlias

from graphq.check.inputs import sample
from graphq.check.original import Original, seeding
from graphq.frontend import Traced
from graphq.frontends.calls import Call, Interface
from graphq.frontends.framework import Framework
from graphq.frontends.methods.masks import fills_of
from graphq.frontends.methods.reads import names_read
from graphq.frontends.methods.shell import Shell
from graphq.frontends.methods.unused import unused_arguments
from graphq.frontends.original import of_stateless
from graphq.frontends.rounded_inputs import in_working_types
from graphq.ir import Array
from graphq.ir.binding import bind_inputs
from graphq.model import FloatWrapper
from graphq.signature import Arguments, Signature, leaves_of

_NOT_PLAIN_BUT_KEPT = ("config", "main_input_name", "input_modalities")


@dataclass(frozen=True)
class TracedModel(Traced):
    """Each framework's subclass makes its own wrappers."""

    interface: Interface

    @property
    def signature(self) -> Signature:
        return self.interface.call.signature

    def arrays(self, batch: Any) -> list[Array]:
        if isinstance(batch, Arguments):
            return self.interface.arrays(self.interface.leaves(batch.args, batch.kwargs))
        return self.interface.arrays(self.interface.call.batch_leaves(batch))

    def keeping(self, model: Any, written: Collection[str]) -> Self:
        """With the methods and the attributes of ``model``, but for what its calls have written."""
        interface = replace(self.interface, call=self._loosened(model, written))
        example = self.original and self.original.example
        twin = interface.call.framework.twin(model, same_weights=not written)
        read = names_read(twin, interface.call, sample(self.graph, example)) if example else ()
        return replace(self, interface=with_shell(interface, model, written, read=read))

    def _loosened(self, model: Any, written: Collection[str]) -> Call:
        """The call, with what may differ from the example."""
        call, example = self.interface.call, self.original and self.original.example
        if not example or len(leaves_of(call.arguments)) == 1:
            return call
        twin = call.framework.twin(model, same_weights=not written)
        unused = unused_arguments(twin, call, sample(self.graph, example))
        return replace(call, unused=unused, fills=fills_of(twin, call, self.graph, example))

    def finished(self, original: Original) -> Self:
        """With a graph in its working types, where it had the model's own."""
        graph, original = in_working_types(self.graph, original)
        dtypes = tuple(node.dtype for node in graph.inputs)
        interface = replace(self.interface, dtypes=dtypes)
        return replace(self, graph=graph, interface=interface, original=original)

    def original_of(self, fused: FloatWrapper, example: Any) -> Original:
        """For a graph that was read off what ``fuse`` gave, which takes inputs as that does."""
        bind_inputs(self.graph, arrays := self.arrays(example))
        call = self.interface.call
        call = replace(call, formats=tuple(call.framework.formats(fused, arrays)[0]))
        pinned = seeding(self.graph, call.framework.seeded)
        return of_stateless("the model", lambda: fused, call, arrays, pinned)


Tracer: TypeAlias = Callable[[Any, Call, list[Array], str], TracedModel]
"""Traces one call of a model. The last argument is the model's path, if it is part of another."""


def with_shell(
    interface: Interface,
    model: Any,
    written: Collection[str],
    kept: Collection[int] = (),
    read: Collection[str] = (),
) -> Interface:
    """``kept`` has the ``id`` of each float weight that the model's methods still need."""
    framework = interface.call.framework
    attributes = _plain_attributes(framework, model, written)
    shell = replace(Shell.of(framework, model, written, kept), read=frozenset(read))
    return replace(interface, attributes=attributes, shell=shell)


def _plain_attributes(framework: Framework, model: Any, written: Collection[str]) -> dict[str, Any]:
    """What callers read off a model: its ``config``, and plain values such as ``num_classes``."""
    layer = framework.twins.layer
    stale = {"training", *(name.partition(".")[0] for name in written)}
    kept = {
        name: value
        for name, value in vars(model).items()
        if name[0] != "_" and name not in stale and not hasattr(layer, name)
        if framework.is_plain(value)
    }
    for name in _NOT_PLAIN_BUT_KEPT:
        if not isinstance(value := getattr(model, name, model), layer):
            kept[name] = value
    with framework.inference():
        return dict(framework.twins.of(kept), _class_name=type(model).__name__)
