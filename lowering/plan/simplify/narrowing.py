"""Moving quantize up and dequantize down, so that pools and concats move bytes."""

from __future__ import annotations

from collections.abc import Container, Sequence

import numpy as np

from graphq.ir import FLOAT, Array, Node, ops
from graphq.lowering.plan.fixed import FixedValues, is_by_channel
from graphq.lowering.plan.simplify.interleaving import before_interleave

_DEEPEST_HOIST = 8
_Parameters = tuple[Array, Array]
"""A scale and a zero point, of the data's rank."""


def _parameters(node: Node, fixed: FixedValues) -> _Parameters | None:
    """Those of a quantize or dequantize, if they are constant and keep the values' order."""
    if not all(map(fixed.is_constant, node.inputs[1:])):
        return None
    scale, zero = (fixed.of_rank(x, node.rank) for x in node.inputs[1:])
    return (scale, zero) if (scale > 0).all() else None


def _same(a: _Parameters, b: _Parameters) -> bool:
    return a[1].dtype == b[1].dtype and bool((a[0] == b[0]).all() and (a[1] == b[1]).all())


def quantized_early(node: Node, fixed: FixedValues, shared: Container[Node]) -> Node:
    """A quantize moved up to where its values are made, past what only it reads."""

    def moved(x: Node, wanted: _Parameters, depth: int) -> Node | None:
        def quantized(part: Node, own: _Parameters) -> Node:
            return moved(part, own, depth - 1) or before_interleave(ops.quantize(part, *own), fixed)

        if x.op is ops.dequantize:
            known = _parameters(x, fixed)
            return x.inputs[0] if known and _same(known, wanted) else None
        if x in shared or not depth:
            return None
        if x.op is ops.max_pool and x.inputs[0].op is not ops.dequantize and is_by_channel(*wanted):
            masked = _may_be_masked(x.inputs[0], fixed)
            return None if masked else x.with_inputs(quantized(x.inputs[0], wanted))
        if x.op is ops.concat and (pieces := _pieces(x, wanted)):
            return x.with_inputs(*map(quantized, x.inputs, pieces))
        return None

    if node.op is not ops.quantize or not (wanted := _parameters(node, fixed)):
        return node
    return moved(node.inputs[0], wanted, _DEEPEST_HOIST) or node


def _may_be_masked(x: Node, fixed: FixedValues) -> bool:
    """Whether ``x`` may hold minus infinity, which a max pool passes over and a quantize refuses.

    Padding does not count, since no kernel quantizes it.
    """
    stack, seen = [x], {x}
    while stack:
        node = stack.pop()
        if node.op in (ops.input_, ops.item, ops.log) or _is_infinite(node, fixed):
            return True
        is_floored = node.op is ops.maximum and any(
            fixed.is_constant(bound) and not _is_infinite(bound, fixed) for bound in node.inputs
        )
        if not is_floored:
            floats = {operand for operand in node.inputs if operand.dtype.kind == "f"} - seen
            if node.op is ops.concat:
                floats = {part for part in floats if not fixed.is_fixed(part)}
            seen |= floats
            stack += floats
    return False


def _is_infinite(node: Node, fixed: FixedValues) -> bool:
    return fixed.is_constant(node) and not np.isfinite(fixed.value(node)).all()


def averaged_as_levels(node: Node, fixed: FixedValues) -> Node:
    """A mean of dequantized values, with the scale and the zero point applied once at the end."""
    if node.op is not ops.mean or (x := node.inputs[0]).op is not ops.dequantize:
        return node
    known = _parameters(x, fixed)
    if not known or any(each.shape[axis] != 1 for each in known for axis in node.attrs["axes"]):
        return node
    scale, zero = known
    return (node.with_inputs(ops.cast(x.inputs[0], dtype=FLOAT)) - zero.astype(FLOAT)) * scale


def dequantized_late(node: Node, fixed: FixedValues) -> Node:
    """A max pool or concat of dequantized values, done on their bytes."""
    if node.op not in (ops.max_pool, ops.concat):
        return node
    found = [_parameters(x, fixed) if x.op is ops.dequantize else None for x in node.inputs]
    known = [pair for pair in found if pair and is_by_channel(*pair)]
    if len(known) < len(found) or len({zero.dtype for _, zero in known}) > 1:
        return node
    on_bytes = node.with_inputs(*(x.inputs[0] for x in node.inputs))
    if node.attrs.get("axis") == 1 and (sizes := _fixed_sizes(node)):
        scale, zero = (_joined(arrays, sizes) for arrays in zip(*known, strict=True))
        return ops.dequantize(on_bytes, scale, zero)
    alike = all(_same(pair, known[0]) for pair in known)
    return ops.dequantize(on_bytes, *known[0]) if alike else node


def _fixed_sizes(concat: Node) -> list[int]:
    """The length of each part, or nothing if one is a run-time size."""
    sizes = [part.shape[concat.attrs["axis"]] for part in concat.inputs]
    fixed = [size for size in sizes if isinstance(size, int)]
    return fixed if len(fixed) == len(sizes) else []


def _joined(arrays: Sequence[Array], sizes: Sequence[int]) -> Array:
    pairs = zip(arrays, sizes, strict=True)
    return np.concatenate([np.broadcast_to(x, (1, n, *x.shape[2:])) for x, n in pairs], 1)


def _pieces(concat: Node, parameters: _Parameters) -> list[_Parameters]:
    """The parameters of each part, or nothing if cutting them needs run-time sizes."""
    axis, sizes = concat.attrs["axis"], _fixed_sizes(concat)
    if not sizes and any(array.shape[axis] != 1 for array in parameters):
        return []
    scales, zeros = (
        [x] * len(concat.inputs) if x.shape[axis] == 1 else np.split(x, np.cumsum(sizes)[:-1], axis)
        for x in parameters
    )
    return list(zip(scales, zeros, strict=True))
