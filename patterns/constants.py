"""Ops that can be worked out before the model runs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from graphq.ir import Array, Node, Size, reference
from graphq.rewrite import RuleSet, const, op, require, rule

# Folding a broadcast or a lookup makes the saved model larger; past this many values, it stays.
_LARGEST_GROWN = 2**18


def _is_fixed(attr: Any) -> bool:
    return all(map(_is_fixed, attr)) if isinstance(attr, tuple) else not isinstance(attr, Size)


def _is_known(node: Node) -> bool:
    return all(x.is_const for x in node.inputs) and _is_fixed(tuple(node.attrs.values()))


_CANDIDATE = op.any(const._) | op.any(const._, const._, ...) | op.arange(...) | op.size(...)


@rule(_CANDIDATE.where(_is_known, "read only constants and fixed sizes").named("node"))
def fold_constants(node: Node) -> Array:
    """An op on constants becomes a constant."""
    require(node.op.name != "host", "a host op may be random")
    require(not node.op.has_items, "it has several results")
    require(node.op.name not in ("carried", "captured"), "it marks a body")
    require(node.op.name != "dequantize", "int8 weights stay int8")
    values = [x.value for x in node.inputs]
    most = max(_LARGEST_GROWN, sum(value.size for value in values))
    small = math.prod(size for size in node.shape if isinstance(size, int)) <= most
    require(small or node.op.name == "matmul", "the result would be far larger than its operands")
    return np.asarray(reference.compute(node, values, {}), order="C")


RULES = RuleSet(fold_constants)
