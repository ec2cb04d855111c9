"""Turning a legacy program into nodes, one step at a time.

Paddle translates each step to PIR for the types that its operands really have, and the converters
take it from there. A step for which either fails stays as it is, in a host op.
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from graphq.errors import GraphqError
from graphq.frontends.converting.claims import MISREAD
from graphq.frontends.converting.names import layer_named
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.converters import CONVERTERS, Operand
from graphq.frontends.paddle.converters.views import with_bias
from graphq.frontends.paddle.host import LegacyOps
from graphq.frontends.paddle.saved import fragments
from graphq.frontends.paddle.saved.legacy import declared_type
from graphq.frontends.paddle.saved.source import deserialized
from graphq.frontends.paddle.saved.steps import Step, ends, inner_blocks, steps_of, variables
from graphq.frontends.paddle.saved.translation import translation
from graphq.frontends.paddle.tracing.blocks import BlockReader
from graphq.frontends.paddle.tracing.names import layer_of
from graphq.ir import FLOAT, Node, TensorType

_PRODUCTS = ("conv", "depthwise_conv", "matmul", "mul")
_WEIGHT_DEPTH = 3
_NOT_TRIED = TensorType(FLOAT, ())


class LegacyProgram:
    """What stays the same each time that a program is read."""

    def __init__(self, program: Any) -> None:
        self.program, self.declared, self.steps = program, variables(program), steps_of(program)
        self.outputs = ends(program, "fetch")
        self.kinds = {op.type for op in program.blocks[0].ops}
        self.uses = Counter([*self.outputs, *(n for step in self.steps for n in step.operands)])
        self.makers = {name: step for step in self.steps for name in step.results}

    def input_types(self) -> dict[str, TensorType]:
        types = {name: declared_type(self.declared[name]) for name in ends(self.program, "feed")}
        if others := [name for name, tensor in types.items() if tensor is None]:
            raise GraphqError(
                f"Its input {others[0]!r} is not a dense tensor of real numbers; save the model "
                "without the ops that prepare its inputs."
            )
        return {name: tensor for name, tensor in types.items() if tensor}

    def layer(self, step: Step) -> str:
        """The name that the parameter of its op, as a weight or behind one, tells of."""
        slots = sorted(step.ops[-1].inputs, key=lambda slot: slot.parameter == "Bias")
        main = ("X", "Input", "Ids")
        for name in (n for slot in slots if slot.parameter not in main for n in slot.arguments):
            for _ in range(_WEIGHT_DEPTH):
                if name in self.declared and self.declared[name].persistable:
                    return layer_named(name)
                inputs = self.makers[name].ops[-1].inputs if name in self.makers else []
                name = next((n for x in inputs if x.parameter in main for n in x.arguments), "")
        return ""

    def ends_a_product(self, step: Step) -> bool:
        """Whether the op's first operand is a product that nothing else reads."""
        names = [n for slot in step.ops[0].inputs if slot.parameter == "X" for n in slot.arguments]
        makers = [self.makers[name] for name in names if name in self.makers]
        is_product = any(maker.ops[-1].type.startswith(_PRODUCTS) for maker in makers)
        return is_product and self.uses[names[0]] == 1


class LegacyReader(BlockReader):
    def outputs(self, source: LegacyProgram) -> list[Node]:
        values = dict(self.inputs)

        def value(name: str) -> Node:
            if name not in values and name not in self.parameters:
                raise GraphqError(f"It reads the variable {name!r}, which nothing writes.")
            return values[name] if name in values else self.parameter(name)

        for step in source.steps:
            results = self._step(source, step, list(map(value, step.operands)))
            values.update(zip(step.results, results, strict=True))
        return list(map(value, source.outputs))

    def _step(self, source: LegacyProgram, step: Step, operands: list[Node]) -> list[Node]:
        types = [node.type for node in operands]
        fragment = fragments.cut(source.program, source.declared, step, types)
        data, layer = fragment.SerializeToString(), source.layer(step)
        controls = [op.type for op in step.ops if inner_blocks(source.program, op)]
        self.inputs = dict(zip(ends(fragment, "feed"), operands, strict=True))
        self._may_be_bias = len(step.ops) == 1 and source.ends_a_product(step)
        # The ops in a sub-block are named after their own parameters.
        stored = [n for n in step.operands if n in self.parameters and n not in source.makers]
        if (program := _in_pir(data, tuple(stored) if controls else ())) is not None:
            try:
                return self._translated(program, "" if controls else layer)
            except MISREAD:
                pass
        name = controls[0].replace("conditional_block", "if") if controls else step.ops[-1].type
        declared = [declared_type(source.declared[n]) or _NOT_TRIED for n in step.results]
        call = LegacyOps(name.removesuffix("_infer"), data).checked()
        if name == "multiclass_nms" and len(step.ops) == 1 and not self.hosted(name, layer):
            with contextlib.suppress(*MISREAD):
                return self._first_nms(step, operands, call)
        return self.host_results(call, operands, declared, "" if controls else layer, False)

    def _first_nms(self, step: Step, operands: list[Node], call: LegacyOps) -> list[Node]:
        """PIR has no form for it."""
        given = dict(zip(step.operands, operands, strict=True))
        slots = {slot.parameter: slot.arguments for slot in step.ops[0].inputs}
        tensors = [given[slots[slot][0]] for slot in ("BBoxes", "Scores")]
        results = CONVERTERS[call.name](tensors, {**call.attrs, "fresh": self.nesting.fresh})
        assert isinstance(results, tuple)
        self._made.update(nodes := [x for x in results if isinstance(x, Node)])
        return nodes

    def _translated(self, program: Any, layer: str) -> list[Node]:
        program_ops = program.global_block().ops
        self.forget()
        for op in program_ops:
            self.read(op, layer or layer_of(op))
        return [self.node(op.operand_source(0)) for op in pir.in_order(program_ops, "fetch")]

    def _biased(self, op: Any, operands: Sequence[Operand]) -> Node | None:
        if op.get_parent_block().parent_op.name() != "builtin.module":
            return super()._biased(op, operands)
        is_bias = self._may_be_bias and op.name() == "pd_op.add"
        return with_bias(*operands) if is_bias else None  # type: ignore[arg-type]

    def _hosted(self, op: Any, layer: str) -> list[Operand]:
        raise GraphqError("Only the whole step is left to Paddle, in the form that it came in.")


@functools.lru_cache(maxsize=512)
def _in_pir(data: bytes, stored: tuple[str, ...]) -> Any | None:
    """None where Paddle fails, or passes over an operand."""
    try:
        program = deserialized(translation(data, stored))
    except MISREAD:
        return None
    program_ops = program.global_block().ops
    is_plain = not any(op.num_regions() for op in program_ops)
    unread = any(op.result(0).use_empty() for op in pir.in_order(program_ops, "feed"))
    return None if is_plain and unread else program
