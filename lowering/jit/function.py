"""A generated function: its variables, branches and loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from graphq.ir import BOOL, INT64
from graphq.lowering.jit.code import Code
from graphq.lowering.jit.memory import Pointer, at_address
from graphq.lowering.jit.uneven import even
from graphq.lowering.jit.values import DType, Index, Number, Value, literal, type_text


@dataclass(frozen=True)
class Variable:
    """A value that changes. It ends up in registers."""

    slot: str
    first: Value
    type: str

    def get(self) -> Value:
        code, first = self.first.code, self.first
        name = code.result(f"load {self.type}, ptr {self.slot}", pure=False)
        return Value(code, first.dtype, even(first.lanes), name).resized(first.lanes)

    def set(self, value: Number) -> None:
        held = self.first.like(value).resized(even(self.first.lanes))
        self.first.code.do(f"store {held}, ptr {self.slot}")


class Function(Code):
    """Takes ``arity`` 64-bit integers, which may be addresses, and returns one."""

    def __init__(self, arity: int) -> None:
        super().__init__()
        self.parameters = [Value(self, INT64, 1, f"%p{i}") for i in range(arity)]

    def index(self, value: Index) -> Value:
        return literal(self, 0).like(value)

    def table(self, parameter: int, frozen: bool = True) -> Pointer:
        """The 64-bit integers that a parameter points to."""
        with self.at_entry():
            return at_address(self.parameters[parameter], frozen=frozen)

    def variable(self, first: Index) -> Variable:
        value = self.index(first)
        held = type_text(value.dtype, even(value.lanes))
        with self.at_entry():
            variable = Variable(self.result(f"alloca {held}", pure=False), value, held)
        variable.set(value)
        return variable

    def local(self, dtype: DType, count: int) -> Pointer:
        """A few values on the stack."""
        with self.at_entry():
            return Pointer(
                self, dtype, self.result(f"alloca {type_text(dtype)}, i32 {count}", False)
            )

    def call(self, address: Value, arguments: Sequence[Index] = ()) -> Value:
        listed = ", ".join(str(self.index(argument)) for argument in arguments)
        name = self.result(f"call i64 {at_address(address).name}({listed})", pure=False)
        return Value(self, INT64, 1, name)

    @contextmanager
    def when(self, condition: Value | bool) -> Iterator[None]:
        body, end = self.name("then"), self.name("end")
        if isinstance(condition, bool):
            # LLVM works on a loop behind ``br false``, and counts its turns by a library call.
            self.do(f"br label %{body if condition else end}\n{body}:")
        else:
            self.do(f"br {condition}, label %{body}, label %{end}\n{body}:")
        with self.scope():
            yield
        self.do(f"br label %{end}\n{end}:")

    @contextmanager
    def repeat(self) -> Iterator[Variable]:
        """Run once, and again for as long as the variable given is true at the end."""
        again = self.variable(literal(self, False, BOOL))
        body, end = self.name("loop"), self.name("end")
        self.do(f"br label %{body}\n{body}:")
        with self.scope():
            yield again
        self.do(f"br {again.get()}, label %{body}, label %{end}\n{end}:")

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        """As Python's ``range``, for a positive step."""
        count = stop - start
        if isinstance(count, int) and isinstance(step, int) and 0 < count <= step:
            yield start
            return
        counter = self.variable(start)
        with self.when(start < stop), self.repeat() as again:
            position = counter.get()
            yield position
            counter.set(position + step)
            again.set(position + step < stop)

    def source(self, result: Index = 0) -> str:
        parameters = ", ".join(map(str, self.parameters))
        head = f"define i64 @generated({parameters}) nounwind"
        return f"{head} {{\n{self.text()}ret {self.index(result)}\n}}"
