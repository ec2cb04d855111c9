"""Ops that graphq lacks, each cut out as a small program that Paddle runs."""

from __future__ import annotations

import ctypes
import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.forking import NO_FORK, innermost_lock
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.saved.source import from_json
from graphq.ir import Array, TensorType

# A host op may come from a file, so it may only compute: none of these words is in its name.
_REACHING_OUT = {
    *("save", "load", "read_file", "py_func", "pylayer", "run_program", "engine", "kernel"),
    *("send_v2", "recv_v2", "p_send", "p_recv", "partial_send", "partial_recv", "send_and_recv"),
    *("listen", "pull", "push", "distributed", "comm", "nccl", "barrier", "c"),
    *("parameter", "feed"),
}
_DIALECTS = {"pd_op", "builtin", "cf", "custom_op"}


@dataclass(frozen=True, eq=False)
class SubProgram:
    """A ``HostCall``: a PIR program in JSON, with a ``data`` op for each operand."""

    name: str
    json: bytes
    framework = "paddle"

    @cached_property
    def program(self) -> Any:
        with NO_FORK:
            program = from_json(self.json, f"The host op {self.name!r}")
        for op in itertools.chain(*map(pir.nested, program.global_block().ops)):
            dialect, _, name = op.name().partition(".")
            if dialect not in _DIALECTS or any(f"_{w}_" in f"_{name}_" for w in _REACHING_OUT):
                raise GraphqError(
                    f"graphq does not run {op.name()}, which does more than compute; take it "
                    "out of the model."
                )
        return program

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        ops = [op for op in self.program.global_block().ops if pir.short_name(op) == self.name]
        return pir.attributes(ops[-1]) if ops else {}

    def _ops(self, name: str) -> list[Any]:
        return [op for op in self.program.global_block().ops if op.name() == name]

    @property
    def _runner(self) -> _Runner:
        if (runner := _RUNNERS.get(self)) is None:
            inputs = [op.attrs()["name"] for op in self._ops("pd_op.data")]
            with NO_FORK:
                runner = _RUNNERS.setdefault(self, _Runner(self.program, inputs))
        return runner

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            return self._runner(arrays)
        except GraphqError:
            raise
        except Exception as error:
            raise GraphqError(
                f"Paddle could not run its op {self.name!r} on this input: {pir.summary(error)}."
            ) from error

    def splice(self, operands: Sequence[Any]) -> list[Any]:
        """The op's results, with the op added to the program that Paddle is building."""
        mapping = core.pir.IrMapping()
        for op, operand in zip(self._ops("pd_op.data"), operands, strict=True):
            mapping.add(op.result(0), paddle.assign(operand))  # the op may work in place
        for op in self.program.global_block().ops:
            if op.name() not in ("pd_op.data", "pd_op.fetch"):
                _copy(op, mapping)
        return [mapping.look_up(op.operand_source(0)) for op in self._ops("pd_op.fetch")]

    def dump(self) -> bytes:
        return self.name.encode() + b"\n" + self.json

    def __reduce__(self) -> tuple[Any, ...]:
        return load_host, (self.dump(),)


class _Runner:
    """Paddle's executor without its Python front, which works only in static mode."""

    def __init__(self, program: Any, inputs: list[str]) -> None:
        self.scope, self.place = core.Scope(), core.Place()
        self.place.set_place(paddle.CPUPlace())
        self.plan = core.Plan([core.Job("default")], {"default": program.clone()})
        self.executor = core.StandaloneExecutor(self.place, self.plan, self.scope)
        self.inputs, self.lock = inputs, innermost_lock()

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        with self.lock:
            for name, array in zip(self.inputs, arrays, strict=True):
                tensor = self.scope.var(name).get_tensor()
                tensor.set(np.asarray(array, order="C"), paddle.CPUPlace())
            return [np.array(y) for y in self.executor.run(self.inputs, False)._move_to_list()]


_RUNNERS: weakref.WeakKeyDictionary[SubProgram, _Runner] = weakref.WeakKeyDictionary()


def _abandon_runners() -> None:
    """An executor's threads stay in the parent. Running or freeing it here would wait for them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*_RUNNERS.values()]))
    _RUNNERS.clear()


os.register_at_fork(after_in_child=_abandon_runners)


def _copy(op: Any, mapping: Any) -> None:
    op.clone(mapping, core.pir.CloneOptions(True, True, True))


def cut_out(
    name: str,
    ops: Sequence[Any],
    operands: Sequence[tuple[Any, TensorType]],
    results: Sequence[Any],
) -> SubProgram:
    """The program that runs ``ops`` on ``operands`` and fetches ``results``."""
    program, mapping = paddle.pir.Program(), core.pir.IrMapping()
    with pir.building(program):
        for index, (value, tensor) in enumerate(operands):
            mapping.add(value, pir.data(f"operand_{index}", tensor))
        for op in ops:
            _copy(op, mapping)
        for index, value in enumerate(results):
            paddle._C_ops.fetch(mapping.look_up(value), f"result_{index}", index)
    return load_host(name.encode() + b"\n" + pir.to_json(program))


def load_host(data: bytes) -> SubProgram:
    name, _, json = data.partition(b"\n")
    call = SubProgram(name.decode(errors="replace")[:100], json)
    _ = call.program
    return call
