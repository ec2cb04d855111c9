"""A graph made runnable: native regions, and between them the ops that have no kernel."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphq.errors import explains_no_memory
from graphq.ir import Array, Dim, Graph, Guard, Node, ops, reference
from graphq.ir.binding import bind_inputs, check_guards
from graphq.ir.size import evaluate, product, symbols
from graphq.lowering.jit import targets
from graphq.lowering.plan.fixed import FixedValues
from graphq.lowering.plan.regions import Region, stages
from graphq.lowering.plan.simplify import simplified
from graphq.lowering.runtime import lending
from graphq.lowering.runtime.expiry import EXPIRY, LARGE
from graphq.lowering.runtime.plans import RegionPlan
from graphq.lowering.runtime.region import Label, NativeRegion
from graphq.lowering.runtime.threads import POOL

_MOST_PLANS, _MOST_PLAN_BYTES = 128, 64 << 20


@dataclass(frozen=True)
class KernelInfo:
    """A generated kernel, with the nodes of the graph that it computes."""

    name: str
    nodes: tuple[Node, ...]
    int8: bool


@dataclass(frozen=True)
class Timing:
    kernel: KernelInfo
    seconds: float
    multiply_adds: int


@dataclass(frozen=True, eq=False)
class _Native:
    reads: tuple[Node, ...]
    writes: tuple[Node, ...]
    code: NativeRegion


class Program:
    """Runs ``graph`` on one array for each input. Any number of threads may call it at once.

    Results are contiguous unless ``any_layout``, which gives them as the kernels left them.
    """

    @explains_no_memory
    def __init__(
        self, graph: Graph, target: targets.Target | None = None, any_layout: bool = False
    ) -> None:
        self.graph, self.target = graph, target or targets.chosen()
        simple = simplified(graph)
        self._outputs = simple.outputs
        self._stages = [
            _Native(x.reads, x.writes, NativeRegion(x.graph, self.target, any_layout))
            if isinstance(x, Region)
            else x
            for x in stages(simple)
        ]
        self._dead_after = _last_uses(self._stages, self._outputs)
        self._guarded = _guarded(graph)
        self._inputs: dict[Hashable, dict[str, int]] = {}
        self._plans: dict[Hashable, RegionPlan] = {}
        regions = [stage.code for stage in self._stages if isinstance(stage, _Native)]
        self.kernels = tuple(self._described(label) for code in regions for label in code.labels)
        fixed = FixedValues()
        self.host_ops = tuple(
            stage.attrs["call"].name if stage.op is ops.host else stage.op.name
            for stage in self._stages
            if isinstance(stage, Node) and stage.op is not ops.item and not fixed.is_fixed(stage)
        )
        weakref.finalize(self, lending.drop_idle).atexit = False

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self._run(arrays, None)[0]

    @explains_no_memory
    def profile(self, arrays: Sequence[Array]) -> list[Timing]:
        """One run, with each kernel timed on its own."""
        seconds: list[float] = []
        known = dict(self._run(arrays, seconds)[1])
        return [
            Timing(kernel, time, sum(evaluate(_multiply_adds(x), known) for x in kernel.nodes))
            for kernel, time in zip(self.kernels, seconds, strict=True)
        ]

    def _described(self, label: Label) -> KernelInfo:
        found = ((at, self.graph.nodes[at]) for at in sorted(label.origins))
        # A product belongs to the kernel that sums it, not to one that finishes or moves it.
        nodes = tuple(x for at, x in found if at == label.main or _multiply_adds(x) == 0)
        return KernelInfo(f"{label.kind}_{'int8' if label.int8 else 'float'}", nodes, label.int8)

    def _run(
        self, arrays: Sequence[Array], seconds: list[float] | None
    ) -> tuple[list[Array], dict[str, int]]:
        key = tuple([(array.shape, array.dtype) for array in arrays])
        if (sizes := self._inputs.get(key)) is None:
            sizes = self._checked(bind_inputs(self.graph, arrays))
            self._remember(self._inputs, key, sizes, lambda _: 0)
        threads = POOL.size
        values: dict[Node, Any] = dict(zip(self.graph.inputs, arrays, strict=True))
        for number, (stage, dead) in enumerate(zip(self._stages, self._dead_after, strict=True)):
            if isinstance(stage, Node):
                known = dict(sizes)
                values[stage] = reference.values_of([stage], values, known)[0]
                if any(map(str.isidentifier, known.keys() - sizes.keys())):
                    sizes = self._checked(known)
            else:
                which = number, threads, *sizes.values()
                if (plan := self._plans.get(which)) is None:
                    plan = stage.code.plan(dict(sizes), threads)
                    self._remember(self._plans, which, plan, lambda plan: plan.bytes_kept)
                if plan.bytes_kept > LARGE:
                    EXPIRY.renew(plan.address, functools.partial(self._plans.pop, which, None))
                operands = [np.asarray(values[node], order="C") for node in stage.reads]
                results = stage.code.run(plan, operands, seconds)
                values.update(zip(stage.writes, results, strict=True))
                del operands, results  # or they would outlive their last use
            for node in dead:
                values.pop(node, None)
        EXPIRY.count_call()
        return [_own(values[node], node) for node in self._outputs], sizes

    def _checked(self, known: dict[str, int]) -> dict[str, int]:
        """The symbols in ``known``, once they meet every guard that they are enough to decide."""
        for node, needed in self._guarded:
            if needed <= known.keys():
                check_guards(node, known)
        return {name: size for name, size in known.items() if name.isidentifier()}

    def _remember(
        self, cache: dict[Hashable, Any], key: Hashable, value: Any, size: Callable[[Any], int]
    ) -> None:
        """Adds to a cache that drops its oldest entries."""
        cache[key] = value
        entries = list(cache.items())
        room, places = _MOST_PLAN_BYTES, _MOST_PLANS * max(len(self._stages), 1)
        for age, (old, entry) in enumerate(reversed(entries)):
            if room < 0 or age >= places:
                cache.pop(old, None)
            room -= size(entry)


def _guarded(graph: Graph) -> list[tuple[Node, set[str]]]:
    """The first node with each set of guards, and the symbols in them."""
    first: dict[tuple[Guard, ...], Node] = {}
    for node in graph.nodes:
        first.setdefault(node.guards, node)
    return [
        (node, set().union(*(symbols(guard.left) | symbols(guard.right) for guard in guards)))
        for guards, node in first.items()
    ]


def _own(array: Array, node: Node) -> Array:
    """A result that the caller may change: never a constant, nor the caller's own input."""
    return array if array.flags.writeable and node.op is not ops.input_ else array.copy()


def _multiply_adds(node: Node) -> Dim:
    if node.op in ops.WEIGHT_OPS:
        return ops.multiply_adds(node)
    if node.op is ops.matmul:
        return product(node.shape) * node.inputs[0].shape[-1]
    if node.op is ops.attention:
        queries, keys, _ = (x.shape for x in node.inputs[:3])
        return product(node.shape[:-1]) * keys[-2] * (queries[-1] + node.shape[-1])
    return 0


def _last_uses(stages: Sequence[_Native | Node], outputs: Sequence[Node]) -> list[list[Node]]:
    """For each stage, the values that nothing after it reads."""
    needed, dead = set(outputs), []
    for stage in reversed(stages):
        reads = stage.reads if isinstance(stage, _Native) else stage.inputs
        dead.append([node for node in set(reads) if node not in needed])
        needed.update(reads)
    return dead[::-1]
