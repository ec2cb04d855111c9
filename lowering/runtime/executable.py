"""A graph compiled for one kind of CPU, as plain data: it holds no address and no open resource.

The values of a call are numbered: first the inputs, then what each stage writes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from graphq.ir import Array, Dim, Graph, Node, TensorType
from graphq.lowering.runtime.code import MachineCode
from graphq.lowering.runtime.tasks import Grid

LIVE_ROWS = "live rows"
"""The size that a region's kernels work out for themselves, where they skip padding."""


@dataclass(frozen=True)
class Offset:
    """Where a buffer lies. ``number`` counts a region's temporaries, recipes and then constants."""

    number: int


@dataclass(frozen=True)
class Step:
    """One launch of function number ``kernel``, which computes so many ``results``."""

    kernel: int
    grid: Grid
    arguments: tuple[Dim | Offset, ...]
    scratch_bytes: Dim
    results: Dim


@dataclass(frozen=True)
class Temporary:
    """``count`` values in the arena, from the first step of its ``life`` to the last."""

    count: Dim
    itemsize: int
    life: tuple[int, int]


@dataclass(frozen=True, eq=False)
class NativeStage:
    """A region: steps that run in one native call.

    ``recipes`` gives the values that follow from sizes alone, and each constant starts at one of
    ``constant_starts`` in ``constants``. ``outputs`` are as stored, and ``axes``, if any, transpose
    them to the graph's shapes. ``most_live_rows`` bounds ``LIVE_ROWS``.
    """

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    steps: tuple[Step, ...]
    temporaries: tuple[Temporary, ...]
    recipes: Graph
    constants: Array
    constant_starts: tuple[int, ...]
    outputs: tuple[TensorType, ...]
    axes: tuple[tuple[int, ...], ...] | None
    most_live_rows: Dim


@dataclass(frozen=True, eq=False)
class HostStage:
    """An op that runs in NumPy or its framework. ``graph`` takes ``reads`` and gives ``writes``."""

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    graph: Graph


@dataclass(frozen=True, eq=False)
class FlowStage:
    """A loop or a branch, as a ``node`` without operands. ``symbols`` are fixed in its ``bodies``.

    It ``reads`` the condition, and then the first inputs of a body.
    """

    reads: tuple[int, ...]
    writes: tuple[int, ...]
    node: Node
    symbols: frozenset[str]
    bodies: tuple[Body, ...]


Stage: TypeAlias = NativeStage | HostStage | FlowStage


@dataclass(frozen=True, eq=False)
class Body:
    """As in an ``Executable``, with values that are numbered afresh."""

    guarded: tuple[Node, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Label:
    """What a step computes: the nodes at ``origins`` in the graph, of which one may be ``main``."""

    kind: str
    bits: int
    main: int | None
    origins: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Executable:
    """``interface`` has the graph's inputs and guards, and nothing else of it.

    ``guarded`` has a node without operands for each set of guards within the graph. ``labels`` has
    one for each step of each native stage, and ``host_ops`` names the host stages that read data,
    both in order and with those of bodies.
    """

    interface: Graph
    guarded: tuple[Node, ...]
    stages: tuple[Stage, ...]
    outputs: tuple[int, ...]
    kernels: MachineCode
    scheduler: MachineCode
    labels: tuple[Label, ...]
    host_ops: tuple[str, ...]
