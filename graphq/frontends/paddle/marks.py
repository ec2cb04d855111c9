"""What Paddle's own quantization leaves in a Layer: marks, stubs and fake quantizers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

from paddle import _C_ops
from paddle.nn import quant
from paddle.nn.quant import quant_layers, stub
from paddle.quantization.quanters.abs_max import FakeQuanterWithAbsMaxObserverLayer

from graphq.ir import Graph, Node, ops

STUBS = (stub.Stub, quant_layers.MovingAverageAbsMaxScale)
_ARITHMETIC = (quant.add, quant.subtract, quant.multiply, quant.divide, quant.matmul)
_TIES_AWAY = 1


def _moving_average(x: Any, scale: Any, bits: int) -> Any:
    op = _C_ops.fake_quantize_dequantize_moving_average_abs_max
    return op(x, scale, None, None, 0.9, bits, True, _TIES_AWAY)[0]


_FORWARDS: dict[type, Callable[[Any, Any], Any]] = {
    quant_layers.MovingAverageAbsMaxScale: lambda layer, x: x,
    quant_layers.FakeQuantAbsMax: lambda layer, x: _C_ops.fake_quantize_dequantize_abs_max(
        x, layer._quant_bits, _TIES_AWAY
    )[0],
    quant_layers.FakeQuantChannelWiseAbsMax: lambda layer, x: (
        _C_ops.fake_channel_wise_quantize_dequantize_abs_max(
            x, layer._quant_bits, _TIES_AWAY, layer._quant_axis
        )[0]
    ),
    quant_layers.FakeQuantMovingAverageAbsMax: lambda layer, x: _moving_average(
        x, layer._scale, layer._quant_bits
    ),
    FakeQuanterWithAbsMaxObserverLayer: lambda layer, x: _moving_average(
        x, layer._scale, layer._bit_length
    ),
}


def static_forward(layer: Any) -> Callable[..., Any]:
    """``layer.forward``, or what it means where Paddle's own cannot build a program."""
    forward: Callable[..., Any] = layer.forward
    known = _FORWARDS.get(type(layer))
    return (lambda input: known(layer, input)) if known else forward


def quantized_outputs(
    graph: Graph, layers: Mapping[str, Any], stubbed: Mapping[Node, str]
) -> tuple[Graph, Collection[str]]:
    """The layers whose results are quantized.

    A stub is no op, so it stands for the layer before it, or else gives its name to the bare
    function before it.
    """
    paths = {path for path, layer in layers.items() if isinstance(layer, _ARITHMETIC)}
    renamed = {}
    for node, path in stubbed.items():
        bare = layers[node.layer].sublayers() if node.layer in layers else True
        if node.op is ops.input_ or node.is_const:
            continue
        if bare and node.op not in ops.WEIGHT_OPS:
            renamed[node] = path
        paths.add(renamed.get(node, node.layer))
    named = graph.rebuild(lambda old, new: new.named(renamed[old]) if old in renamed else new)
    return named, frozenset(paths)
