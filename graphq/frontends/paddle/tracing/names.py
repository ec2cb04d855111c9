"""A program keeps no layers, but ``conv2d_3.w_0`` tells of one called ``conv2d_3``."""

from __future__ import annotations

from typing import Any

from graphq.frontends.converting.names import layer_named
from graphq.frontends.paddle import pir

_WEIGHT_DEPTH = 3


def layer_of(op: Any) -> str:
    values = op.operands_source()[1:] if op.name().startswith("pd_op.") else []
    for value in filter(pir.is_given, values):
        for _ in range(_WEIGHT_DEPTH):
            if (source := value.get_defining_op()) is None:
                break
            if source.name() == "builtin.parameter":
                return layer_named(source.attrs()["parameter_name"])
            if not source.num_operands() or not pir.is_given(source.operand_source(0)):
                break
            value = source.operand_source(0)
    return ""
