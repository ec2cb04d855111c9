"""What a microkernel is: a tile's shape, a layout of weights, and the loop that sums the tile."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, TypeAlias

import numpy as np

from graphq.ir import FLOAT, Array
from graphq.lowering.jit.function import Function, Variable
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.targets import Target
from graphq.lowering.jit.values import DType, Index, Value, minimum
from graphq.lowering.plan.filters import Encodings, Filter
from graphq.lowering.runtime.arena import ALIGNMENT

Scratch: TypeAlias = Callable[[DType, int], Pointer]
"""Reserves a thread's own memory for so many values."""

BYTES_IN_WORD = 4
WORDS_IN_LINE = ALIGNMENT // BYTES_IN_WORD


@dataclass(frozen=True)
class Microkernel(ABC):
    """Sums a *tile*: a few rows of data times a *panel*, which is a few vectors of outputs."""

    target: Target
    steps_at_once: int = 1
    """How many words of each output's weights it multiplies together."""
    unrolled: int = 1
    """How many times one turn of its loop does that."""

    features: ClassVar[tuple[str, ...]] = ()
    """It runs on a target that needs any one of these. With none it runs on all."""
    dtypes: ClassVar[tuple[DType, DType]]
    """Those of the data and the weights that it multiplies."""
    rate: ClassVar[float]
    """Its multiply-adds in each lane for one instruction, by which kernels choose a method."""
    takes_planes: ClassVar[bool] = False
    """Whether its panels are [word][output], and it finds their words by ``Panel.line``."""

    @classmethod
    def serves(cls, target: Target, encodings: Encodings | None) -> bool:
        dtypes = tuple(x.dtype for x in encodings) if encodings else (FLOAT, FLOAT)
        runs = not cls.features or any(name in target.needs for name in cls.features)
        return runs and dtypes == cls.dtypes

    @property
    def steps_in_turn(self) -> int:
        return self.steps_at_once * self.unrolled

    @abstractmethod
    def height(self, vectors: int) -> int:
        """The rows of a tile that is ``vectors`` wide."""

    @abstractmethod
    def pack(self, filter: Filter, taps: int) -> Packed:
        """A row's window is ``taps`` runs of data, each of which is contiguous in memory."""

    @abstractmethod
    def accumulate(self, panel: Panel, rows: Sequence[Pointer], ahead: Prefetch | None) -> Sums:
        """Writes the sums of ``(x - zero) * weight`` for the windows that start at ``rows``.

        There are at most ``height`` rows. Levels may be read up to 256 bytes past a run's end.
        """

    def for_tiles(self, panel: Panel, has_tiles: Value) -> Panel:
        """The form in which tiles of several rows read ``panel``, filled if it ``has_tiles``."""
        return panel


@dataclass(frozen=True)
class Packed:
    """``weights`` holds each group's panels in turn, as words of 32 bits.

    A group has ``outputs``, padded to ``padded``, and a panel has ``panel`` of them or the rest.
    Each output has ``steps`` words for each of the ``taps``, and its sum starts from ``first``.
    The order within a panel and any further ``tables`` are up to ``microkernel``, which reads them.
    It sets ``better_widened`` if this very layer would be faster with both operands held as int16.
    """

    microkernel: Microkernel
    weights: Array
    first: Array
    outputs: int
    padded: int
    panel: int
    taps: int
    steps: int
    tables: Mapping[str, Array] = field(default_factory=dict)
    better_widened: bool = False
    has_planes: bool = False

    def in_planes(self, lanes: int) -> Packed:
        """The first vector of every panel, then the second of every panel, and so on.

        A core reads memory faster in a few distant streams than in one. For a single group.
        """
        planes = np.zeros((self.panel // lanes, self.panels, self.depth, lanes), self.weights.dtype)
        words, size = self.weights.reshape(-1), self.panel * self.depth
        for number in range(self.panels):
            own = words[number * size :][:size].reshape(self.depth, -1, lanes).swapaxes(0, 1)
            planes[: len(own), number] = own
        return replace(self, weights=planes, has_planes=True)

    @property
    def depth(self) -> int:
        """The words of one output."""
        return self.taps * self.steps

    @property
    def panels(self) -> int:
        """How many each group has."""
        return -(-self.padded // self.panel)


@dataclass(frozen=True)
class Memory:
    """Where generated code finds the arrays of a ``Packed``, and the offset of each tap's data."""

    weights: Pointer
    first: Pointer
    taps: Pointer
    tables: Mapping[str, Pointer]
    scratch: Scratch


@dataclass(frozen=True)
class Panel:
    """In the function ``k``: ``vectors`` of the outputs of ``group``, from its output ``start``."""

    k: Function
    packed: Packed
    memory: Memory
    group: Index
    start: Index
    vectors: int

    @property
    def column(self) -> Index:
        """Its first output, among the padded ones of all groups."""
        return self.group * self.packed.padded + self.start

    @property
    def pitch(self) -> int:
        """The words from one line to the next."""
        return self.packed.microkernel.target.lanes * (
            1 if self.packed.has_planes else self.vectors
        )

    def line(self, offset: Index) -> list[Pointer]:
        """Each vector's words in the line at ``offset``, which is a multiple of ``pitch``."""
        packed, lanes = self.packed, self.packed.microkernel.target.lanes
        start, gap = self.column * packed.depth, lanes
        if packed.has_planes:
            start, gap = self.start // packed.panel * (packed.depth * lanes), packed.weights[0].size
        first = self.memory.weights + start + offset
        return [first + vector * gap for vector in range(self.vectors)]

    def unpacked(self, microkernel: Microkernel, weights: Pointer, steps: int) -> Panel:
        """The same outputs, with their ``weights`` elsewhere and in ``microkernel``'s layout."""
        memory = replace(self.memory, weights=weights, first=self.memory.first + self.column)
        packed = replace(self.packed, microkernel=microkernel, steps=steps, has_planes=False)
        return Panel(self.k, packed, memory, 0, 0, self.vectors)

    def tap_offset(self, tap: Index) -> Index:
        return self.memory.taps[tap] if self.packed.taps > 1 else 0


class Sums(ABC):
    """A tile's accumulators, which hold int32 or floats in whatever form the CPU has."""

    @abstractmethod
    def rows(self) -> list[Value]:
        """Each row's sums as one vector."""


@dataclass(frozen=True)
class Finished(Sums):
    totals: list[Value]

    def rows(self) -> list[Value]:
        return self.totals


class Prefetch:
    """Fetches what later tiles will read, a little at each ``step`` of a tile's loop."""

    def __init__(self, k: Function, start: Pointer, pace: Index) -> None:
        self._k, self._streams = k, list[tuple[Pointer, Variable, Value]]()
        self.add(start, pace)

    def add(self, start: Pointer, pace: Index) -> None:
        """From ``start`` on, ``pace`` values at each step, and at most a cache line."""
        line = ALIGNMENT // start.dtype.itemsize
        self._streams.append((start, self._k.variable(0), minimum(self._k.index(pace), line)))

    def step(self) -> None:
        for start, at, pace in self._streams:
            (start + at.get()).prefetch()
            at.set(at.get() + pace)
