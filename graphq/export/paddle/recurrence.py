"""Paddle's ``rnn`` op in the legacy format. It is the one op there whose results are a list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphq.frontends.paddle import pir

_INPUTS = ("Input", "PreState", "WeightList", "SequenceLength")


def rnn_slots(
    op: Any, name: Callable[[Any], str], temporary: Callable[[Any], str]
) -> tuple[dict[str, list[str]], dict[str, list[str]], dict[int, str]]:
    """Its inputs and outputs, and the name of each of its results by the result's hash."""
    inputs = {
        slot: list(map(name, x.get_defining_op().operands_source() if x.is_combine() else [x]))
        for slot, x in zip(_INPUTS, op.operands_source(), strict=False)
        if pir.is_given(x)
    }
    [split] = op.result(2).all_used_ops()
    names = {x.hash(): temporary(x) for x in (op.result(0), *split.results())}
    out, *states = names.values()
    dropout, reserve = (temporary(np.empty(0, np.uint8)) for _ in range(2))
    outputs = {"Out": [out], "State": states, "DropoutState": [dropout], "Reserve": [reserve]}
    return inputs, outputs, names
