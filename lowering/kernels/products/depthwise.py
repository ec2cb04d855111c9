"""Depthwise convolution in 1 or 2 dimensions.

A task walks down a strip of the image, one block of channels wide, and keeps the lines that it
needs in a ring. Where the dot product of bytes is quick, each word of a line holds one channel's
bytes from four rows, so one product covers a column of the window. Where only that of 16 bits is,
or an operand has 16, a word holds two rows; with 16 in both, the weights take two passes. Otherwise
a line is one row, as floats, in which sums of bytes are still exact. Where words have a row to
spare, two rows of the result share their lines, and differ in where their weights lie in a word.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from graphq.ir import FLOAT, INT16, INT32, UINT8, Array
from graphq.ir.size import ceil_div, larger
from graphq.lowering.jit.memory import Pointer
from graphq.lowering.jit.targets import Target
from graphq.lowering.jit.values import Index, Value, joined, maximum, minimum, where
from graphq.lowering.kernels.kernel import Kernel, Span, Task, is_outside
from graphq.lowering.kernels.points import Frame, finish, load_constants
from graphq.lowering.kernels.products.padding import inside_range, zero_pixel
from graphq.lowering.kernels.products.tiles import Spill
from graphq.lowering.microkernels import lanewise_for, passes_for
from graphq.lowering.microkernels.interface import Sums
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.microkernels.passes import Passes, joined_passes
from graphq.lowering.plan.filters import WORDS, Filter
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.views import View
from graphq.lowering.runtime.tasks import Grid

_RING_BYTES = 18 << 10
_LINES_AHEAD = 2
_MOST_UNROLLED = 10


def depthwise(k: Kernel, fusion: Fusion) -> None:
    x, filter = _in_two_dimensions(fusion.operand_view(0), fusion.attrs["filter"])
    passes = _passes(filter, k.target)
    microkernel = passes.inner if passes else _microkernel(filter, k.target)
    depth = microkernel.in_word
    channels, block = len(filter.zero), k.target.block
    batch, width = fusion.shape[0], fusion.shape[-1]
    height = fusion.shape[2] if len(fusion.shape) > 3 else 1
    ring = _Ring.of(k, filter, depth, min(block, channels + -channels % k.target.lanes))
    strips = ceil_div(width, ring.strip)
    vectors = ring.lanes // k.target.lanes
    cost = ceil_div(width * vectors * (ring.words + 10), larger(strips, 1))
    columns = strips * -(-channels // block)
    bias, halo = channels - batch * height * width, ring.lines + ring.phases - 2
    task = k.task(Grid(batch, height, cost, columns, column_bias=bias, fewest_steps=6 * halo + 1))
    frame = Frame.along(k, fusion.shape, 1)
    digits = []
    for digit in _digits(filter, passes):
        weights = k.constant(_packed(digit, ring, block))
        first = np.pad(microkernel.first_sums(digit), (0, block))
        digits.append((weights, k.constant(first.astype(weights.dtype))))
    with k.loop(*task.columns) as column:
        number = k.divide(column, strips)
        left = k.index(column - number * k.size(strips)) * ring.strip
        pixels = minimum(k.size(width) - left, ring.strip)
        for span in k.block_spans(number, channels, block):
            own = [x + number * ring.phases * ring.words * block for x, _ in digits]
            span = replace(span, lanes=max(span.lanes, k.target.lanes), count=_count(span))
            strip = _Strip(
                frame, fusion, microkernel, passes, x, filter, ring, task, span, left, pixels
            )
            starts = [first + span.start for _, first in digits]
            strip.write(list(zip(own, starts, strict=True)), k.size(height), k.size(width))


def _passes(filter: Filter, target: Target) -> Passes | None:
    if not filter.encodings or (filter.bits <= 8 and not _is_quicker_in_words(filter, target)):
        return None
    return passes_for(target, filter.encodings, WORDS)


def _is_quicker_in_words(filter: Filter, target: Target) -> bool:
    """At the same rate words load less, and narrow vectors have ports to spare for the sums."""
    is_as_quick = lanewise_for(target, WORDS).rate >= _microkernel(filter, target).rate
    return is_as_quick and target.lanes <= 8 and filter.window[0] > 1


def _digits(filter: Filter, passes: Passes | None) -> list[Filter]:
    """What each pass multiplies by, with the zero point as it sees that."""
    if not passes:
        return [filter]
    zero = filter.zero.astype(INT32) - passes.data_offset
    return [replace(filter, weight=x, zero=zero) for x in passes.weight_digits(filter.weight)]


def _microkernel(filter: Filter, target: Target) -> Lanewise:
    floats = lanewise_for(target, None)
    if not filter.encodings:
        return floats
    return max(floats, lanewise_for(target, filter.encodings), key=lambda each: each.rate)


def _count(span: Span) -> Index | None:
    return 1 if span.lanes == 1 else span.count


def _in_two_dimensions(x: View, filter: Filter) -> tuple[View, Filter]:
    if len(filter.window) == 2:
        return x, filter
    return x.reshaped((*x.shape[:2], 1, x.shape[2])), replace(
        filter,
        weight=filter.weight[:, :, None],
        stride=(1, *filter.stride),
        padding=((0, 0), *filter.padding),
        dilation=(1, *filter.dilation),
    )


def _packed(filter: Filter, ring: _Ring, block: int) -> Array:
    """[block][phase][band][window column][channel], in words."""
    weight = np.pad(filter.weight[:, 0], ((0, -len(filter.weight) % block), (0, 0), (0, 0)))
    rows, columns = filter.window
    banded = np.zeros((len(weight), ring.phases, ring.bands * ring.depth, columns), weight.dtype)
    for phase in range(ring.phases):
        banded[:, phase, phase : phase + rows] = weight
    words = banded.reshape(-1, block, ring.phases * ring.bands, ring.depth, columns)
    words = words.transpose(0, 2, 4, 1, 3)
    return np.ascontiguousarray(words).view(INT32) if ring.depth > 1 else words.astype(FLOAT)


@dataclass(frozen=True)
class _Ring:
    """Line ``n`` starts ``n * unit`` rows down, and holds ``depth`` rows of the window.

    A result's ``bands`` lie ``gap`` lines apart, and have so many ``words`` of weights. Its window
    starts at one of ``phases`` rows within its first line.
    """

    memory: Pointer
    depth: int
    bands: int
    words: int
    unit: int
    phases: int
    gap: int
    lines: int
    lanes: int
    tile: int
    strip: int
    length: int

    @classmethod
    def of(cls, k: Kernel, filter: Filter, depth: int, lanes: int) -> _Ring:
        (down, across), (tall, wide) = filter.stride, filter.dilation
        bands = -(-filter.window[0] // depth)
        unit = math.gcd(down, depth * tall) if bands > 1 else down
        has_spare_row = 1 < filter.window[0] < bands * depth and tall == 1
        unit, phases = (2, 2) if unit == 1 and has_spare_row else (unit, 1)
        gap, words = depth * tall // unit, bands * filter.window[1]
        lines = (bands - 1) * gap + 1
        vectors = lanes // k.target.lanes
        # Weights that all fit in registers stay there. Otherwise pixels share their loading.
        resident = vectors * (words + 4) <= k.target.registers - 4
        tile = (
            4 // vectors if resident and bands == 1 else min(8, k.target.registers // 2 // vectors)
        )
        strip = max(_RING_BYTES // (lines * lanes * 4 * across), 16) // tile * tile
        length = (strip - 1) * across + (filter.window[1] - 1) * wide + 1
        memory = k.scratch(INT32 if depth > 1 else FLOAT, lines * length * lanes)
        sizes = depth, bands, words, unit, phases, gap, lines, lanes, tile, strip, length
        return cls(memory, *sizes)

    @property
    def is_unrolled(self) -> bool:
        return self.words <= _MOST_UNROLLED

    def line(self, number: Value) -> Pointer:
        return self.memory + number % self.lines * (self.length * self.lanes)


@dataclass(frozen=True)
class _Strip:
    frame: Frame
    fusion: Fusion
    microkernel: Lanewise
    passes: Passes | None
    x: View
    filter: Filter
    ring: _Ring
    task: Task
    span: Span
    left: Value
    pixels: Value

    def write(self, digits: list[tuple[Pointer, Pointer]], height: Index, width: Index) -> None:
        """Each of ``digits`` is a pass's weights, and what its sums start from."""
        k, ring, task = self.frame.k, self.ring, self.task
        factors = self.passes.weight_factors if self.passes else (1,)
        filled = k.variable(0)
        with k.loop(*task.rows) as row:
            number = k.index(row - task.rows[0])
            top = number * self.filter.stride[0] // ring.unit
            phase = number % ring.phases * (ring.words * k.target.block) if ring.phases > 1 else 0
            own = [(weights + phase, first) for weights, first in digits]
            stop = top + (ring.bands - 1) * ring.gap + 1
            with k.loop(maximum(filled.get(), top), stop) as line:
                self._fill(k.index(line))
            filled.set(stop)
            start = (task.batch * height + row) * width + self.left
            for band in range(ring.bands) if ring.is_unrolled else ():
                ring.line(top + band * ring.gap)  # the loop that follows finds it worked out
            if ring.bands == 1 and ring.tile * ring.lanes <= k.target.block:
                self._load_ahead(*own[0])
            with k.loop(0, self.pixels, ring.tile) as pixel:
                parts = [self._multiply(*digit, top, pixel).rows() for digit in own]
                sums = [joined_passes(each, factors) for each in zip(*parts, strict=True)]
                self._finish(start + pixel, self.pixels - pixel, sums)

    def _load_ahead(self, weights: Pointer, first: Pointer) -> None:
        """The loop that follows finds these loads done."""
        target = self.frame.k.target
        first.load(self.span.lanes)
        load_constants(self.frame, self.fusion, self.span)
        for column in range(self.filter.window[1]):
            for at in range(0, self.span.lanes, target.lanes):
                (weights + (column * target.block + at)).load(target.lanes)

    def _fill(self, line: Value) -> None:
        k, x, filter, ring, span = self.frame.k, self.x, self.filter, self.ring, self.span
        (down, across), (tall, wide) = filter.stride, filter.dilation
        top = self.task.rows[0] * down - k.size(filter.padding[0][0]) + line * ring.unit
        origin = self.left * across - k.size(filter.padding[1][0])
        covered = (self.pixels + ring.tile - 1) // ring.tile * ring.tile
        length = (covered - 1) * across + (filter.window[1] - 1) * wide + 1
        low, high = inside_range(origin, length, k.size(x.shape[3]))
        zeros, pitch = zero_pixel(k, filter) + span.start, k.size(x.strides[3])
        image = k.pointer(x.buffer) + k.size(x.offset) + self.task.batch * k.size(x.strides[0])
        rows = []
        for i in range(min(ring.depth, filter.window[0] + ring.phases - 1)):
            outside = is_outside(top + i * tall, k.size(x.shape[2]))
            row = image + (top + i * tall) * k.size(x.strides[2]) + origin * pitch + span.start
            rows.append((row.unless(outside, zeros), where(outside, 0, k.index(pitch))))
        target, border = ring.line(line), self._words([zeros] * len(rows))
        with k.loop(0, low) as at:
            (target + at * ring.lanes).store(border)
        offsets = [k.variable(low * step) for _, step in rows]
        ahead = k.size(x.strides[2]) * (_LINES_AHEAD * ring.unit)
        with k.loop(low, high) as at:
            pixels = [row + offset.get() for (row, _), offset in zip(rows, offsets, strict=True)]
            (target + at * ring.lanes).store(self._words(pixels))
            for (_, step), offset in zip(rows, offsets, strict=True):
                offset.set(offset.get() + step)
            for pixel in pixels[-ring.unit :]:  # a strip's runs are too short for the CPU to follow
                (pixel + ahead).prefetch()
        with k.loop(high, length) as at:
            (target + at * ring.lanes).store(border)

    def _words(self, pixels: list[Pointer]) -> Value:
        span, block = self.span, self.frame.k.target.block
        if self.passes:
            rows = [self.passes.data_digits(pixel.load(span.lanes))[0] for pixel in pixels]
            in_turns = (i + side for i in range(span.lanes) for side in (0, span.lanes))
            return rows[0].pick(in_turns, *rows[1:]).view(INT32)
        if self.ring.depth > 1:
            return _interleaved([pixel.load(block) for pixel in pixels]).resized(span.lanes)
        return pixels[0].load(span.lanes, None if self.filter.encodings else span.count).cast(FLOAT)

    def _multiply(self, weights: Pointer, first: Pointer, top: Value, pixel: Index) -> Sums:
        k, filter, ring = self.frame.k, self.filter, self.ring
        lanes, columns, across = k.target.lanes, filter.window[1], filter.stride[1]
        sums = self.microkernel.accumulators(k, ring.tile, first.load(self.span.lanes).split(lanes))
        for band in self._bands():
            data = ring.line(top + band * ring.gap) + pixel * across * ring.lanes
            # Nothing writes to the ring here, so neighbouring windows share their loads.
            data = replace(data, frozen=True)
            for vector in range(self.span.lanes // lanes):
                for column in range(columns):
                    at = (band * columns + column) * k.target.block + vector * lanes
                    weight = (weights + at).load(lanes)
                    for i in range(ring.tile):
                        offset = (i * across + column * filter.dilation[1]) * ring.lanes
                        sums.add(i, vector, (data + (offset + vector * lanes)).load(lanes), weight)
        return sums

    def _bands(self) -> Iterator[Index]:
        if self.ring.is_unrolled:
            yield from range(self.ring.bands)
        else:
            with self.frame.k.loop(0, self.ring.bands) as band:
                yield band

    def _finish(self, row: Value, remaining: Value, sums: list[Value]) -> None:
        k, span = self.frame.k, self.span
        if self.filter.encodings and self.fusion.is_cheap:
            # Last first, so that a pixel past the edge is overwritten by the one on the edge.
            for i, total in reversed(list(enumerate(sums))):
                pixel = row + minimum(remaining - 1, i) if i else row
                finish(self.frame, self.fusion, pixel, span, total.cast(FLOAT))
            return
        spill = Spill(k, len(sums))
        spill.store(sums)
        with k.loop(0, minimum(remaining, len(sums))) as at:
            finish(self.frame, self.fusion, row + at, span, spill.row(at).cast(FLOAT))


def _interleaved(rows: list[Value]) -> Value:
    """Words whose bytes come from each of up to four registers in turn."""
    blocks = rows[0].lanes // 16
    # Zips work inside blocks of 128 bits. Dealing the words out first leaves them in order after.
    dealt = [i * blocks + block for block in range(blocks) for i in range(4)]
    a, b, c, d = (
        [row.view(INT32).pick(dealt).view(UINT8) for row in rows] + [rows[0].like(0)] * 3
    )[:4]
    halves = zip(_zipped(a, b), _zipped(c, d), strict=True)
    words = [word for low, high in halves for word in _zipped(low.view(INT16), high.view(INT16))]
    return joined([word.view(INT32) for word in words])


def _zipped(a: Value, b: Value) -> list[Value]:
    """The lower halves of each block of 128 bits, taken in turns, and then the upper halves."""
    size = 16 // a.dtype.itemsize
    return [
        a.pick(
            (
                block + half + i + side
                for block in range(0, a.lanes, size)
                for i in range(size // 2)
                for side in (0, a.lanes)
            ),
            b,
        )
        for half in (0, size // 2)
    ]
