"""The error that quantization leaves, layer by layer, on one calibration example.

It is measured while the float weights are still at hand, and on the NumPy reference, which needs
nothing compiled.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from graphq.check.fidelity import decibels
from graphq.check.inputs import cropped
from graphq.ir import Array, Graph, Node, ops, reference
from graphq.ir.binding import bind_inputs

_LIMITS = 2**21, 2**24  # values in one tensor: what to crop to, and the most if it cannot be cut


def layer_errors(
    source: Graph, images: Mapping[Node, Node], layers: Sequence[Node], example: Sequence[Array]
) -> dict[Node, tuple[float | None, float | None]]:
    """Each layer's ratio alone and accumulated. ``images`` maps ``source`` to the int8 graph."""
    arrays = next(filter(None, (cropped(source, example, limit) for limit in _LIMITS)), None)
    if arrays is None:
        return {}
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
