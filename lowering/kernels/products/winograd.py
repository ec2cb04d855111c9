"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3), in integers.

A patch of 6x6 inputs becomes 36 values of 16 bits, each of which meets its own matrix of weights,
and the 36 sums become 4x4 results. The transforms are scaled to whole numbers, so the results come
out 576 times too large, modulo 2**32. The 9 in that has an inverse and the 64 is a shift, which
makes the sums exactly those of the plain convolution while they stay below 2**25. An operand of
16 bits is cut into two digits of a byte, and each pair of digits takes a pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, INT16, INT32, UINT8, Array
from graphq.ir.size import ceil_div, smaller
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.targets import Target
from graphq.lowering.jit.values import Index, Value, literal, maximum, minimum
from graphq.lowering.kernels.kernel import Kernel, Span, is_outside
from graphq.lowering.kernels.points import Frame, finish
from graphq.lowering.kernels.products.padding import zero_pixel
from graphq.lowering.kernels.products.tiles import sweep
from graphq.lowering.microkernels import lanewise_for, microkernel_for
from graphq.lowering.microkernels.interface import Prefetch, Sums
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.microkernels.passes import RADIX, joined_passes, signed_digits
from graphq.lowering.plan.filters import BYTES, WORDS, Filter, has_sums_below
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.runtime.tasks import Grid

_IN, _OUT = 6, 4
_POINTS = _IN * _IN
_WEIGHT_TRANSFORM = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]], FLOAT
)
_INVERSE_OF_9 = pow(9, -1, 2**32)
_EXACT_SUMS = 2**25
_SAVING = 4
"""How many times fewer multiplications there are."""
_SCRATCH_BYTES = 560 << 10
"""What a task's patches and sums may take of the second-level cache."""

_Pass = tuple[int, int]
"""Which digit of the data meets which of the weights, counting from the lower one."""


def _data_transform(d: Sequence[Value]) -> list[Value]:
    a, b = d[4] - (d[2] << 2), d[3] - (d[1] << 2)
    c, e = d[4] - d[2], d[3] - d[1]
    first, last = ((d[0] - d[2]) << 2) + c, d[5] - d[3] - (e << 2)
    return [first, a + b, a - b, c + (e + e), c - (e + e), last]


def _sum_transform(m: Sequence[Value]) -> list[Value]:
    a, b, c, d = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [m[0] + a + c, b + (d + d), a + (c << 2), b + ((d + d + m[5]) << 2)]


def suits(filter: Filter, target: Target) -> bool:
    """Whether it is exact for this layer, and should be faster.

    The weights grow eightfold, so it pays only while they are few. The more that it gains on the
    plain product, the longer that holds.
    """
    plain = (filter.window, filter.stride, filter.dilation, filter.groups)
    if not filter.encodings or plain != ((3, 3), (1, 1), (1, 1), 1):
        return False
    words, of_bytes = lanewise_for(target, WORDS), microkernel_for(target, BYTES)
    gain = _SAVING * words.rate / of_bytes.rate
    outputs, inputs = filter.weight.shape[:2]
    fewest, most = (16, 256 * 256) if gain > 2 else (48, 128 * 128)
    is_large = inputs * outputs * filter.weight.itemsize > most
    if gain < 2 or inputs < fewest or outputs <= target.lanes or is_large:
        return False
    return all(has_sums_below(_EXACT_SUMS, digit, BYTES) for digit in _weight_digits(filter))


def _weight_digits(filter: Filter) -> list[Array]:
    return signed_digits(filter.weight) if filter.weight.itemsize > 1 else [filter.weight]


def _data_digit(levels: Value, digit: int) -> Value:
    if levels.dtype != UINT8:
        levels = levels >> 8 if digit else levels & 0xFF
    return levels.cast(INT16)


def _packed(weight: Array, width: int) -> Array:
    """[panel][point][pair of inputs][output], in words of two weights."""
    outputs, inputs = weight.shape[:2]
    weight = np.pad(weight, ((0, -outputs % width), (0, inputs % 2), (0, 0), (0, 0)))
    points = np.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM) @ weight.reshape(-1, 9).T
    words = points.astype(INT16).view(INT32).reshape(_POINTS, -1, width, weight.shape[1] // 2)
    return np.asarray(words.transpose(1, 0, 3, 2))


def winograd(k: Kernel, fusion: Fusion) -> None:
    filter, lanes = fusion.attrs["filter"], k.target.lanes
    outputs, inputs = filter.weight.shape[:2]
    width = (3 if -(-outputs // lanes) == 3 else 2) * lanes
    microkernel = lanewise_for(k.target, WORDS)
    digits, data_digits = _weight_digits(filter), filter.zero.itemsize
    weights, height = (
        [_packed(digit, width) for digit in digits],
        microkernel.height(width // lanes),
    )
    panels, _, steps, _ = weights[0].shape
    passes = list(itertools.product(range(data_digits), range(len(digits))))
    counts = (fusion.shape[0], *(ceil_div(size, _OUT) for size in fusion.shape[2:]))
    patches = Frame(k, counts, None, range(3))
    pitch = inputs + -inputs % (2 * lanes)
    # One cache line more keeps the patches of a tile from falling into the same cache sets.
    data_size, sums_size = _POINTS * pitch + 32, _POINTS * width + 16
    data_bytes, sums_bytes = 2 * data_size * data_digits, 4 * sums_size * len(passes)
    most_steps = max(_SCRATCH_BYTES // (data_bytes + sums_bytes) // height, 2)
    cost = (_POINTS * inputs + 600) * len(passes)
    bias = sum(each.size for each in weights) - patches.rows * data_bytes
    task = k.task(Grid(1, patches.rows, cost, panels, height, most_steps, bias, rounds=1))
    most = smaller(patches.rows, most_steps * height)
    work = _Work(
        Frame.along(k, fusion.shape, 1),
        fusion,
        microkernel,
        patches,
        pitch,
        width,
        [k.scratch(INT16, most * data_size) for _ in range(data_digits)],
        data_size,
        {each: k.scratch(INT32, most * sums_size) for each in passes},
        sums_size,
    )
    first, count = task.rows[0], task.rows[1] - task.rows[0]
    with k.loop(0, count) as patch:
        for digit in range(data_digits):
            work.transform_data(first, patch, digit)
    packed, starts = [k.constant(each) for each in weights], {}
    for of_data, of_weight in passes:
        zero = (filter.zero >> 8 * of_data).astype(UINT8)
        start = microkernel.first_sums(replace(filter, weight=digits[of_weight], zero=zero))
        starts[of_data, of_weight] = k.constant(np.pad(start, (0, width)) * INT32.type(576))
    with k.loop(*task.columns) as panel:
        for span in k.block_spans(panel, outputs, width):
            for each in passes:
                work.multiply(
                    each, packed[each[1]] + panel * weights[0][0].size, steps, count, span
                )
            with k.loop(0, count) as patch:
                own = {each: start + span.start for each, start in starts.items()}
                work.transform_sums(first, patch, span, own)


@dataclass(frozen=True)
class _Work:
    """``data`` and ``sums`` are scratch, and each size is that of one patch's 36 points."""

    frame: Frame
    fusion: Fusion
    microkernel: Lanewise
    patches: Frame
    pitch: int
    width: int
    data: Sequence[Pointer]
    data_size: int
    sums: Mapping[_Pass, Pointer]
    sums_size: int

    def transform_data(self, first: Value, patch: Index, digit: int) -> None:
        k, x, filter = self.frame.k, self.fusion.operand_view(0), self.fusion.attrs["filter"]
        batch, *corner = self.patches.coordinates(first + patch).values()
        top, left = (
            k.index(at * _OUT - k.size(before))
            for at, (before, _) in zip(corner, filter.padding, strict=True)
        )
        lanes, pitch, zeros = 2 * k.target.lanes, self.pitch, zero_pixel(k, filter)
        image = k.pointer(x.buffer) + k.size(x.offset) + batch * k.size(x.strides[0])
        points = self.data[digit] + patch * self.data_size
        with k.loop(0, _IN) as i:
            line, beyond = image + (top + i) * k.size(x.strides[2]), top + i
            pixels = [
                (line + (left + j) * k.size(x.strides[3])).unless(
                    is_outside(beyond, k.size(x.shape[2]))
                    | is_outside(left + j, k.size(x.shape[3])),
                    zeros,
                )
                for j in range(_IN)
            ]
            with k.loop(0, pitch, lanes) as at:
                values = [_data_digit((pixel + at).load(lanes), digit) for pixel in pixels]
                for j, value in enumerate(_data_transform(values)):
                    (points + (i * _IN * pitch + at) + j * pitch).store(value)
        with k.loop(0, _IN * pitch, lanes) as at:
            column = [points + at + i * _IN * pitch for i in range(_IN)]
            values = _data_transform([pointer.load(lanes) for pointer in column])
            for pointer, value in zip(column, values, strict=True):
                pointer.store(value)

    def multiply(self, digits: _Pass, panel: Pointer, steps: int, count: Value, span: Span) -> None:
        k, lanes = self.frame.k, self.frame.k.target.lanes
        width, vectors, turn = self.width, -(-span.lanes // lanes), 2 - steps % 2
        height = self.microkernel.height(vectors)
        tiles = maximum(count // height, 1)
        pace = (tiles + turn * width - 1) // tiles
        with k.loop(0, _POINTS) as point:
            weights = panel + point * steps * width
            ahead = Prefetch(k, weights + 2 * steps * width, pace)

            def tile(rows: Sequence[Index]) -> Sums:
                data = self.data[digits[0]] + point * self.pitch
                starts = [(data + row * self.data_size).view(INT32) for row in rows]
                zeros = [literal(k, 0, INT32, lanes)] * vectors
                sums = self.microkernel.accumulators(k, len(rows), zeros)
                with k.loop(0, steps, turn) as step:
                    for i in range(turn):
                        line = (weights + step * width + i * width).load(vectors * lanes)
                        sums.add_all([start + step + i for start in starts], line.split(lanes))
                    ahead.step()
                return sums

            def keep(row: Index, sums: Value) -> None:
                (self.sums[digits] + point * width + row * self.sums_size).store(sums)

            sweep(k, (0, count), height, tile, keep, unrolled=True, evenly=True, singles=False)

    def transform_sums(
        self, first: Value, patch: Index, span: Span, starts: Mapping[_Pass, Pointer]
    ) -> None:
        k, shape = self.frame.k, self.fusion.shape
        width, lanes = self.width, max(span.lanes, k.target.lanes)
        sums = [self.sums[each] + patch * self.sums_size for each in starts]
        for points, start in zip(sums, starts.values(), strict=True):
            self._transform_columns(points, start, lanes)
        batch, top, left = map(k.index, self.patches.coordinates(first + patch).values())
        top, left, height, across = top * _OUT, left * _OUT, k.size(shape[2]), k.size(shape[3])
        with k.loop(0, minimum(height - top, _OUT)) as i:
            lines = [
                [(points + i * _IN * width + j * width).load(lanes) for j in range(_IN)]
                for points in sums
            ]
            row = (batch * height + top + i) * across + left
            for j, values in enumerate(zip(*map(_sum_transform, lines), strict=True)):
                with k.when(left + j < across):
                    exact = [(value * _INVERSE_OF_9) >> 6 for value in values]
                    total = joined_passes(exact, [RADIX ** sum(each) for each in starts])
                    finish(self.frame, self.fusion, row + j, span, total.cast(FLOAT))

    def _transform_columns(self, points: Pointer, start: Pointer, lanes: int) -> None:
        k, width = self.frame.k, self.width
        # Every result takes point (1, 1) exactly once, so the sums' start goes in there.
        (points + (_IN + 1) * width).store(
            (points + (_IN + 1) * width).load(lanes) + start.load(lanes)
        )
        with k.loop(0, _IN * width, width) as at:
            column = [points + at + i * _IN * width for i in range(_IN)]
            values = _sum_transform([pointer.load(lanes) for pointer in column])
            for pointer, value in zip(column, values, strict=False):
                pointer.store(value)
