"""Recurrent layers: the loop over time that follows the product with the inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir.encoding import Encoding
from graphq.ir.node import INT64, Array, Needs, Node, TensorType, primitive
from graphq.ir.ops.quantization import SMALLEST_SCALE
from graphq.ir.ops.segments import BOUNDS_OUT_OF_RANGE
from graphq.ir.size import ceil_div

GATES = {"lstm": 4, "gru": 3, "gru_reset_first": 3, "tanh": 1, "relu": 1}
"""In torch's order: input, forget, cell and output; or reset, update and new."""
REVERSED = {"forward": (False,), "reverse": (True,), "both": (False, True)}


@dataclass(frozen=True)
class Activations:
    """For one kind of value, which must also add, subtract and multiply."""

    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    relu: Callable[[Any], Any]

    def stepped(
        self, cell: str, given: Sequence[Any], fed: Sequence[Any], memory: Any
    ) -> tuple[Any, Any]:
        """The output and the memory, from each gate's share of the input and of the last output.

        The memory is an LSTM's cell state, and any other cell's output.
        """
        sums = [a + b for a, b in zip(given, fed, strict=True)]
        if cell == "lstm":
            memory = self.sigmoid(sums[1]) * memory + self.sigmoid(sums[0]) * self.tanh(sums[2])
            return self.sigmoid(sums[3]) * self.tanh(memory), memory
        if GATES[cell] == 1:
            output = getattr(self, cell)(sums[0])
        else:
            new = self.tanh(given[2] + self.sigmoid(sums[0]) * fed[2] if cell == "gru" else sums[2])
            output = new + self.sigmoid(sums[1]) * (memory - new)
        return output, output


@dataclass(frozen=True)
class Arrays(Activations):
    """What ``recurrent`` needs of NumPy or a framework. ``largest`` keeps the last axis."""

    xp: Any
    concat: Callable[[Sequence[Any], int], Any]
    largest: Callable[[Any], Any]

    def recurrent(self, *operands: Any, cell: str, direction: str, state_bits: int) -> Any:
        inputs, weight, bias, state, lengths, *projection = operands
        if bool(((lengths < 0) | (lengths > inputs.shape[0])).any()):
            raise GraphqError(BOUNDS_OUT_OF_RANGE)
        results, count = [], len(REVERSED[direction])
        for at, is_reversed in enumerate(REVERSED[direction]):
            weights = [_pieces(x, count, 0)[at] for x in (weight, bias, *projection)]
            given, step = _pieces(inputs, count, 2)[at], self._step(cell, state_bits, *weights)
            rows = self._run(step, given, state[at], lengths[:, None], weight.shape[1], is_reversed)
            results.append(self.concat([row[None] for row in rows], 0))
        return self.concat(results, 2)

    def _run(
        self, step: Any, given: Any, state: Any, lengths: Any, width: int, is_reversed: bool
    ) -> list[Any]:
        zeros, times = self.xp.zeros_like(state[:, :width]), range(given.shape[0])
        outputs = [zeros] * len(times)
        for time in reversed(times) if is_reversed else times:
            new, exists = step(given[time], state), lengths > time
            outputs[time] = self.xp.where(exists, new[:, :width], zeros)
            state = self.xp.where(exists, new, state)
        padded = self.concat([state, zeros], 1)
        return outputs + [padded[:, at : at + width] for at in range(0, state.shape[1], width)]

    def _step(
        self, cell: str, bits: int, weight: Any, bias: Any, *projection: Any
    ) -> Callable[[Any, Any], Any]:
        width, gates = weight.shape[1], GATES[cell]

        def times(x: Any, matrix: Any) -> Any:
            if bits:
                scale = (self.largest(abs(x)) / Encoding(bits).reach).clip(SMALLEST_SCALE)
                x = self.xp.round(x / scale) * scale
            return x @ matrix.T

        def step(inputs: Any, state: Any) -> Any:
            last, given = state[:, :width], _pieces(inputs, gates, 1)
            fed = _pieces(times(last, weight) + bias, gates, 1)
            if cell == "gru_reset_first":
                reset = self.sigmoid(given[0] + fed[0]) * last
                fed[2] = times(reset, weight[2 * width :]) + bias[2 * width :]
            if cell != "lstm":
                return self.stepped(cell, given, fed, last)[0]
            output, memory = self.stepped(cell, given, fed, state[:, width:])
            return self.concat([times(output, *projection) if projection else output, memory], 1)

        return step


def _pieces(x: Any, count: int, axis: int) -> list[Any]:
    size, before = x.shape[axis] // count, [slice(None)] * axis
    return [x[(*before, slice(at * size, (at + 1) * size))] for at in range(count)]


def _largest(x: Array) -> Array:
    return np.asarray(x.max(-1, keepdims=True))


NUMPY = Arrays(
    lambda x: 1 / (1 + np.exp(-x)), np.tanh, lambda x: x.clip(0), np, np.concatenate, _largest
)


@primitive(NUMPY.recurrent)
def recurrent(
    needs: Needs,
    inputs: TensorType,
    weight: TensorType,
    bias: TensorType,
    state: TensorType,
    lengths: TensorType,
    projection: TensorType | None = None,
    *,
    cell: str,
    direction: str = "forward",
    state_bits: int = 0,
) -> TensorType:
    """One layer, on ``inputs`` of (time, batch, directions * gates * units).

    The weight is (directions * gates * units, width), and an LSTM's projection is
    (directions * width, units). ``state`` is (directions, batch, ...): the last output, and after
    it an LSTM's cell state. Each row ends at its length, and has zeros from there on.

    The result is (time + some, batch, directions * width). Its last steps hold the final state, a
    width at a time. With ``state_bits``, each row that meets a weight is first rounded to so many,
    on a symmetric scale of its own.
    """
    weights = [weight, *([projection] if projection else [])]
    needs.floats(inputs, bias, state, *weights)
    needs.that(cell in GATES and direction in REVERSED, "its cell or direction is not known")
    needs.that(state_bits in (0, 8, 16), "state_bits must be 0, 8 or 16")
    for each in weights:
        fixed = all(isinstance(size, int) and size > 0 for size in each.shape)
        needs.that(fixed and each.rank == 2, f"{each} must be a fixed matrix, and not be empty")
    ranks = inputs.rank, bias.rank, state.rank, lengths.rank
    needs.that(ranks == (3, 1, 3, 1), "an operand has the wrong rank")
    needs.that(lengths.dtype == INT64, "the lengths must be int64")
    (rows, width), count = weight.shape, len(REVERSED[direction])
    units = rows // (count * GATES[cell])
    fits = projection.shape == (count * width, units) if projection else units == width
    fits &= rows == count * GATES[cell] * units and (cell == "lstm" or not projection)
    needs.that(fits and bias.shape == (rows,), "its weights must fit its cell and each other")
    held = width + units * (cell == "lstm")
    time, batch, features = inputs.shape
    needs.equal(features, rows, "the inputs must match the weight")
    for size, wanted in zip(state.shape, (count, batch, held), strict=True):
        needs.equal(size, wanted, "the initial state must match the layer and the batch")
    needs.equal(lengths.shape[0], batch, "each row of the batch needs one length")
    return TensorType(inputs.dtype, (time + ceil_div(held, width), batch, count * width))


def recurrent_weights(layer: Node) -> tuple[Node, ...]:
    """The weight, and the projection if there is one."""
    return layer.inputs[1], *layer.inputs[5:]
