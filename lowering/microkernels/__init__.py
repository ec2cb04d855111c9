"""The matrix product's inner loop, for each kind of CPU and of operands."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from graphq.errors import GraphqError
from graphq.lowering.jit.targets import Target
from graphq.lowering.microkernels import dot_instructions, floats, pair_sums, portable
from graphq.lowering.microkernels.interface import Microkernel
from graphq.lowering.microkernels.lanewise import Lanewise
from graphq.lowering.microkernels.matrix_instructions import MatrixBytes
from graphq.lowering.microkernels.nibbles import MatrixNibbles, PairedNibbles, WidenedNibbles
from graphq.lowering.microkernels.passes import Passes
from graphq.lowering.microkernels.split_rows import SplitRows
from graphq.lowering.plan.filters import BYTES, WORDS, Encodings

MICROKERNELS: list[type[Microkernel]] = [
    dot_instructions.VnniBytes,
    dot_instructions.VnniWords,
    MatrixBytes,
    dot_instructions.MixedSignBytes,
    dot_instructions.NeonBytes,
    pair_sums.PairedBytes,
    pair_sums.PairedWords,
    portable.PortableBytes,
    portable.PortableWords,
    floats.Floats,
]
"""The first that serves a target and the operands is used, so the fastest come first."""

_Kind = TypeVar("_Kind", bound=Microkernel)


def microkernel_for(target: Target, encodings: Encodings | None) -> Microkernel:
    """The one for a weight op. Operands with no ``encodings`` are floats."""
    if encodings and not encodings[0].signed and max(x.bits for x in encodings) == 16:
        ways = (passes_for(target, encodings, digits) for digits in (WORDS, BYTES))
        passes, inner = min(ways, key=lambda way: way.cost), _first(MICROKERNELS, target, BYTES)
        splits = not encodings[1].is_wide and 2 / inner.rate <= passes.cost and inner.takes_planes
        return SplitRows(target, inner=inner, otherwise=passes) if splits else passes
    if encodings and encodings[1].bits == 4:
        inner = _first((x for x in MICROKERNELS if issubclass(x, Lanewise)), target, BYTES)
        if MatrixBytes.serves(target, BYTES):
            return MatrixNibbles(target, inner=inner)
        kind = WidenedNibbles if inner.takes_any_weights else PairedNibbles
        return kind(target, inner=inner)
    return _first(MICROKERNELS, target, encodings)


def passes_for(target: Target, encodings: Encodings, digits: Encodings) -> Passes:
    """The one for 16-bit operands that is built on the dot of ``digits``."""
    return Passes(target, inner=lanewise_for(target, digits), encodings=encodings)


def lanewise_for(target: Target, encodings: Encodings | None) -> Lanewise:
    """The one for a kernel that lays out both operands itself."""
    kinds = (x for x in MICROKERNELS if issubclass(x, Lanewise) and x.takes_any_weights)
    return _first(kinds, target, encodings)


def _first(kinds: Iterable[type[_Kind]], target: Target, encodings: Encodings | None) -> _Kind:
    for kind in kinds:
        if kind.serves(target, encodings):
            return kind(target)
    raise GraphqError(
        f"The {target.name} target cannot multiply operands of {encodings}; quantize the layer to "
        "8 bits, or leave it in float."
    )
