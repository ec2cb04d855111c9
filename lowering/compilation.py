"""From a graph to an ``Executable``."""

from __future__ import annotations

from collections.abc import Sequence

from graphq.ir import Dim, Graph, Node, TensorType, ops, rewired
from graphq.ir.size import product
from graphq.lowering.jit.compiler import machine_code
from graphq.lowering.jit.scheduler import scheduler_code
from graphq.lowering.jit.targets import Target
from graphq.lowering.kernels import generated
from graphq.lowering.kernels.kernel import Generated
from graphq.lowering.plan.fixed import FixedValues
from graphq.lowering.plan.fusion import fused
from graphq.lowering.plan.regions import Region, stages
from graphq.lowering.plan.simplify import simplified
from graphq.lowering.plan.views import Buffer
from graphq.lowering.runtime import arena
from graphq.lowering.runtime.executable import (
    Executable,
    HostStage,
    Label,
    NativeStage,
    Offset,
    Step,
    Temporary,
)
from graphq.lowering.runtime.scheduler import Call


def compile(graph: Graph, target: Target, any_layout: bool = False) -> Executable:
    """Results are contiguous unless ``any_layout``, which gives them as the kernels left them."""
    simple, builder = simplified(graph), _Builder(graph.inputs, target, any_layout)
    parts, fixed = stages(simple), FixedValues()
    built = [builder.native(x) if isinstance(x, Region) else builder.host(x) for x in parts]
    return Executable(
        interface=graph.with_outputs(()),
        guarded=graph.guarded,
        stages=tuple(built),
        outputs=builder.numbers(simple.outputs),
        kernels=machine_code(list(builder.sources), target),
        scheduler=scheduler_code(),
        labels=tuple(builder.labels),
        host_ops=tuple(
            x.attrs["call"].name if x.op is ops.host else x.op.name
            for x in parts
            if isinstance(x, Node) and x.op is not ops.item and not fixed.is_fixed(x)
        ),
    )


class _Builder:
    """Numbers the values and the distinct kernels, as each stage is added."""

    def __init__(self, inputs: Sequence[Node], target: Target, any_layout: bool) -> None:
        self._target, self._any_layout = target, any_layout
        self._values = {node: number for number, node in enumerate(inputs)}
        self.sources: dict[str, int] = {}
        self.labels: list[Label] = []

    def numbers(self, nodes: Sequence[Node]) -> tuple[int, ...]:
        return tuple(self._values.setdefault(node, len(self._values)) for node in nodes)

    def host(self, node: Node) -> HostStage:
        """An operand that no stage has given depends on no data, and is worked out here."""
        given = {x: ops.input_(name="x", type=x.type) for x in node.inputs if x in self._values}
        graph = Graph(tuple(given.values()), (rewired(node, given),))
        return HostStage(self.numbers(list(given)), self.numbers([node]), graph)

    def native(self, region: Region) -> NativeStage:
        fusions, inputs, outputs = fused(region.graph, self._any_layout)
        self.labels += [Label(x.kind, x.bits, x.main, tuple(sorted(x.origins))) for x in fusions]
        kernels = [generated(fusion, self._target) for fusion in fusions]
        lives = _lives(kernels)
        in_arena = [buffer for buffer in lives if buffer.in_arena]
        recipes = {buffer: buffer.recipe for buffer in lives if buffer.recipe}
        arrays = {buffer: buffer.array for buffer in lives if buffer.array is not None}
        words: dict[Dim | Buffer, tuple[int, int | Offset]] = {}
        for number, buffer in enumerate([*in_arena, *recipes, *arrays]):
            words[buffer] = int(Call.ARENA if buffer.in_arena else Call.NOWHERE), Offset(number)
        for position, view in enumerate([*inputs, *outputs], len(Call)):
            words[view.buffer] = position, 0

        steps = []
        for fusion, kernel in zip(fusions, kernels, strict=True):
            arguments: list[Dim | Offset] = []
            for argument in kernel.arguments:
                arguments += words[argument] if isinstance(argument, Buffer) else [argument]
            number = self.sources.setdefault(kernel.source, len(self.sources))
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
        )


def _lives(kernels: Sequence[Generated]) -> dict[Buffer, tuple[int, int]]:
    """The first and last kernel that uses each buffer."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for number, kernel in enumerate(kernels):
        for buffer in (x for x in kernel.arguments if isinstance(x, Buffer)):
            lives[buffer] = lives.get(buffer, (number,))[0], number
    return lives
