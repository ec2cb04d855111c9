"""Pointers of generated code."""

from __future__ import annotations

from dataclasses import dataclass, replace

from graphq.ir import BOOL, FLOAT, INT32, INT64, UINT8
from graphq.lowering.jit.code import Code
from graphq.lowering.jit.values import DType, Index, Value, iota, literal, minimum, type_text


def lane_mask(code: Code, lanes: int, count: Index) -> Value:
    """True in the first ``count`` lanes."""
    if isinstance(count, Value):
        count = minimum(count, lanes).cast(INT32)
    return iota(code, lanes) < count


@dataclass(frozen=True, eq=False)
class Pointer:
    """``count`` limits an access to its first lanes; the others are read as zeros.

    What a ``frozen`` pointer leads to stays the same while the function runs, so a repeated load
    is dropped.
    """

    code: Code
    dtype: DType
    name: str
    frozen: bool = False

    @property
    def _stored(self) -> DType:
        return UINT8 if self.dtype.kind == "b" else self.dtype

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Index) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        name = self._offset(offset if isinstance(offset, Value) else literal(self.code, offset))
        return type(self)(self.code, self.dtype, name, self.frozen)

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Index) -> None:
        (self + offset).store(literal(self.code, 0, self.dtype).like(value))

    def view(self, dtype: DType) -> Pointer:
        return Pointer(self.code, dtype, self.name, self.frozen)

    def unless(self, condition: Value, other: Pointer) -> Pointer:
        return replace(self, name=self.code.result(f"select {condition}, {other}, {self}"))

    def load(self, lanes: int = 1, count: Index | None = None) -> Value:
        if isinstance(count, int):
            return self.load(count).resized(lanes)
        zero = literal(self.code, 0, self._stored, lanes)
        if count is None:
            return self._read(f"load {zero.type}, {self}, align 1", lanes)
        mask = lane_mask(self.code, lanes, count)
        masked = f"call {zero.type} @llvm.masked.load(ptr align 1 {self.name}, {mask}, {zero})"
        return self._read(masked, lanes)

    def store(self, value: Value, count: Index | None = None) -> None:
        value = value.cast(self._stored)
        if isinstance(count, Value):
            mask = lane_mask(self.code, value.lanes, count)
            self.code.do(f"call void @llvm.masked.store({value}, ptr align 1 {self.name}, {mask})")
        else:
            self.code.do(f"store {value.resized(count or value.lanes)}, {self}, align 1")

    def gather(self, offsets: Value, count: Index | None = None) -> Value:
        zero = literal(self.code, 0, self._stored, offsets.lanes)
        addresses = self._addresses(offsets, count)
        return self._read(f"call {zero.type} @llvm.masked.gather({addresses}, {zero})", zero.lanes)

    def scatter(self, offsets: Value, value: Value, count: Index | None = None) -> None:
        addresses = self._addresses(offsets, count)
        self.code.do(f"call void @llvm.masked.scatter({value.cast(self._stored)}, {addresses})")

    def prefetch(self) -> None:
        """Start fetching into the second-level cache. Any address is safe."""
        self.code.do(f"call void @llvm.prefetch({self}, i32 0, i32 2, i32 1)")

    def atomic_load(self) -> Value:
        return self._read(f"load atomic i64, {self} seq_cst, align 8", 1)

    def atomic(self, operation: str, operand: Index) -> Value:
        """Apply LLVM's ``operation`` (add, or, xchg) in one step, and give the old value."""
        value = literal(self.code, 0).like(operand)
        return self._read(f"atomicrmw {operation} {self}, {value} seq_cst", 1)

    def _offset(self, offset: Value) -> str:
        return self.code.result(f"getelementptr {type_text(self._stored)}, {self}, {offset}")

    def _addresses(self, offsets: Value, count: Index | None) -> str:
        mask = lane_mask(self.code, offsets.lanes, offsets.lanes if count is None else count)
        return f"<{offsets.lanes} x ptr> align 1 {self._offset(offsets)}, {mask}"

    def _read(self, instruction: str, lanes: int) -> Value:
        name = self.code.result(instruction, pure=self.frozen)
        value = Value(self.code, self._stored, lanes, name)
        return value.cast(BOOL) if self.dtype.kind == "b" else value


class AsFloats(Pointer):
    """To integers, which it reads as floats."""

    def _read(self, instruction: str, lanes: int) -> Value:
        return super()._read(instruction, lanes).cast(FLOAT)


def at_address(address: Value, dtype: DType = INT64, frozen: bool = False) -> Pointer:
    return Pointer(address.code, dtype, address.code.result(f"inttoptr {address} to ptr"), frozen)
