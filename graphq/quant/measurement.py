"""What a layer's note tells: the error that quantization leaves, and the values that it saw."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence

import numpy as np

from graphq.check.fidelity import decibels
from graphq.check.inputs import cropped
from graphq.errors import GraphqError
from graphq.ir import Array, Graph, Node, ops, reference
from graphq.ir.binding import bind_inputs
from graphq.ir.blocks import inner_nodes
from graphq.notes import Histogram
from graphq.quant.calibration.profiles import Profile
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.choice.schemes import Scheme, Static

_BINS = 48
_FEWEST_IN_BIN, _POOLED_BINS = 8, 8
_LIMITS = 2**21, 2**24  # values in one tensor: what to crop to, and the most if it cannot be cut


def layer_errors(
    source: Graph, images: Mapping[Node, Node], layers: Sequence[Node], example: Sequence[Array]
) -> dict[Node, tuple[float | None, float | None]]:
    """Each layer's ratio alone and accumulated. ``images`` maps ``source`` to the int8 graph.

    They are measured on the NumPy reference, which needs nothing compiled; in a loop, on its first
    pass.
    """
    arrays = next(filter(None, (cropped(source, example, limit) for limit in _LIMITS)), None)
    if arrays is None:
        return {}
    # A body that the example does not reach may not even be defined for it.
    inner = inner_nodes(source.nodes)
    errors = _errors(source, images, [x for x in layers if x not in inner], arrays)
    with contextlib.suppress(GraphqError):
        errors |= _errors(source, images, [x for x in layers if x in inner], arrays)
    return errors


def _errors(
    source: Graph, images: Mapping[Node, Node], layers: Sequence[Node], arrays: Sequence[Array]
) -> dict[Node, tuple[float | None, float | None]]:
    given, known = dict(zip(source.inputs, arrays, strict=True)), bind_inputs(source, arrays)
    operands = {layer: [x for x in layer.inputs if not x.is_const] for layer in layers}
    wanted = [node for layer in layers for node in (*operands[layer], layer)]
    # The two graphs advance in step, so that only their live tensors are held.
    exact = reference.each_value(wanted, given, known)
    near = reference.each_value([images[x] for x in layers], given, bind_inputs(source, arrays))
    errors = {}
    for layer in layers:
        inputs, output = {images[x]: next(exact) for x in operands[layer]}, next(exact)
        alone = None
        if layer.op is ops.take or images[layer].inputs[1].op is ops.dequantize:
            alone = decibels([output], reference.values_of([images[layer]], inputs, known))
        errors[layer] = alone, decibels([output], [next(near)])
    return errors


def distribution(scheme: Scheme, seen: Statistics) -> tuple[float, Histogram | None]:
    """The share of the values ``seen`` that ``scheme`` clips, and their histogram."""
    sample, profile = seen.sample, Profile.of(seen)
    least, most = float(profile.low.min()), float(profile.high.max())
    clipped, kept = 0.0, (least, most)
    if isinstance(scheme, Static):
        low, high = scheme.limits
        outside = (sample < low - scheme.step / 2) | (sample > high + scheme.step / 2)
        clipped, kept = float(outside.mean()), (float(low.min()), float(high.max()))
    if not profile.has_histogram:
        return clipped, None
    edges = min(least, kept[0]), max(most, kept[1])
    counts, bounds = np.histogram(sample.astype(np.float64), _BINS, edges)
    return clipped, Histogram((float(bounds[0]), float(bounds[-1])), _smoothed(counts), kept)


def _smoothed(counts: Array) -> tuple[int, ...]:
    """Nearly empty bins share their counts with their neighbours, so that none places a value."""
    groups = counts.reshape(-1, _POOLED_BINS)
    sparse = groups < _FEWEST_IN_BIN
    shared = np.ceil((groups * sparse).sum(1, keepdims=True) / _POOLED_BINS).astype(int)
    return tuple(np.where(sparse, shared, groups).ravel().tolist())


def output_range(extremes: Array | None, seen: Statistics) -> Array | None:
    """The range to note for each output channel of a layer whose input was ``seen``."""
    return None if extremes is None else Profile.of(seen).of_results(extremes)
