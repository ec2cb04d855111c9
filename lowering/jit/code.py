"""The text of one LLVM function, as it is written."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from graphq.lowering.jit.uneven import padded_between_blocks


class Code:
    """Instructions in order. One that has no effect is written once and then reused."""

    def __init__(self) -> None:
        self.uneven: dict[str, tuple[str, int]] = {}
        self._entry: list[str] = []
        self._body: list[str] = []
        self._lines = self._body
        self._at_entry: dict[str, str] = {}
        self._written: dict[str, str] = {}
        self._numbers = itertools.count()

    def name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def result(self, instruction: str, pure: bool = True) -> str:
        """The name of what ``instruction`` gives."""
        if pure and (name := self._written.get(instruction) or self._at_entry.get(instruction)):
            return name
        name = self.name("%v")
        if pure:
            self._written[instruction] = name
        self._lines.append(f"{name} = {instruction}")
        return name

    @contextmanager
    def scope(self) -> Iterator[None]:
        """A stretch that may not run, so nothing after it reuses its results."""
        outer = len(self._written)
        yield
        while len(self._written) > outer:
            self._written.popitem()

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write at the start of the function. Nothing written here may branch."""
        outer = self._lines, self._written
        self._lines, self._written = self._entry, self._at_entry
        yield
        self._lines, self._written = outer

    def text(self) -> str:
        return padded_between_blocks("\n".join([*self._entry, *self._body, ""]), self.uneven)
