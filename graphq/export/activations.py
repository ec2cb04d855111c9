"""The activation scales that other runtimes take: one for a whole tensor."""

from __future__ import annotations

from graphq.errors import GraphqError
from graphq.ir import Graph, Node, encoding_of, ops


def is_per_tensor(node: Node) -> bool:
    """Whether ``node`` quantizes, or dequantizes, with one fixed scale and zero point."""
    if node.op is ops.quantize:
        node = ops.dequantize(node, *node.inputs[1:])
    encoding = encoding_of(node)
    return encoding is not None and encoding.sharing == "tensor"


def is_rounding(x: Node) -> bool:
    """Whether ``x`` is ``dequantize(quantize(...))``."""
    return x.op is ops.dequantize and x.inputs[0].op is ops.quantize


def is_per_tensor_rounding(x: Node) -> bool:
    return is_rounding(x) and is_per_tensor(x) and is_per_tensor(x.inputs[0])


def finer_scales(graph: Graph, node: Node, limit: str) -> GraphqError:
    """The refusal of ``node``. ``limit`` says what the runtime cannot do with its scales."""
    layers = [x.layer for x in (*graph.users(node), node) if x.layer]
    subject = f"Layer {layers[0]!r}" if layers else "The model"
    return GraphqError(
        f"{subject} has activation scales per channel, row or example, which {limit}. Quantize "
        "with qconfig=graphq.QConfig.portable(), and export that model. If the scales came with "
        "the model, start from its float version."
    )
