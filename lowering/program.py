"""A graph that runs, with its kernels described in the graph's own nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from graphq.caching import cached_property
from graphq.errors import explains_no_memory
from graphq.ir import Array, Dim, Graph, Node, ops
from graphq.ir.size import evaluate, product
from graphq.lowering.compilation import compile
from graphq.lowering.jit import targets
from graphq.lowering.runtime.executable import Label
from graphq.lowering.runtime.executor import Executor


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


class Program:
    """Runs ``graph`` on one array for each input. Any number of threads may call it at once.

    It is compiled here, unless an ``executor`` of the same graph is given.
    """

    @explains_no_memory
    def __init__(
        self,
        graph: Graph,
        target: targets.Target | None = None,
        any_layout: bool = False,
        executor: Executor | None = None,
    ) -> None:
        self.graph, self.target = graph, target or targets.chosen()
        self._executor = executor or Executor(compile(graph, self.target, any_layout))
        self.host_ops = self._executor.executable.host_ops

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self._executor.run(arrays, None)[0]

    @cached_property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return tuple(map(self._described, self._executor.executable.labels))

    @explains_no_memory
    def profile(self, arrays: Sequence[Array]) -> list[Timing]:
        """One run, with each kernel timed on its own."""
        seconds: list[float] = []
        known = dict(self._executor.run(arrays, seconds)[1])
        return [
            Timing(kernel, time, sum(evaluate(_multiply_adds(x), known) for x in kernel.nodes))
            for kernel, time in zip(self.kernels, seconds, strict=True)
        ]

    def _described(self, label: Label) -> KernelInfo:
        found = ((at, self.graph.nodes[at]) for at in label.origins)
        # A product belongs to the kernel that sums it, not to one that finishes or moves it.
        nodes = tuple(x for at, x in found if at == label.main or _multiply_adds(x) == 0)
        return KernelInfo(f"{label.kind}_{'int8' if label.int8 else 'float'}", nodes, label.int8)


def _multiply_adds(node: Node) -> Dim:
    if node.op in ops.WEIGHT_OPS:
        return ops.multiply_adds(node)
    if node.op is ops.matmul:
        return product(node.shape) * node.inputs[0].shape[-1]
    if node.op is ops.attention:
        queries, keys, _ = (x.shape for x in node.inputs[:3])
        return product(node.shape[:-1]) * keys[-2] * (queries[-1] + node.shape[-1])
    return 0
