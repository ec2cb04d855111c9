"""Legacy host ops, which go back into a legacy program as they came.

The program is first built in PIR, which has no place for them. There each stands as a ``fetch`` of
its operands and then a ``data`` op for each of its results.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import paddle

from graphq.frontends.paddle import pir
from graphq.frontends.paddle.host import LegacyOps
from graphq.frontends.paddle.saved import fragments
from graphq.frontends.paddle.saved.steps import arguments, ends, writes
from graphq.ir import TensorType

_PREFIX = "graphq.host"


class Placeholders:
    def __init__(self) -> None:
        self._calls: list[tuple[LegacyOps, list[Any], list[Any]]] = []

    def add(
        self, call: LegacyOps, operands: Sequence[Any], types: Sequence[TensorType]
    ) -> list[Any]:
        """The results of ``call``, in the program that Paddle is building."""
        stem = f"{_PREFIX}_{len(self._calls)}"
        for index, x in enumerate(operands):
            paddle._C_ops.fetch(x, f"{stem}_operand_{index}", 0)
        block = paddle.pir.core.default_main_program().global_block()
        fetches = block.ops[len(block.ops) - len(operands) :]
        results = [pir.data(f"{stem}_result_{i}", tensor) for i, tensor in enumerate(types)]
        self._calls.append((call, fetches, results))
        return results

    def holds(self, op: Any) -> bool:
        return pir.short_name(op) in ("data", "fetch") and op.attrs()["name"].startswith(_PREFIX)

    def at(self, op: Any) -> tuple[LegacyOps, list[Any], list[Any]] | None:
        """The call, its operands and its results, if ``op`` stands for the first of those."""
        for call, fetches, results in self._calls:
            if results[0].get_defining_op().id() == op.id():
                return call, [fetch.operand_source(0) for fetch in fetches], results
        return None


def splice(call: LegacyOps, operands: Sequence[str], program: Any, block: Any) -> list[str]:
    """Append the call's ops to a block of ``program``, and give the names of its results."""
    source, stem = call.program, f"host_{len(block.vars)}."
    ops, given = fragments.body(source), dict(zip(ends(source, "feed"), operands, strict=True))
    changed = {name for op in ops for name in (*arguments(op.outputs), *writes(source, op))}
    shared = {name: outer for name, outer in given.items() if name not in changed}

    def renamed(name: str) -> str:
        return shared.get(name, stem + name)

    for var in fragments.own_variables(source):
        if var.name not in shared:
            block.vars.add(name=renamed(var.name), type=var.type)
    for name in (name for name in given if name in changed):
        copy = block.ops.add(type="assign")
        copy.inputs.add(parameter="X", arguments=[given[name]])
        copy.outputs.add(parameter="Out", arguments=[renamed(name)])
    fragments.copy_ops(source, ops, program, block, renamed)
    return list(map(renamed, ends(source, "fetch")))
