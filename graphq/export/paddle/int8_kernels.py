"""Which layers of a legacy program reach Paddle's int8 kernels: 2-D convolutions alone.

Its passes leave other convolutions with integer weights. Its int8 ``fc`` takes each output's scale
from the wrong weights, and clips the rest, so a linear layer is written as a convolution.
"""

from __future__ import annotations

from graphq.export.activations import is_per_tensor_rounding
from graphq.frontends.converting.views import is_quantized_weight, permuted, view
from graphq.ir import Graph, Node, Origin, located, ops
from graphq.ir.size import product


def has_int8_kernel(node: Node) -> bool:
    return node.op is ops.conv and node.rank == 4


def with_linear_as_conv(graph: Graph) -> Graph:
    return graph.rebuild(lambda _, node: _as_conv(node) if _is_int8_linear(node) else node)


def _is_int8_linear(node: Node) -> bool:
    if node.op is not ops.linear:
        return False
    x, weight, bias = node.inputs
    return is_per_tensor_rounding(x) and is_quantized_weight(weight) and bias.is_const


def _as_conv(node: Node) -> Node:
    """A matrix's rows become a batch of pixels. A sequence's run faster as one tall picture."""
    x, weight, bias = node.inputs
    source, *scale = x.inputs[0].inputs
    is_rectified = source.op is ops.relu  # the predictor looks for that right before the rounding
    rows, count = source.inputs[0] if is_rectified else source, product(x.shape[:-1])
    if is_tall := x.rank > 2:
        pixels = permuted(view(rows, (1, count, 1, x.shape[-1])), (0, 3, 1, 2))
    else:
        pixels = view(rows, (count, x.shape[-1], 1, 1))
    levels = ops.quantize(ops.relu(pixels) if is_rectified else pixels, *scale)
    window = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
    data = x.with_inputs(levels, *x.inputs[1:])
    y = ops.conv(data, view(weight, (*weight.shape, 1, 1)), bias, **window)
    y = located(y, {*y.inputs}, Origin(node.layer))
    return view(permuted(y, (0, 2, 3, 1)) if is_tall else y, node.shape)


def rounded_only_for_kernels(graph: Graph) -> Graph:
    """Other readers get the float tensor."""

    def unrounded(x: Node) -> Node:
        if not is_per_tensor_rounding(x):
            return x
        source, step, _ = x.inputs[0].inputs
        ratio = x.inputs[1].value.item() / step.value.item()
        return source if ratio == 1 else source * ratio

    def change(_: Node, node: Node) -> Node:
        if has_int8_kernel(node) or not any(map(is_per_tensor_rounding, node.inputs)):
            return node
        return node.with_inputs(*map(unrounded, node.inputs))

    return graph.rebuild(change)
