"""What keeps a program right in Paddle's default predictor, which runs all it can in oneDNN."""

from __future__ import annotations

from typing import Any

import paddle

from graphq.frameworks.paddle import pir
from graphq.ir import Node, expanded, ops

# These run in oneDNN themselves, so they never read a converted view.
_SAFE_IN_PLACE = {"add", "subtract", "multiply"}


def respelled(node: Node, legacy: bool) -> Node:
    """``node`` itself where oneDNN computes Paddle's own op rightly."""
    if node.op is ops.resize and _resizes_in_onednn(node, legacy):
        return expanded(node, keep=lambda inner: inner is not node)
    if node.op is ops.absolute and node.dtype.kind == "i":  # it would be taken for floats
        return ops.maximum(node.inputs[0], -node.inputs[0])
    # Of two operands, oneDNN takes the larger first, also to divide.
    if legacy and node.op is ops.div and node.inputs[0].shape != node.shape:
        return ops.expand(node.inputs[0], shape=node.shape) / node.inputs[1]
    return node


def _resizes_in_onednn(node: Node, legacy: bool) -> bool:
    """In PIR that fails. Otherwise it takes the pixel nearest each centre, whatever was asked."""
    if not legacy:
        return node.attrs["mode"] == "nearest" or (node.attrs["mode"], node.rank) == ("linear", 4)
    return node.attrs["mode"] == "nearest" and ops.whole_factors(node) is None


def keep_shared_values(block: Any) -> None:
    """Stop the predictor from working in place on a value that another op reads.

    It gives an op outside oneDNN a view of oneDNN's result, and takes that view for a copy. An op
    with a persistable result is never run in place.
    """
    for op in block.ops:
        name = pir.short_name(op)
        if name in _SAFE_IN_PLACE or not hasattr(paddle._C_ops, f"{name}_"):
            continue
        if any(not x.has_one_use() for x in filter(pir.is_given, op.operands_source())):
            op.result(0).persistable = True
