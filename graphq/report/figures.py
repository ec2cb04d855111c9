"""The report as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from graphq.ir import Graph
from graphq.notes import Histogram, Speed


@dataclass(frozen=True)
class Layer:
    """A layer or host op with weights. A figure that was not measured is None.

    Its ``precision`` is ``int16`` if either of ``activation_bits`` and ``weight_bits`` is 16.
    ``alone_db`` and ``accumulated_db`` are its output's signal-to-noise ratio against float, with
    only this layer quantized and with all before it too. ``clipped`` is the share of its input's
    values outside their range. ``seconds`` is its kernel's time, with what is ``fused`` into it.
    """

    name: str
    op: str
    precision: Literal["int8", "int16", "float"]
    reason: str
    scales: str = ""
    fused: tuple[str, ...] = ()
    kernel: str = ""
    multiply_adds: int = 0
    seconds: float | None = None
    alone_db: float | None = None
    accumulated_db: float | None = None
    clipped: float | None = None
    histogram: Histogram | None = None
    activation_bits: int | None = None
    weight_bits: int | None = None


@dataclass(frozen=True)
class Kernel:
    """A kernel that holds no ``Layer``: a pool, a norm or attention, for instance."""

    name: str
    ops: tuple[str, ...]
    layers: tuple[str, ...]
    seconds: float | None


@dataclass(frozen=True, repr=False)
class Figures:
    """Times and multiply-adds are for inputs of ``shapes``, which are the example's.

    ``sqnr_db`` and ``worst_sqnr_db`` are the output's signal-to-noise ratio against the user's own
    model, for a typical and for the worst of the inputs that it was ``measured_on``.
    """

    layers: tuple[Layer, ...]
    other_kernels: tuple[Kernel, ...]
    host_ops: tuple[str, ...]
    rules: Mapping[str, int]
    messages: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    sqnr_db: float | None
    seconds: float | None
    weight_bytes: int
    _before: tuple[Graph, ...]
    _after: tuple[Graph, ...]
    worst_sqnr_db: float | None = None
    measured_on: str = ""
    speed: Speed | None = None

    @property
    def float_seconds(self) -> float | None:
        """One call of the user's own model, timed when it was quantized in this process."""
        return None if self.speed is None else self.speed.float_seconds

    @property
    def speed_up(self) -> float | None:
        """How many times as long that took as a call of the quantized model."""
        return None if self.speed is None else self.speed.float_seconds / self.speed.seconds

    @property
    def int8_fraction(self) -> float:
        """The share of the layers' multiply-adds that run in integers, of 8 or 16 bits."""
        total = sum(layer.multiply_adds for layer in self.layers)
        integer = sum(layer.multiply_adds for layer in self.layers if layer.precision != "float")
        return integer / total if total else 0.0
