"""The error that quantization leaves, layer by layer, on one calibration example.

It is measured while the float weights are still at hand, and on the NumPy reference, which needs
nothing compiled.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphq.ir import Array, Graph, Node, ops, reference
from graphq.ir.binding import bind_inputs

_HUGE = 1e30
_EXACT_DB = 140.0  # float32's own precision


def decibels(exact: Sequence[Array], near: Sequence[Array]) -> float | None:
    """The signal-to-noise ratio over the float arrays, leaving out masked values."""
    signal = noise = 0.0
    for a, b in zip(exact, near, strict=True):
        if a.dtype.kind == "f" and a.shape == b.shape:
            with np.errstate(invalid="ignore", over="ignore"):
                error = a - b
                powers = np.vdot(a, a), np.vdot(error, error)
            if not np.isfinite(powers).all():
                real = abs(a) < _HUGE
                a, error = a[real].astype(np.float64), np.nan_to_num(error[real]).astype(np.float64)
                powers = np.vdot(a, a), np.vdot(error, error)
            signal, noise = signal + float(powers[0]), noise + float(powers[1])
    if not signal:
        return None
    return min(10 * math.log10(signal / noise), _EXACT_DB) if noise else _EXACT_DB


def layer_errors(
    source: Graph,
    result: Graph,
    images: Mapping[Node, Node],
    layers: Sequence[Node],
    arrays: Sequence[Array],
) -> tuple[dict[Node, tuple[float | None, float | None]], float | None]:
    """Each layer's ratio alone and accumulated, then the outputs'. ``images`` maps the graphs."""
    given = dict(zip(source.inputs, arrays, strict=True))
    known = bind_inputs(source, arrays)
    operands = [x for layer in layers for x in layer.inputs if not x.is_const]
    wanted = [*layers, *operands, *source.outputs]
    exact = dict(zip(wanted, reference.values_of(wanted, given, known), strict=True))
    near = reference.values_of(
        [*(images[layer] for layer in layers), *result.outputs], given, bind_inputs(source, arrays)
    )

    def alone(layer: Node) -> float | None:
        inputs = {images[x]: exact[x] for x in layer.inputs if not x.is_const}
        if layer.op is not ops.take and images[layer].inputs[1].op is not ops.dequantize:
            return None
        return decibels([exact[layer]], reference.values_of([images[layer]], inputs, known))

    errors = {
        layer: (alone(layer), decibels([exact[layer]], [value]))
        for layer, value in zip(layers, near, strict=False)
    }
    return errors, decibels([exact[node] for node in source.outputs], near[len(layers) :])
