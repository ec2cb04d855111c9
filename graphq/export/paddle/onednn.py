"""What keeps a program right in Paddle's default predictor, which runs all it can in oneDNN."""

from __future__ import annotations

from typing import Any

import paddle

from graphq.frontends.paddle import pir
from graphq.ir import FLOAT, Node, const, expanded, ops

# These run in oneDNN themselves, so they never read a converted view.
_SAFE_IN_PLACE = {"add", "subtract", "multiply"}
_WINDOWS = ("conv", "pool", "interp")
_SOURCES = ("data", "parameter", "full", "full_int_array")
_NUMBERS = (paddle.float32, paddle.float64, paddle.int32, paddle.int64)


def respelled(node: Node, legacy: bool) -> Node:
    """``node`` itself where oneDNN computes Paddle's own op rightly."""
    if node.op is ops.resize and _resizes_in_onednn(node, legacy):
        return expanded(node, keep=lambda inner: inner is not node)
    if node.op is ops.absolute and node.dtype.kind == "i":  # it would be taken for floats
        return ops.maximum(node.inputs[0], -node.inputs[0])
    if node.op is ops.neg and node.dtype.kind == "i":  # a scale, which may be fused and lost
        return 0 - node.inputs[0]
    if node.op is ops.expand and (missing := node.rank - node.inputs[0].rank):
        x = node.inputs[0]
        return node.with_inputs(ops.reshape(x, shape=(*[1] * missing, *x.shape)))
    is_arithmetic = node.op.elementwise and node.op not in (ops.quantize, ops.dequantize)
    if is_arithmetic and any(x.rank == 0 and x.dtype == FLOAT for x in node.inputs):
        result = node.with_inputs(*map(_with_an_axis, node.inputs))
        return result if node.rank else ops.reshape(result, shape=())
    # Of two operands, oneDNN takes the larger first, also to divide.
    if legacy and node.op is ops.div and node.inputs[0].shape != node.shape:
        return ops.expand(node.inputs[0], shape=node.shape) / node.inputs[1]
    return node


def _with_an_axis(x: Node) -> Node:
    """oneDNN fails on a tensor of no axes, or computes something else."""
    if x.rank:
        return x
    return const(x.value.reshape(1), x.dtype) if x.is_const else ops.reshape(x, shape=(1,))


def _resizes_in_onednn(node: Node, legacy: bool) -> bool:
    """In PIR that fails. Otherwise it takes the pixel nearest each centre, whatever was asked."""
    if not legacy:
        return node.attrs["mode"] == "nearest" or (node.attrs["mode"], node.rank) == ("linear", 4)
    return node.attrs["mode"] == "nearest" and ops.whole_factors(node) is None


def keep_shared_values(program: Any) -> None:
    """Stop the predictor from working in place on a value that another op reads.

    It gives an op outside oneDNN a view of oneDNN's result, and takes that view for a copy. So an
    op that can work in place gets a real copy.
    """
    passes = paddle.pir.PassManager()  # the predictor's own, which makes more values shared
    passes.add_pass("common_subexpression_elimination_pass", {})
    passes.run(program)
    _distinct_outputs(program.global_block())
    for op in _every_op(program.global_block()):
        name = pir.short_name(op)
        if name in _SAFE_IN_PLACE or not hasattr(paddle._C_ops, f"{name}_"):
            continue
        for operand in op.operands():
            x = operand.source()
            if pir.is_given(x) and not x.has_one_use() and _may_come_from_onednn(x):
                _copy(operand)


def _every_op(block: Any) -> list[Any]:
    return [inner for top in block.ops for inner in pir.nested(top)]


def _distinct_outputs(block: Any) -> None:
    """A value that is fetched twice keeps only one of its names."""
    latest: dict[int, Any] = {}
    for operand in (op.operand(0) for op in block.ops if op.name() == "pd_op.fetch"):
        if (key := operand.source().hash()) in latest:
            operand.set_source(latest[key])  # two copies of one value would be merged
            _copy(operand)
        latest[key] = operand.source()


def plain_products(block: Any) -> None:
    """oneDNN reorders a window op's result, and its matmul reads that as if it had not."""
    reordered: set[int] = set()
    for op in _every_op(block):
        name = pir.short_name(op)
        operands = [x for x in op.operands() if x.source().hash() in reordered]
        if name == "matmul":
            _unshare(*op.operands())
            for operand in (x for x in operands if len(x.source().shape) > 2):
                _copy(operand)
        elif any(kind in name for kind in _WINDOWS) or (operands and name != "layer_norm"):
            reordered.update(result.hash() for result in op.results())


def _unshare(first: Any, second: Any) -> None:
    """A pass moves a transpose into the product and drops its operand, though that is read too."""
    for own, other in ((first, second), (second, first)):
        maker = other.source().get_defining_op()
        is_transposed = maker is not None and pir.short_name(maker) == "transpose"
        if is_transposed and maker.operand_source(0).is_same(own.source()):
            _copy(own)


def keep_apart(block: Any) -> None:
    """No pass matches across a copy. Those that find the int8 kernels must still match."""
    for op in _every_op(block):
        for operand in op.operands() if not pir.short_name(op).endswith("quantize_linear") else ():
            x = operand.source()
            if not (pir.is_given(x) and _may_come_from_onednn(x) and x.dtype == paddle.float32):
                continue
            maker = x.get_defining_op()
            if maker is not None and pir.short_name(maker) != "dequantize_linear":
                _copy(operand)


def plain_transposes(block: Any) -> None:
    """A pass moves a reshape into the transpose before it, and the next one sees the old rank."""
    for op in _every_op(block):
        chain = [op]
        while len(chain) < 3 and chain[-1] is not None and chain[-1].num_operands():
            x = chain[-1].operand_source(0)
            chain.append(x.get_defining_op() if pir.is_given(x) else None)
        if [x and pir.short_name(x) for x in chain] == ["transpose", "reshape", "transpose"]:
            _copy(chain[1].operand(0))


def plain_yields(block: Any) -> None:
    """What a sub-block gives back from oneDNN, no other kernel can read."""
    for inner in (inner for op in block.ops for inner in op.blocks()):
        plain_yields(inner)
        for operand in inner.ops[-1].operands() if inner.ops else ():
            if _may_come_from_onednn(x := operand.source()) and x.dtype == paddle.float32:
                _copy(operand)


def _copy(operand: Any) -> None:
    """By an op that oneDNN lacks, that never works in place, and that no pass removes."""
    paddle.pir.set_insertion_point(operand.owner())
    x = operand.source()
    operand.set_source((paddle.logical_or if x.dtype == paddle.bool else paddle.maximum)(x, x))
    paddle.pir.reset_insertion_point_to_end()


def _may_come_from_onednn(x: Any) -> bool:
    is_stored = (op := x.get_defining_op()) is not None and pir.short_name(op) in _SOURCES
    return x.is_dense_tensor_type() and x.dtype in _NUMBERS and not is_stored
