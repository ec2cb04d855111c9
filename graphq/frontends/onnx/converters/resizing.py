"""Resizing, and sampling at given positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from graphq.frontends.converting import values
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.views import permuted
from graphq.frontends.onnx.converters.movement import axes_in
from graphq.frontends.onnx.converters.sizes import FINEST
from graphq.frontends.onnx.converters.table import Use, converts
from graphq.frontends.spellings import typed
from graphq.ir import FLOAT, INT64, Dim, Node, const, ops
from graphq.ir.size import larger, smaller

_COORDINATES = {
    "asymmetric": "asymmetric",
    "align_corners": "align_corners",
    "half_pixel": "half_pixel",
    "pytorch_half_pixel": "half_pixel_or_first",
}
_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "floor": ops.floor,
    "ceil": ops.ceil,
    "round_prefer_floor": lambda at: ops.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: ops.floor(at + 0.5),
}
_REPEATING = {
    ("asymmetric", "floor"),
    ("tf_half_pixel_for_nn", "floor"),
    *((rule, way) for rule in ("half_pixel", "pytorch_half_pixel") for way in list(_ROUNDINGS)[2:]),
}
"""By a whole factor, these just repeat each value."""


def _scaled(size: Dim, factor: float) -> Dim:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor))
    ratio = Fraction(factor)
    require(ratio.denominator <= FINEST)
    return size * ratio.numerator // ratio.denominator


@converts("Resize", ops.resize)
def _resize(
    x: Node,
    roi: Node | None = None,
    scales: Node | None = None,
    sizes: Node | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    rule, named = coordinate_transformation_mode, axes_in(axes or range(x.rank), x.rank)
    require(not antialias and not exclude_outside and keep_aspect_ratio_policy == "stretch")
    require(rule in (*_COORDINATES, "tf_half_pixel_for_nn"))
    factors: dict[int, float] = {}
    if sizes and sizes.shape != (0,):
        new = dict(zip(named, values.sizes(sizes), strict=True))
        new = {axis: size for axis, size in new.items() if size != x.shape[axis]}
    else:
        given = zip(named, values.array(scales).tolist() if scales else [], strict=True)
        factors = {axis: factor for axis, factor in given if factor != 1}
        new = {axis: _scaled(x.shape[axis], factor) for axis, factor in factors.items()}
        # Where the product is not whole, the standard and onnxruntime place some pixels apart.
        ratios = {axis: factor.as_integer_ratio() for axis, factor in factors.items()}
        is_whole = all(x.shape[i] * top == new[i] * bottom for i, (top, bottom) in ratios.items())
        require(is_whole or (rule != "align_corners" and all(new[i] != x.shape[i] for i in new)))
    if not new:
        return x
    if mode == "nearest":
        return _nearest(x, new, factors, rule, nearest_mode)
    require(mode == "linear" or (mode == "cubic" and cubic_coeff_a == -0.75))
    if mode == "cubic" and rule == "pytorch_half_pixel":  # it differs for a result of one pixel
        require(1 not in new.values())
    return _interpolated(x, new, factors, mode, _COORDINATES[rule])


def _interpolated(
    x: Node, new: dict[int, Dim], factors: dict[int, float], mode: str, coordinates: str
) -> Node:
    if x.rank == 4 and 1 in new and new.keys() <= {1, 2}:  # the channels are last
        new, factors = {i + 1: n for i, n in new.items()}, {i + 1: f for i, f in factors.items()}
        y = _interpolated(permuted(x, (0, 3, 1, 2)), new, factors, mode, coordinates)
        return permuted(y, (0, 2, 3, 1))
    require(min(new) >= 2)
    spatial = range(2, x.rank)
    is_plain = coordinates == "align_corners" or all(factor % 1 == 0 for factor in factors.values())
    return ops.resize(
        x,
        size=[new.get(axis, x.shape[axis]) for axis in spatial],
        mode=mode,
        coordinates=coordinates,
        factors=None if is_plain else [factors.get(axis, 1.0) for axis in spatial],
    )


def _nearest(x: Node, new: dict[int, Dim], factors: dict[int, float], rule: str, way: str) -> Node:
    times = [size // x.shape[axis] for axis, size in new.items()]
    is_whole = all(
        isinstance(n, int) and n * x.shape[axis] == size and factors.get(axis, n) == n
        for n, (axis, size) in zip(times, new.items(), strict=True)
    )
    is_image = x.dtype.kind == "f" and min(new) >= 2 and x.rank <= 5
    if is_whole and is_image and (rule, way) in _REPEATING:
        # The inverse of another factor is rounded, so only a pixel's centre is safe to map.
        is_exact = all(FINEST % n == 0 for n in times)
        return _interpolated(x, new, {}, "nearest", "asymmetric" if is_exact else "half_pixel")
    for axis, size in new.items():
        at = _ROUNDINGS[way](_positions(x.shape[axis], size, factors.get(axis), rule))
        index = ops.minimum(ops.maximum(typed(at, INT64), 0), x.shape[axis] - 1)
        x = ops.take(x, index, axis=axis)
    return x


def _positions(old: Dim, new: Dim, factor: float | None, rule: str) -> Node:
    """Step for step as onnxruntime works them out, since the last bit can choose the pixel."""
    at = typed(ops.arange(count=new), FLOAT)
    scale = const(factor) if factor else typed(new, FLOAT) / typed(old, FLOAT)
    if rule == "align_corners":
        return at * typed(old - 1, FLOAT) / typed(larger(new - 1, 1), FLOAT)
    if rule in ("asymmetric", "tf_half_pixel_for_nn"):
        return (at if rule == "asymmetric" else at + 0.5) / scale
    centred = (at + 0.5) / scale - 0.5
    return centred if rule == "half_pixel" else centred * typed(smaller(new - 1, 1), FLOAT)


@converts("GridSample", ops.grid_sample)
def _grid_sample(
    x: Node,
    grid: Node,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Node:
    """Opset 20 dropped the "bi" from its modes."""
    attrs = {"padding": padding_mode, "align_corners": bool(align_corners)}
    return ops.grid_sample(x, grid, mode=mode.removeprefix("bi"), **attrs)


@converts("RoiAlign", ops.roi_align)
def _roi_align(
    x: Node,
    boxes: Node,
    images: Node,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
    use: Use,
) -> Node:
    require(mode == "avg")
    aligned = {"half_pixel": use.opset >= 16, "output_half_pixel": False}
    attrs = {"scale": spatial_scale, "aligned": aligned[coordinate_transformation_mode]}
    size = output_height, output_width
    return ops.roi_align(x, boxes, images, size=size, samples=sampling_ratio, **attrs)
