"""A site's values by channel, and the values that calibration refuses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Array, Graph, ops
from graphq.ir.size import evaluate
from graphq.quant.calibration.statistics import as_rows
from graphq.quant.placement import Site


def channel_count(site: Site) -> int:
    if site.layers:  # the tensor's own size may be known only at run time
        layer, weight = site.layers[0], site.layers[0].inputs[1].shape
        transposed = layer.op is ops.conv_transpose
        return evaluate(weight[0] if transposed else weight[1] * layer.attrs.get("groups", 1), {})
    return 1 if site.axis is None else evaluate(site.tensor.shape[site.axis], {})


def site_rows(site: Site, values: Array) -> Array:
    return values.reshape(-1, 1) if site.axis is None else as_rows(values, site.axis)


def channel_peaks(site: Site, values: Array) -> Array:
    return np.asarray(abs(site_rows(site, values)).max(0, initial=0))


def check_inputs(graph: Graph, arrays: Sequence[Array]) -> None:
    # Minus infinity may be a mask. It is refused only if it reaches a weight op.
    for node, array in zip(graph.inputs, arrays, strict=True):
        if array.dtype.kind == "f" and not array.max(initial=0) < np.inf:
            raise GraphqError(
                f"Input {node.attrs['name']!r} holds {_fault(array)}, which has no place in a "
                "range; remove or repair this batch."
            )


def check_finite(site: Site, values: Array) -> None:
    if site.layers and not np.isfinite(values).all():
        raise GraphqError(
            f"The input of layer {site.layers[0].layer!r} holds {_fault(values)} in the float "
            "model; remove or repair this batch, or check the model's weights."
        )


def _fault(values: Array) -> str:
    return "NaN" if np.isnan(values).any() else "infinity"
