"""From a graph to an ``Executable``."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphq.ir import Dim, Graph, Node, TensorType, ops, rewired
from graphq.ir.blocks import Flows
from graphq.ir.graph import guarded
from graphq.ir.size import product
from graphq.lowering.jit.compiler import machine_code
from graphq.lowering.jit.scheduler import scheduler_code
from graphq.lowering.jit.targets import Target
from graphq.lowering.kernels import generated
from graphq.lowering.kernels.kernel import Generated
from graphq.lowering.kernels.products import word_attention
from graphq.lowering.plan.fixed import FixedValues
from graphq.lowering.plan.fusion import fused
from graphq.lowering.plan.outlining import call_bodies, outlined
from graphq.lowering.plan.packing import packed
from graphq.lowering.plan.regions import Region, stages
from graphq.lowering.plan.simplify import simplified
from graphq.lowering.plan.simplify.roughening import may_be_rough
from graphq.lowering.plan.views import Buffer
from graphq.lowering.runtime import arena
from graphq.lowering.runtime.executable import (
    Body,
    Executable,
    FlowStage,
    HostStage,
    Label,
    NativeStage,
    Offset,
    Stage,
    Step,
    Temporary,
)
from graphq.lowering.runtime.scheduler import Call

_NO_WORK = (ops.item, ops.count_to, ops.nonzero, *ops.ARGUMENT_OPS)
"""None needs a kernel: ``nonzero`` is one scan of a mask, between regions as it decides a size."""


def compile(graph: Graph, target: Target, any_layout: bool = False) -> Executable:
    """Results are contiguous unless ``any_layout``, which gives them as the kernels left them."""
    whole = _Whole(graph, target, any_layout, may_be_rough(graph))
    body = _Builder(whole, outlined(simplified(graph))).body(graph.guarded)
    return Executable(
        interface=graph.with_outputs(()),
        guarded=body.guarded,
        stages=body.stages,
        outputs=body.outputs,
        kernels=machine_code(list(whole.sources), target),
        scheduler=scheduler_code(),
        labels=tuple(whole.labels),
        host_ops=tuple(whole.host_ops),
    )


@dataclass
class _Whole:
    """What a graph shares with the bodies in it. ``sources`` numbers the distinct kernels."""

    graph: Graph
    target: Target
    any_layout: bool
    rough: set[int]
    sources: dict[str, int] = field(default_factory=dict)
    labels: list[Label] = field(default_factory=list)
    host_ops: list[str] = field(default_factory=list)
    flows: Flows = field(default_factory=Flows)


class _Builder:
    """Numbers the values of a graph or a body, as each stage is added."""

    def __init__(self, whole: _Whole, graph: Graph) -> None:
        self._whole, self._graph, self._fixed = whole, graph, FixedValues()
        self._target, self._any_layout = whole.target, whole.any_layout
        self._values = {node: number for number, node in enumerate(graph.inputs)}

    def body(self, checked: tuple[Node, ...]) -> Body:
        """``checked`` has the guards of the user's nodes that the graph stands for."""
        built = tuple(map(self._stage, stages(self._graph)))
        if any(isinstance(stage, FlowStage) for stage in built):
            checked += self._graph.guarded  # part of a body's composite op may run ahead of it
        return Body(checked, built, self.numbers(self._graph.outputs))

    def numbers(self, nodes: Sequence[Node]) -> tuple[int, ...]:
        return tuple(self._values.setdefault(node, len(self._values)) for node in nodes)

    def _stage(self, part: Region | Node) -> Stage:
        if isinstance(part, Region):
            return self.native(part)
        if part.op is call_bodies:
            return self.flow(part)
        if part.op not in _NO_WORK and not self._fixed.is_fixed(part):
            self._whole.host_ops.append(part.op_name)
        return self.host(part)

    def flow(self, call: Node) -> FlowStage:
        bodies, whole = call.attrs["bodies"], self._whole
        assert call.origin.position is not None
        source = whole.graph.nodes[call.origin.position]
        flow = whole.flows[source if source.op in ops.FLOW_OPS else bodies.node]
        built = tuple(
            _Builder(whole, graph).body(guarded([*flow.carried, *block.nodes]))
            for graph, block in zip(bodies.graphs, flow.blocks, strict=True)
        )
        node = replace(bodies.node, inputs=())
        return FlowStage(
            self.numbers(call.inputs), self.numbers([call]), node, bodies.symbols, built
        )

    def host(self, node: Node) -> HostStage:
        """An operand that no stage has given depends on no data, and is worked out here."""
        given = {x: ops.input_(name="x", type=x.type) for x in node.inputs if x in self._values}
        graph = Graph(tuple(given.values()), (rewired(node, given),))
        return HostStage(self.numbers(list(given)), self.numbers([node]), graph)

    def native(self, region: Region) -> NativeStage:
        packing = packed(region.graph)
        fusions, inputs, outputs, live = fused(packing.graph, self._any_layout, packing.count)
        for x in fusions:
            x.in_words = x.main in self._whole.rough and word_attention.suits(x, self._target)
        self._whole.labels += [
            Label(x.kind, x.bits, x.main, tuple(sorted(x.origins))) for x in fusions
        ]
        kernels = generated(fusions, self._target, live)
        lives = _lives(kernels)
        in_arena = [buffer for buffer in lives if buffer.in_arena]
        recipes = {buffer: buffer.recipe for buffer in lives if buffer.recipe}
        arrays = {buffer: buffer.array for buffer in lives if buffer.array is not None}
        words: dict[Dim | Buffer, tuple[int, int | Offset]] = {}
        for number, buffer in enumerate([*in_arena, *recipes, *arrays]):
            words[buffer] = int(Call.ARENA if buffer.in_arena else Call.NOWHERE), Offset(number)
        for position, view in enumerate([*inputs, *outputs], len(Call)):
            words[view.buffer] = position, 0

        steps, sources = [], self._whole.sources
        for fusion, kernel in zip(fusions, kernels, strict=True):
            arguments: list[Dim | Offset] = []
            for argument in kernel.arguments:
                arguments += words[argument] if isinstance(argument, Buffer) else [argument]
            number = sources.setdefault(kernel.source, len(sources))
            scratch, results = kernel.scratch_bytes, product(fusion.result_shape)
            steps.append(Step(number, kernel.grid, tuple(arguments), scratch, results))

        orders = [x.order() if self._any_layout else range(len(x.shape)) for x in outputs]
        stored = [view.transposed(order) for view, order in zip(outputs, orders, strict=True)]
        axes = tuple(tuple(map(order.index, sorted(order))) for order in orders)
        constants, starts = arena.packed(list(arrays.values()))
        return NativeStage(
            reads=self.numbers(region.reads),
            writes=self.numbers(region.writes),
            steps=tuple(steps),
            temporaries=tuple(Temporary(x.count, x.dtype.itemsize, lives[x]) for x in in_arena),
            recipes=Graph((), tuple(recipes.values())),
            constants=constants,
            constant_starts=starts,
            outputs=tuple(TensorType(view.buffer.dtype, view.shape) for view in stored),
            axes=axes if self._any_layout else None,
            most_live_rows=packing.most,
        )


def _lives(kernels: Sequence[Generated]) -> dict[Buffer, tuple[int, int]]:
    """The first and last kernel that uses each buffer."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for number, kernel in enumerate(kernels):
        for buffer in (x for x in kernel.arguments if isinstance(x, Buffer)):
            lives[buffer] = lives.get(buffer, (number,))[0], number
    return lives
