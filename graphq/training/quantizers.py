"""Fake quantization, in the ordinary ops that torch and Paddle have in common.

A quantizer keeps its state in a layer of the model, so checkpoints and devices need no help.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from graphq.ir import FLOAT, Encoding
from graphq.ir.ops.quantization import SMALLEST_SCALE
from graphq.quant.choice.schemes import PerRow, Scheme, Static
from graphq.quant.config import QConfig
from graphq.quant.ranges import WIDE_HEADROOM, blended, finest_step, symmetric_step
from graphq.training.backend import Backend, Layer, Layout, Tensor

_MOMENTUM = 0.1


def fake_quantized(xp: Any, x: Tensor, step: Tensor, least: Any, most: Any) -> Tensor:
    """``x`` at the nearest of the levels ``least`` to ``most``.

    The gradient passes straight through the rounding, to ``x`` and to ``step``, and stops at ``x``
    where it is clipped.
    """
    level = x / step
    nearest = xp.round(level.detach())
    if isinstance(least, int):
        kept = xp.clip(nearest, least, most)
    else:
        kept = xp.minimum(xp.maximum(nearest, least), most)
    return xp.where(kept == nearest, nearest + (level - level.detach()), kept) * step


def by_row(xp: Any, x: Tensor, encoding: Encoding) -> Tensor:
    """``x`` with a symmetric scale for each row."""
    step = symmetric_step(encoding, xp.amax(abs(x.detach()), -1, True), xp)
    return fake_quantized(xp, x, step, -encoding.reach, encoding.reach)


@dataclass(eq=False)
class State:
    """The tensors ``<name>_<part>`` of a layer."""

    backend: Backend
    layer: Layer
    name: str

    def __getitem__(self, part: str) -> Tensor:
        return getattr(self.layer, f"{self.name}_{part}", None)

    def add(self, part: str, shape: tuple[int, ...], model: Layer, learned: bool = False) -> None:
        values = np.zeros(shape, FLOAT)
        self.backend.add_state(self.layer, f"{self.name}_{part}", values, model, learned)


@dataclass(eq=False)
class ActivationQuantizer:
    """Its ``range`` has a row each for the channels' least, greatest and mean values.

    The channels' ranges are ``blended`` with ``exponent``. Each is a moving ``average``, or one
    that jumps to each ``peak``, or the ``widest`` ever seen.
    """

    state: State
    encoding: Encoding
    symmetric: bool
    exponent: float
    follows: Literal["average", "peak", "widest"] = "average"

    @property
    def batches(self) -> float:
        return float(self.state["batches"].sum())

    def __call__(self, x: Tensor, axis: int, observe: bool) -> Tensor:
        backend, xp = self.state.backend, self.state.backend.xp
        axis %= x.ndim
        exact = backend.cast(x, xp.float32)
        if observe:
            self._update(backend.largest(self._measured(exact.detach(), axis)))
        if 0 in x.shape:
            return x
        known = self.state["range"]
        if not observe and not self.batches:
            known = self._measured(exact.detach(), axis) * _signs(xp, known)
        step, zero = (v.reshape([-1, *[1] * (x.ndim - 1 - axis)]) for v in self._grid(known))
        if self.encoding.sharing == "row":
            rounded = by_row(xp, (exact - zero) / step, self.encoding) * step + zero
        else:
            least, most = self.encoding.low - zero, self.encoding.high - zero
            rounded = fake_quantized(xp, exact, step, least, most)
        return backend.cast(rounded, x.dtype)

    def steps(self) -> Tensor:
        """What is folded into the weights that read the tensor."""
        return self._grid(self.state["range"])[0].detach()

    def scheme(self) -> Scheme:
        step, zero = map(self.state.backend.numpy, self._grid(self.state["range"]))
        if self.encoding.sharing == "row":
            return PerRow(self.encoding, step, zero)
        return Static.of(self.encoding, step.reshape(()) if step.size == 1 else step, zero)

    def _measured(self, x: Tensor, axis: int) -> Tensor:
        """As the range, with the least values negated so that wider is greater."""
        xp = self.state.backend.xp
        if 0 in x.shape:
            return self.state["range"] * _signs(xp, self.state["range"])
        x = x.unsqueeze(0)
        axes = [i for i in range(x.ndim) if i != axis + 1 or self.encoding.sharing == "tensor"]
        return xp.stack([-xp.amin(x, axes), xp.amax(x, axes), xp.mean(x, axes)]).reshape([3, -1])

    def _update(self, seen: Tensor) -> None:
        backend, xp = self.state.backend, self.state.backend.xp
        signs, batches = _signs(xp, self.state["range"]), self.state["batches"]
        old = self.state["range"] * signs
        # A plain mean at first, so that the starting value leaves no trace.
        new = old + (seen - old) * xp.clip(1 / (batches + 1), _MOMENTUM)
        if self.follows != "average":
            widest = xp.maximum(seen, new if self.follows == "peak" else old)
            new = xp.concat([widest[:2], new[2:]])
        # One overflow, as mixed precision has now and then, must not spoil the range for good.
        finite = xp.isfinite(seen.sum())
        backend.assign(self.state["range"], xp.where(finite, new, old) * signs)
        backend.assign(batches, batches + backend.cast(finite, batches.dtype))

    def _grid(self, known: Tensor) -> tuple[Tensor, Tensor]:
        """Each channel's step and zero point, or with a scale for each row, step and centre."""
        backend, xp = self.state.backend, self.state.backend.xp
        low, high, mean = backend.cast(known, xp.float32).unbind()
        if self.encoding.sharing == "row":
            reach = xp.clip(xp.maximum(high - mean, mean - low), SMALLEST_SCALE)
            return blended(reach / reach.max(), self.exponent, xp), mean.clone()
        below, above = (blended(xp.clip(reach, 0), self.exponent, xp) for reach in (-low, high))
        above = above + backend.cast(below + above == 0, xp.float32)  # nothing ever fired
        if self.encoding.is_wide:
            below, above = below * WIDE_HEADROOM, above * WIDE_HEADROOM
        if (learned := self.state["log_scale"]) is not None:
            factors = xp.exp(backend.cast(learned, xp.float32)).reshape([2, -1])
            below, above = below * factors[0], above * factors[1]
        step = finest_step(self.encoding, below, above, self.symmetric, xp)
        if self.symmetric:
            return step, xp.full_like(step, self.encoding.middle)
        zero = below / step + self.encoding.low
        return step, xp.round(zero.detach()) + (zero - zero.detach())


def _signs(xp: Any, known: Tensor) -> Tensor:
    ones = xp.ones_like(known)
    return xp.concat([-ones[:1], ones[1:]])


@dataclass(eq=False)
class WeightQuantizer:
    """Rounds a weight as it is deployed: times the steps of ``source`` and the scale of ``norm``.

    The extreme levels are always in use, so the scale can be read back from the rounded values.
    """

    state: State
    config: QConfig
    source: ActivationQuantizer | None = None
    norm: Layer | None = None

    def __call__(self, weight: Tensor, layout: Layout) -> Tensor:
        """In float32."""
        xp = self.state.backend.xp
        grouped = layout.grouped(self.state.backend.cast(weight, xp.float32))
        folded = self._folded(layout)
        deployed = grouped * folded
        step, zero = self._grid(deployed.detach(), layout)
        encoding = self.config.weight_encoding
        rounded = fake_quantized(xp, deployed, step, encoding.low - zero, encoding.high - zero)
        return (rounded / folded).reshape(weight.shape)

    def _folded(self, layout: Layout) -> Tensor:
        backend, xp = self.state.backend, self.state.backend.xp
        inputs, outputs = [layout.groups, 1, -1, 1], [layout.groups, -1, 1, 1]
        if layout.transposed:
            inputs, outputs = outputs, inputs
        factor: Any = 1.0
        if self.source is not None:
            steps = self.source.steps()
            factor = (steps / steps.max()).reshape(inputs)
        if self.norm is not None:
            scale = abs(backend.cast(backend.norm_scale(self.norm).detach(), xp.float32))
            if layout.shard is not None and layout.shard.split == "outputs":
                scale = layout.shard.own(scale)
            factor = factor * xp.clip(scale, 1e-12).reshape(outputs)
        return factor

    def _grid(self, deployed: Tensor, layout: Layout) -> tuple[Tensor, Any]:
        xp = self.state.backend.xp
        whole = self.config.weight_granularity == "tensor"
        axes = [0, 1, 2, 3] if whole else [1 if layout.transposed else 2, 3]
        reach = xp.clip(xp.stack([xp.amax(x, axes, True) for x in (-deployed, deployed)]), 0)
        if layout.shard is not None and (whole or layout.shard.split == "inputs"):
            reach = layout.shard.largest(reach)
        below, above = reach.unbind()
        encoding, symmetric = self.config.weight_encoding, self.config.weight_symmetric
        step = finest_step(encoding, below, above, symmetric, xp)
        zero = encoding.middle if symmetric else xp.round(below / step) + encoding.low
        if (learned := self.state["log_scale"]) is not None:
            learned = self.state.backend.cast(learned, xp.float32).reshape(step.shape)
            step = step * xp.exp(learned - xp.clip(learned.detach(), 0))  # it only ever narrows
        return step, zero
