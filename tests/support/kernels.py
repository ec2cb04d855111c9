"""Holding generated kernels to the NumPy reference, with guard pages around every buffer."""

import contextlib
import ctypes
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np

from graphq.ir import Graph, TensorType, const, ops, reference, symbol
from graphq.lowering import Program, set_num_threads
from graphq.lowering.jit import targets
from graphq.lowering.microkernels import MICROKERNELS, dot_instructions, portable
from graphq.lowering.runtime import arena
from graphq.lowering.runtime.threads import POOL

ARM = "i8mm", "neon"
PAGE = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _stand_ins():
    """For a dot instruction that this CPU lacks: its target's kernels, with the dot spelled out."""
    runs = {target.name for target in targets.supported()}
    for name, base in (("avx512vnni", "avx512"), ("avxvnni", "avx2")):
        if name not in runs and base in runs:
            yield replace(targets.TARGETS[name], needs=targets.TARGETS[base].needs)


def _spelled_out(real, spelling):
    class SpelledOut(real):
        @classmethod
        def serves(cls, target, encodings):
            return target in _STAND_INS and real.serves(targets.TARGETS[target.name], encodings)

        def dot(self, sums, data, weights):
            return spelling(self.target).dot(sums, data, weights)

    return SpelledOut


_STAND_INS = list(_stand_ins())
MICROKERNELS[:0] = [
    _spelled_out(dot_instructions.VnniBytes, portable.PortableBytes),
    _spelled_out(dot_instructions.VnniWords, portable.PortableWords),
]
TARGETS = {target.name: target for target in [*targets.supported(), *_STAND_INS]}


def _pages(size):
    """``size`` bytes, rounded up to pages, between two pages that cannot be touched."""
    size += -size % PAGE
    block = np.frombuffer(mmap.mmap(-1, size + 2 * PAGE), np.uint8)
    block[:] = 0xFF  # NaN, for whatever reads a float that nothing wrote
    for at in (0, PAGE + size):
        assert _mprotect(block.ctypes.data + at, PAGE, 0) == 0
    return block[PAGE : PAGE + size]


def guarded_array(shape, dtype, at_end=True):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    block = _pages(size)
    return block[len(block) - size if at_end else 0 :][:size].view(dtype).reshape(shape)


@contextlib.contextmanager
def guard_pages(at_end):
    """Each buffer of the arena, and each output, touches a guard page at one end."""
    guards = []

    def place(sizes, lives):
        offsets, total = [], 0
        guards.clear()
        for size in map(arena.padded_size, sizes):
            room = size + -size % PAGE
            offsets.append(total + (room - size if at_end else 0))
            guards.append(total + room)
            total += room + PAGE
        return offsets, total

    def reserve(space, size):
        space.arena = _pages(size)
        space.table[1] = space.arena.ctypes.data
        for at in guards:
            assert _mprotect(space.arena.ctypes.data + at, PAGE, 0) == 0

    with (
        mock.patch.object(arena, "place", place),
        mock.patch("graphq.lowering.runtime.region._Workspace.reserve", reserve),
        mock.patch.object(arena, "new_array", lambda s, d: guarded_array(s, d, at_end)),
    ):
        yield


@contextlib.contextmanager
def threads(count):
    before = POOL.size
    set_num_threads(count)
    yield
    set_num_threads(before)


def run_guarded(graph, arrays, target, at_end=True):
    inputs = [guarded_array(array.shape, array.dtype, at_end) for array in arrays]
    for guarded, array in zip(inputs, arrays, strict=True):
        guarded[...] = array
    with guard_pages(at_end):
        return Program(graph, target)(inputs)


def assert_agrees(graph, arrays, target, tolerance=2e-5, at_end=True):
    """Levels are within one step, bytes nearly all equal, floats close, and anything else equal.

    The answer is also the same, to the bit, on three threads with tasks as small as they come.
    """
    with threads(1):
        results = run_guarded(graph, arrays, target, at_end)
    with threads(3), mock.patch("graphq.lowering.runtime.tasks._SHORTEST_TASK", 1):
        program = Program(graph, target)
        again = program(arrays)
    assert not program.host_ops
    for result, same, expected in zip(results, again, reference.run(graph, arrays), strict=True):
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(same, result)
        if result.dtype in (np.uint16, np.int16):
            assert np.abs(result.astype(int) - expected).max(initial=0) <= 1
        elif result.dtype in (np.uint8, np.int8):
            steps = np.abs(result.astype(int) - expected)
            assert steps.max(initial=0) <= 1
            assert steps.sum() <= 2 + steps.size / 50
        elif result.dtype == np.float32:
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(result, expected, tolerance, tolerance * scale)
        else:
            np.testing.assert_array_equal(result, expected)
    return program


class Draft:
    """A graph in the making, with random arrays for its inputs."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs, self.arrays = [], []

    def choose(self, *options):
        return options[self.rng.integers(len(options))]

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def given(self, array, free=()):
        """An input. The axes in ``free`` are run-time sizes, one symbol for each length."""
        shape = tuple(symbol(f"n{n}") if i in free else n for i, n in enumerate(array.shape))
        name = f"x{len(self.inputs)}"
        self.inputs.append(ops.input_(name=name, type=TensorType(array.dtype, shape)))
        self.arrays.append(array)
        return self.inputs[-1]

    def floats(self, *shape, free=()):
        return self.given(self.normal(*shape), free)

    def bytes(self, *shape, free=()):
        return self.given(self.rng.integers(0, 256, shape, np.uint8), free)

    def parameters(self, shape=(), scale=0.03, bits=8):
        """A scale and a zero point. Any ``bits`` cover about the range of 8 at ``scale``."""
        finer = 1 << bits - 8
        scales = np.asarray(scale / finer * self.rng.uniform(0.7, 1.3, shape), np.float32)
        return scales, np.asarray(self.rng.integers(0, 200 * finer, shape), f"uint{bits}")

    def int8_weight(self, shape, axis=0):
        """About the size that keeps a layer's outputs near 1."""
        whole = self.rng.integers(-128, 128, shape, np.int8)
        each = [n if i == axis else 1 for i, n in enumerate(shape)]
        scale = self.parameters(each, 0.01 / np.sqrt(whole.size / shape[axis]))[0]
        return ops.dequantize(const(whole), scale, np.int8(0))

    def graph(self, *outputs):
        return Graph(tuple(self.inputs), outputs)

    def check(self, target, *outputs, **options):
        at_end = self.choose(True, True, False)
        return assert_agrees(self.graph(*outputs), self.arrays, target, at_end=at_end, **options)
