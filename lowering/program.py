"""A graph that runs, with its kernels described in the graph's own nodes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from graphq.caching import cached_property
from graphq.errors import explains_no_memory
from graphq.forking import NO_FORK
from graphq.ir import Array, Dim, Graph, Node, ops
from graphq.ir.size import evaluate, product, symbols
from graphq.lowering.runtime.arena import require_headroom
from graphq.lowering.runtime.executable import Executable, Label
from graphq.lowering.runtime.executor import Executor

if TYPE_CHECKING:
    from graphq.lowering.jit.targets import Target

_COMPILER_BYTES = 192 << 20
"""What importing it maps. With less, llvmlite says that its library cannot be found."""


@dataclass(frozen=True)
class KernelInfo:
    """A generated kernel, with the nodes of the graph that it computes.

    ``bits`` is the width of its widest levels, or 0 for a float kernel.
    """

    name: str
    nodes: tuple[Node, ...]
    bits: int

    @property
    def int8(self) -> bool:
        """Whether it is an integer kernel, of either width."""
        return self.bits > 0


@dataclass(frozen=True)
class Timing:
    kernel: KernelInfo
    seconds: float
    multiply_adds: int


class Program(Executor):
    """Runs ``graph``, which is compiled here unless its ``executable`` is given."""

    @explains_no_memory
    def __init__(
        self,
        graph: Graph,
        target: Target | None = None,
        any_layout: bool = False,
        executable: Executable | None = None,
    ) -> None:
        if "llvmlite.binding" not in sys.modules:
            require_headroom(_COMPILER_BYTES)
        with NO_FORK:
            from graphq.lowering.compilation import compile
            from graphq.lowering.jit.targets import chosen

        self.graph, self.target = graph, target or chosen()
        super().__init__(executable or compile(graph, self.target, any_layout))
        self.host_ops = self.executable.host_ops

    @cached_property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return tuple(map(self._described, self.executable.labels))

    @explains_no_memory
    def profile(self, arrays: Sequence[Array]) -> list[Timing]:
        """One run, with each kernel timed on its own."""
        seconds: list[float] = []
        known = self.run(arrays, seconds)[1]
        work = (_multiply_adds(x) for kernel in self.kernels for x in kernel.nodes)
        known = {name: 1 for size in work for name in symbols(size)} | known  # those of a body
        return [
            Timing(kernel, time, sum(evaluate(_multiply_adds(x), known) for x in kernel.nodes))
            for kernel, time in zip(self.kernels, seconds, strict=True)
        ]

    def _described(self, label: Label) -> KernelInfo:
        found = ((at, self.graph.nodes[at]) for at in label.origins)
        # A product belongs to the kernel that sums it, not to one that finishes or moves it.
        nodes = tuple(x for at, x in found if at == label.main or _multiply_adds(x) == 0)
        numbers = f"int{label.bits}" if label.bits else "float"
        return KernelInfo(f"{label.kind}_{numbers}", nodes, label.bits)


def _multiply_adds(node: Node) -> Dim:
    if node.op in (*ops.WEIGHT_OPS, ops.recurrent):
        return ops.multiply_adds(node)
    if node.op is ops.matmul:
        return product(node.shape) * node.inputs[0].shape[-1]
    if node.op is ops.attention:
        queries, keys, _ = (x.shape for x in node.inputs[:3])
        return product(node.shape[:-1]) * keys[-2] * (queries[-1] + node.shape[-1])
    return 0
