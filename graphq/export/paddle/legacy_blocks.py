"""PIR's ``while`` and ``if`` in the legacy format, whose blocks write to outer variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from paddle.base.proto import framework_pb2 as proto

from graphq.frontends.paddle.saved.steps import arguments

if TYPE_CHECKING:
    from graphq.export.paddle.legacy import Writer


def write_while(writer: Writer, op: Any) -> None:
    starts, [body] = op.operands_source(), op.blocks()
    variables = [writer.temporary(x) for x in starts]
    _assign(writer, list(map(writer.name, starts)), variables)
    with _sub_block(writer) as block:
        writer.names |= {x.hash(): name for x, name in zip(body.args(), variables[1:], strict=True)}
        _write(writer, body, variables)
    slots = {"X": _outer_reads(block), "Condition": variables[:1]}
    _add(writer, "while", block, slots, {"Out": variables}, "StepScopes", {"is_test": True})
    writer.names |= {x.hash(): name for x, name in zip(op.results(), variables[1:], strict=True)}


def write_if(writer: Writer, op: Any) -> None:
    """Each way has variables of its own, and ``select_input`` takes one of the two."""
    condition = op.operand_source(0)
    tests = [writer.name(condition), writer.temporary(condition)]
    writer.add("logical_not", {"X": tests[:1]}, tests[1:], {})
    ways = []
    for test, way in zip(tests, op.blocks(), strict=True):
        ways.append(variables := [writer.temporary(x) for x in op.results()])
        with _sub_block(writer) as block:
            _write(writer, way, variables)
        slots, attrs = {"Cond": [test], "Input": _outer_reads(block)}, {"is_scalar_condition": True}
        _add(writer, "conditional_block", block, slots, {"Out": variables}, "Scope", attrs)
    mask = writer.int32(condition)
    for result, yes, no in zip(op.results(), *ways, strict=True):
        name = writer.names[result.hash()] = writer.temporary(result)
        writer.add("select_input", {"X": [no, yes], "Mask": [mask]}, [name], {})


BLOCK_WRITERS = {"while": write_while, "if": write_if}


@contextmanager
def _sub_block(writer: Writer) -> Iterator[Any]:
    """A constant that is first needed inside is written there, and again if it is needed after."""
    outer, names = writer.block, dict(writer.names)
    writer.block = writer.desc.blocks.add(idx=len(writer.desc.blocks), parent_idx=outer.idx)
    yield writer.block
    stored = {key: name for key, name in writer.names.items() if name in writer.used}
    writer.block, writer.names = outer, names | stored


def _write(writer: Writer, block: Any, variables: Sequence[str]) -> None:
    """What a block yields is always a copy, and so never one of ``variables`` itself."""
    *members, last = block.ops
    writer.write_all(members)
    _assign(writer, list(map(writer.name, last.operands_source())), variables)


def _assign(writer: Writer, sources: Sequence[str], targets: Sequence[str]) -> None:
    for source, target in zip(sources, targets, strict=True):
        writer.add("assign", {"X": [source]}, [target], {})


def _outer_reads(block: Any) -> list[str]:
    own = {var.name for var in block.vars}
    read = dict.fromkeys(name for op in block.ops for name in arguments(op.inputs))
    return [name for name in read if name not in own]


def _add(
    writer: Writer, kind: str, block: Any, inputs: Any, outputs: Any, scopes: str, attrs: Any
) -> None:
    name = writer.temporary(np.empty(0, np.float32))
    writer.block.vars[-1].type.Clear()
    writer.block.vars[-1].type.type = proto.VarType.STEP_SCOPES
    writer.add(kind, inputs, {**outputs, scopes: [name]}, attrs)
    writer.block.ops[-1].attrs.add(name="sub_block", type=proto.BLOCK, block_idx=block.idx)
