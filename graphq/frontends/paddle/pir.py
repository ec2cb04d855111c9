"""Small helpers over Paddle's program representation, PIR."""

from __future__ import annotations

import itertools
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle.base import core, framework

from graphq.errors import GraphqError
from graphq.forking import awaited_by_fork
from graphq.ir import Array, Dim, TensorType

# Paddle has one current program for the whole process.
_BUILDING = awaited_by_fork(threading.RLock())
_BOOKKEEPING = {"op_callstack", "persistable", "place", "stop_gradient", "struct_name"}


@contextmanager
def building(program: Any) -> Iterator[None]:
    """Send Paddle's ops to ``program``, and afterwards leave every mode as it was."""
    with _BUILDING, ExitStack() as stack:
        inherited = framework._dygraph_tracer_
        stack.enter_context(framework._dygraph_guard(None))
        stack.enter_context(paddle.pir_utils.IrGuard())
        framework._dygraph_tracer_ = inherited  # the mode of a thread that starts meanwhile
        stack.enter_context(paddle.pir.core.program_guard(program, paddle.pir.Program()))
        yield


@contextmanager
def eager() -> Iterator[None]:
    """Run Paddle's ops at once and without gradients, even where the user is in static mode."""
    with ExitStack() as stack:
        if not paddle.in_dynamic_mode():
            stack.enter_context(paddle.base.dygraph.guard())
        stack.enter_context(paddle.no_grad())
        yield


def short_name(op: Any) -> str:
    """``relu`` for both ``pd_op.relu`` and its in-place form, ``pd_op.relu_``."""
    return str(op.name()).partition(".")[2].removesuffix("_")


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    name = {"FP16": "float16", "FP32": "float32", "FP64": "float64"}.get(dtype.name, dtype.name)
    if not re.fullmatch(r"bool|u?int\d+|float(16|32|64)|complex\d+", name.lower()):
        raise GraphqError(f"The model holds {name.lower()} tensors; convert it to float32.")
    return np.dtype(name.lower())


def attributes(op: Any) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, core.DataType):
            return None if value == core.DataType.UNDEFINED else numpy_dtype(value)
        if isinstance(value, float) and abs(value) < 1 and value == float(np.float32(value)):
            return float(str(np.float32(value)))  # 1e-05, as the user wrote it
        return value

    return {key: plain(value) for key, value in op.attrs().items() if key not in _BOOKKEEPING}


def is_given(value: Any) -> bool:
    """False for an optional operand that was left out, and for a result that is never made."""
    return bool(value.initialized())


def data(name: str, tensor: TensorType) -> Any:
    """A new input of the current program."""
    shape = [size if isinstance(size, int) else -1 for size in tensor.shape]
    dtype = paddle.pir.core.convert_np_dtype_to_dtype_(tensor.dtype)
    # paddle.static.data would put it at the start, after walking the whole program.
    return paddle._pir_ops.data(name, shape, dtype, core.Place())


def parameter(name: str, array: Array) -> Any:
    """A new parameter of the current program, of the array's type."""
    zeros = paddle.nn.initializer.Constant(0)
    return paddle.pir.core.create_parameter(array.dtype, array.shape, name, initializer=zeros)


def set_shape(value: Any, shape: Sequence[Dim]) -> None:
    fixed = [size if isinstance(size, int) else -1 for size in shape]
    value.set_type(core.pir.create_shaped_type(value.type(), fixed))


def set_type(value: Any, tensor: TensorType) -> None:
    with building(paddle.pir.Program()):
        value.set_type(data("like", tensor).type())


def nested(op: Any) -> Iterator[Any]:
    """``op`` and every op in its sub-blocks."""
    yield op
    for block in op.blocks():
        for inner in block.ops:
            yield from nested(inner)


def in_order(program_ops: Sequence[Any], *names: str) -> list[Any]:
    """The ops of these names, such as ``fetch``, by their columns."""
    chosen = [op for op in program_ops if op.name().removeprefix("pd_op.") in names]
    return sorted(chosen, key=lambda op: op.attrs().get("col", 0))


def reads(op: Any) -> list[Any]:
    """The values from outside ``op`` that it, or anything in its sub-blocks, reads."""
    found = core.pir.get_used_external_value(op) if op.num_regions() else []
    return [value for value in (*op.operands_source(), *found) if is_given(value)]


def to_json(program: Any) -> bytes:
    for op in itertools.chain(*map(nested, program.global_block().ops)):
        # These are most of the file, and the call stack holds this machine's paths.
        for name in ("op_callstack", "struct_name", *["stop_gradient"] * (op.num_operands() > 0)):
            if op.has_attr(name):
                op.erase_attr(name)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.json")
        core.serialize_pir_program(program, str(path))
        return path.read_bytes()


def summary(error: BaseException) -> str:
    """All that one of Paddle's errors says, on one line and without its stack."""
    text = str(error).rpartition("Error Message Summary:")[2].strip(" \n-")
    return " ".join(re.sub(r"\(at \S+:\d+\)", "", text).split()).rstrip(".") or type(error).__name__
