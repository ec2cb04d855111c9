"""Reading a protobuf program, and making sure that it is whole before Paddle sees it."""

from __future__ import annotations

from typing import Any

from google.protobuf.message import DecodeError
from paddle.base.proto import framework_pb2 as proto

from graphq.frontends.paddle.saved.fragments import add_end
from graphq.frontends.paddle.saved.parameters import DTYPES
from graphq.frontends.paddle.saved.steps import arguments, ends, is_tensor, reads, variables
from graphq.ir import TensorType

_NO_WORK = ("data", "fill_constant")
_MAIN_RESULTS = ("Out", "Output", "Y")


def parsed(data: bytes) -> Any | None:
    """The program, or None if ``data`` is not one."""
    try:
        program = proto.ProgramDesc.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None
    if not (program.IsInitialized() and program.blocks and program.blocks[0].ops):
        return None
    names = {var.name for block in program.blocks for var in block.vars}
    for index, block in enumerate(program.blocks):
        for op in block.ops:
            inner = [attr.block_idx for attr in op.attrs if attr.type == proto.BLOCK]
            is_end = op.type in ("feed", "fetch")
            if (
                not all(index < other < len(program.blocks) for other in inner)
                or not names.issuperset(arguments(op.inputs))
                or (is_end and not (arguments(op.inputs) and arguments(op.outputs)))
            ):
                return None
    known = variables(program).keys() >= {*ends(program, "feed"), *ends(program, "fetch")}
    return program if known else None


def declared_type(var: Any) -> TensorType | None:
    """With -1 for a size that is left open. None for what NumPy cannot hold."""
    tensor = var.type.dense_tensor.tensor
    if not is_tensor(var) or tensor.data_type not in DTYPES:
        return None
    return TensorType(DTYPES[tensor.data_type], tuple(max(n, -1) for n in tensor.dims))


def stored_types(program: Any) -> dict[str, TensorType | None]:
    """The tensors that the program's parameter file holds."""
    stored = (var for var in variables(program).values() if var.persistable and is_tensor(var))
    types = {var.name: declared_type(var) for var in stored}
    return {name: tensor if tensor and tensor.shape else None for name, tensor in types.items()}


def add_ends(program: Any) -> None:
    """A program that was never saved is fed its data, and fetches what it leaves unused."""
    block = program.blocks[0]
    ops = list(block.ops)
    used = {name for op in ops for name in reads(program, op)}
    if not ends(program, "feed"):
        for column, var in enumerate([var for var in block.vars if var.need_check_feed]):
            add_end(program, "feed", var.name, column)
    if not ends(program, "fetch"):
        working = (op for op in ops if op.type not in _NO_WORK)
        made = (arguments(x for x in op.outputs if x.parameter in _MAIN_RESULTS) for op in working)
        unused = [name for names in made if used.isdisjoint(names) for name in names]
        for column, name in enumerate(unused):
            add_end(program, "fetch", name, column)
