"""Ops that graphq lacks, each cut out as a small program that Paddle runs."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import paddle
from paddle.base import core

from graphq.caching import cached_property
from graphq.errors import GraphqError
from graphq.forking import NO_FORK
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.child import Failure, apart
from graphq.frontends.paddle.executors import LegacyExecutor, PirExecutor
from graphq.frontends.paddle.saved.fragments import body
from graphq.frontends.paddle.saved.legacy import parsed
from graphq.frontends.paddle.saved.source import from_json
from graphq.frontends.paddle.saved.steps import SCHEMAS
from graphq.frontends.paddle.saved.translation import translation
from graphq.ir import Array, TensorType
from graphq.isolation import is_rehearsal, without_native_log
from graphq.model import Runner

# A host op may come from a file, so it may only compute: none of these words is in its name.
_REACHING_OUT = {
    *("save", "load", "read_file", "py_func", "pylayer", "run_program", "engine", "kernel"),
    *("send_v2", "recv_v2", "p_send", "p_recv", "partial_send", "partial_recv", "send_and_recv"),
    *("listen", "pull", "push", "distributed", "comm", "nccl", "barrier", "c"),
    *("parameter", "feed", "reader"),
}
_DIALECTS = {"pd_op", "builtin", "cf", "custom_op"}
_NOT_SETTINGS = ("sub_block", "with_quant_attr")


@dataclass(frozen=True, eq=False)
class PaddleCall(ABC):
    """A ``HostCall``: a small program, whose file is ``data``."""

    name: str
    data: bytes
    framework = "paddle"

    @property
    @abstractmethod
    def attrs(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def checked(self) -> Self:
        """Once it is known to be whole, and to do nothing but compute."""

    @abstractmethod
    def executor(self) -> Runner: ...

    @abstractmethod
    def splice(self, operands: Sequence[Any]) -> list[Any]:
        """The op's results, with the op added to the PIR program that Paddle is building."""

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """In this process, and with Paddle's own errors."""
        if (executor := _EXECUTORS.get(self)) is None:
            with NO_FORK:
                executor = _EXECUTORS.setdefault(self, self.executor())
        if type(self) in _INTRODUCED:
            return executor(arrays)
        with NO_FORK, without_native_log():
            _INTRODUCED.add(type(self))
            return executor(arrays)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        try:
            return apart(_run, self.dump(), list(arrays)) if is_rehearsal() else self.run(arrays)
        except Exception as error:
            raise GraphqError(
                f"Paddle could not run its op {self.name!r} on this input: {pir.summary(error)}."
            ) from error

    def dump(self) -> bytes:
        return self.name.encode() + b"\n" + self.data

    def __reduce__(self) -> tuple[Any, ...]:
        return load_host, (self.dump(),)


def _check_computes(name: str, is_known: bool = True) -> None:
    if not is_known or any(f"_{word}_" in f"_{name.rpartition('.')[2]}_" for word in _REACHING_OUT):
        raise GraphqError(
            f"graphq does not run {name}, which does more than compute; take it out of the model."
        )


class SubProgram(PaddleCall):
    """A PIR program in JSON, with a ``data`` op for each operand."""

    @cached_property
    def program(self) -> Any:
        with NO_FORK:
            return from_json(self.data, f"The host op {self.name!r}")

    def checked(self) -> Self:
        for op in itertools.chain(*map(pir.nested, self.program.global_block().ops)):
            _check_computes(op.name(), op.name().partition(".")[0] in _DIALECTS)
        return self

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        ops = [op for op in self.program.global_block().ops if pir.short_name(op) == self.name]
        return pir.attributes(ops[-1]) if ops else {}

    def _ops(self, name: str) -> list[Any]:
        return [op for op in self.program.global_block().ops if op.name() == name]

    def executor(self) -> Runner:
        return PirExecutor(self.program, [op.attrs()["name"] for op in self._ops("pd_op.data")])

    def splice(self, operands: Sequence[Any]) -> list[Any]:
        mapping = core.pir.IrMapping()
        inputs = pir.in_order(self.program.global_block().ops, "data", "feed")
        for op, operand in zip(inputs, operands, strict=True):
            mapping.add(op.result(0), paddle.assign(operand))  # the op may work in place
        for op in self.program.global_block().ops:
            if op.name() not in ("pd_op.data", "pd_op.feed", "pd_op.fetch"):
                _copy(op, mapping)
        return [mapping.look_up(op.operand_source(0)) for op in self._ops("pd_op.fetch")]


class LegacyOps(PaddleCall):
    """Legacy ops as they were written, with a ``feed`` op for each operand."""

    @cached_property
    def program(self) -> Any:
        if (program := parsed(self.data)) is None:
            raise GraphqError(f"The host op {self.name!r} is damaged; save the model again.")
        return program

    def checked(self) -> Self:
        for op in itertools.chain(body(self.program), *(b.ops for b in self.program.blocks[1:])):
            if op.type not in SCHEMAS:
                raise GraphqError(
                    f"This Paddle has no op {op.type!r}; load any custom ops first, or save the "
                    "model again with a later Paddle."
                )
            _check_computes(op.type)
        return self

    @cached_property
    def attrs(self) -> Mapping[str, Any]:
        block = (program := core.ProgramDesc(self.data)).block(0)
        found = [op for op in map(block.op, range(block.op_size())) if op.type() == self.name]
        names = [name for op in found[-1:] for name in op.attr_names()]
        attrs = {name: found[-1].attr(name) for name in names if name not in _NOT_SETTINGS}
        del program  # which owns the ops
        return attrs

    def executor(self) -> Runner:
        return LegacyExecutor(self.program)

    def splice(self, operands: Sequence[Any]) -> list[Any]:
        try:
            return SubProgram(self.name, translation(self.data)).splice(operands)
        except Failure as error:
            raise GraphqError(
                f"Paddle cannot put its legacy op {self.name!r} in the new format ({error}); "
                "export to a .pdmodel file instead."
            ) from error


_EXECUTORS: weakref.WeakKeyDictionary[PaddleCall, Runner] = weakref.WeakKeyDictionary()
_INTRODUCED: set[type] = set()
"""Each kind of executor logs that it is running, the first time."""


def _abandon_executors() -> None:
    """An executor's threads stay in the parent. Running or freeing it here would wait for them."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([*_EXECUTORS.values()]))
    _EXECUTORS.clear()


os.register_at_fork(after_in_child=_abandon_executors)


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
    return SubProgram(name, pir.to_json(program)).checked()


def load_host(data: bytes) -> PaddleCall:
    name, _, program = data.partition(b"\n")
    kind = SubProgram if program.startswith(b"{") else LegacyOps
    return kind(name.decode(errors="replace")[:100], program).checked()


_loaded = functools.lru_cache(maxsize=64)(load_host)


def _run(data: bytes, arrays: Sequence[Array]) -> list[Array]:
    return _loaded(data).run(arrays)
