"""Matrix products."""

from __future__ import annotations

from graphq.frontends.converting import products
from graphq.frontends.converting.claims import require
from graphq.frontends.converting.free_sizes import stretched
from graphq.frontends.converting.views import permuted, swapped, view
from graphq.frontends.einsum import Einsum
from graphq.frontends.onnx.converters.table import Use, converts
from graphq.ir import Node, const, ops


@converts("MatMul", ops.linear, ops.matmul)
def _matmul(a: Node, b: Node, *, use: Use) -> Node:
    if min(a.rank, b.rank) > 2:
        stacks = [ops.expand(const(True), shape=x.shape[:-2]) for x in (a, b)]
        first, second = stretched(stacks, use.facts.example)
        a, b = view(a, first.shape + a.shape[-2:]), view(b, second.shape + b.shape[-2:])
    return products.matmul(a, b)


@converts("com.microsoft.FusedMatMul", ops.linear, ops.matmul)
def _scaled_product(
    a: Node,
    b: Node,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Node:
    require(not transBatchA and not transBatchB)
    y = products.matmul(swapped(a) if transA else a, swapped(b) if transB else b)
    return y if alpha == 1 else y * alpha


@converts("Gemm", ops.linear, ops.matmul)
def gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    require(b.rank == 2 and (a.rank == 2 or not transA))
    y = _scaled_product(a, b, alpha=alpha, transA=transA, transB=transB)
    return biased(y, c if beta == 1 else c * beta) if c and beta else y


def biased(y: Node, bias: Node | None) -> Node:
    """``y`` is a bare product. No rule would fold a bias into quantized weights."""
    if bias and y.op is ops.linear and bias.shape in (y.shape[-1:], (1, y.shape[-1])):
        return y.with_inputs(*y.inputs[:2], view(bias, y.shape[-1:]))
    return y + bias if bias else y


@converts("Einsum", ops.matmul)
def _einsum(*operands: Node, equation: str) -> Node:
    return Einsum(products.matmul, view, permuted)(equation, operands)
