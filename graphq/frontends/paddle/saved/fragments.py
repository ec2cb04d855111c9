"""A step of a legacy program as a program of its own, and such a program inside another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from paddle.base.proto import framework_pb2 as proto

from graphq.frontends.paddle.saved.parameters import CODES
from graphq.frontends.paddle.saved.steps import (
    Step,
    arguments,
    inner_blocks,
    is_tensor,
    nested_blocks,
)
from graphq.ir import TensorType

# The first three choose a kernel whose results no other can read. The rest do not change a result.
_LEFT_OUT = {
    *("use_mkldnn", "use_onednn", "mkldnn_data_type", "op_callstack", "op_device", "op_namescope"),
    *("op_role", "op_role_var", "skip_eager_deletion_vars"),
}
_HOLDERS = {"feed": proto.VarType.FEED_MINIBATCH, "fetch": proto.VarType.FETCH_LIST}


def empty_program() -> Any:
    program = proto.ProgramDesc()
    block = program.blocks.add(idx=0, parent_idx=-1)
    for name, kind in _HOLDERS.items():
        block.vars.add(name=name, persistable=True).type.type = kind
    return program


def add_end(program: Any, kind: str, name: str, column: int) -> None:
    """A ``feed`` or a ``fetch`` op for the variable ``name``."""
    op = program.blocks[0].ops.add(type=kind)
    op.inputs.add(parameter="X", arguments=[kind if kind == "feed" else name])
    op.outputs.add(parameter="Out", arguments=[name if kind == "feed" else kind])
    op.attrs.add(name="col", type=proto.INT, i=column)


def set_type(var: Any, tensor: TensorType) -> None:
    var.type.type = proto.VarType.DENSE_TENSOR
    var.type.dense_tensor.tensor.data_type = CODES[tensor.dtype]
    var.type.dense_tensor.tensor.dims[:] = [n if isinstance(n, int) else -1 for n in tensor.shape]


def cut(
    program: Any, declared: Mapping[str, Any], step: Step, operands: Sequence[TensorType]
) -> Any:
    """The program that is fed the step's operands and fetches its results.

    Without sub-blocks it has neither the source's names nor its declared sizes, so that like steps
    give the same program.
    """
    is_plain = not any(inner_blocks(program, op) for op in step.ops)
    used = dict.fromkeys([*step.operands, *_mentioned(program, step.ops)])
    names = {name: f"v{i}" if is_plain else name for i, name in enumerate(used)}
    fragment, types = empty_program(), dict(zip(step.operands, operands, strict=True))
    for name in filter(declared.__contains__, used):
        var = fragment.blocks[0].vars.add(name=names[name], type=declared[name].type)
        if name in types:
            set_type(var, types[name])
        elif is_plain and is_tensor(var):
            dims = var.type.dense_tensor.tensor.dims
            dims[:] = [-1] * len(dims)
    for column, name in enumerate(step.operands):
        add_end(fragment, "feed", names[name], column)
    copy_ops(program, step.ops, fragment, fragment.blocks[0], names.__getitem__)
    for column, name in enumerate(step.results):
        add_end(fragment, "fetch", names[name], column)
    return fragment


def body(program: Any) -> list[Any]:
    return [op for op in program.blocks[0].ops if op.type not in _HOLDERS]


def own_variables(program: Any) -> list[Any]:
    return [var for var in program.blocks[0].vars if var.name not in _HOLDERS]


def _mentioned(program: Any, ops: Sequence[Any]) -> Iterator[str]:
    blocks = [block for op in ops for block in nested_blocks(program, op)]
    for op in (*ops, *(inner for block in blocks for inner in block.ops)):
        yield from arguments([*op.inputs, *op.outputs])
        yield from (name for a in op.attrs for name in (a.var_name, *a.vars_name) if name)
    yield from (var.name for block in blocks for var in block.vars)


def copy_ops(
    source: Any, ops: Sequence[Any], target: Any, block: Any, rename: Callable[[str], str]
) -> None:
    """Append ``ops`` of the program ``source``, with their sub-blocks, to a block of ``target``."""
    for op in ops:
        copy = block.ops.add(type=op.type)
        for old, new in ((op.inputs, copy.inputs), (op.outputs, copy.outputs)):
            for slot in old:
                new.add(parameter=slot.parameter, arguments=list(map(rename, slot.arguments)))
        copy.attrs.extend(attr for attr in op.attrs if attr.name not in _LEFT_OUT)
        for attr in copy.attrs:
            attr.vars_name[:] = list(map(rename, attr.vars_name))
            if attr.var_name:
                attr.var_name = rename(attr.var_name)
            if attr.type == proto.BLOCK:
                inner = source.blocks[attr.block_idx]
                added = target.blocks.add(idx=len(target.blocks), parent_idx=block.idx)
                attr.block_idx = added.idx
                for var in (var for var in inner.vars if not var.persistable):
                    added.vars.add(name=rename(var.name), type=var.type)
                copy_ops(source, inner.ops, target, added, rename)
