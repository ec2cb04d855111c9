"""Cutting a kernel's work into tasks, once the sizes and the thread count are known."""

from __future__ import annotations

from dataclasses import dataclass

from graphq.ir import Dim
from graphq.ir.size import evaluate

_SHORTEST_TASK = 3000
"""In vector instructions: about what handing a task to another core costs."""
_LONGEST_TASK = 1 << 24
"""A few milliseconds. An interrupt waits for the tasks that have begun."""


@dataclass(frozen=True)
class Grid:
    """``batches`` of ``rows`` by ``columns``. A task is a rectangle within one batch.

    Rows are cut at multiples of ``step``, and a task has at most ``most_steps`` of those; it has
    fewer than ``fewest_steps`` only when there are no columns left to cut.
    ``cost`` is the vector instructions in one row of one column. Threads divide the columns among
    them if ``column_bias`` is positive, and otherwise the rows. Each gets up to ``rounds`` tasks:
    more even out the threads' speeds, and fewer repeat less of what a task must prepare.
    """

    batches: Dim
    rows: Dim
    cost: Dim
    columns: Dim = 1
    step: int = 1
    most_steps: Dim = 1 << 40
    column_bias: Dim = 0
    rounds: int = 8
    fewest_steps: int = 1

    def cut(self, known: dict[str, int], threads: int) -> tuple[int, tuple[int, int, int]]:
        """The number of tasks; then the row blocks, the column blocks, and if columns lead."""
        batches, rows, cost, columns, most_steps, bias = (
            evaluate(size, known)
            for size in (
                *(self.batches, self.rows, self.cost),
                *(self.columns, self.most_steps, self.column_bias),
            )
        )
        steps = -(-rows // self.step)
        if not batches * steps * columns:
            return 0, (1, 1, 0)
        work = batches * rows * columns * cost
        affordable = work // _SHORTEST_TASK
        rounds = min(affordable // threads, self.rounds if threads > 1 else 1)
        rounds = max(rounds, work // (threads * _LONGEST_TASK))
        wanted = -(-(rounds * threads or max(affordable, 1)) // batches)
        row_blocks = -(-steps // most_steps)
        if bias > 0:
            column_blocks = min(columns, -(-wanted // row_blocks))
            if column_blocks * batches * row_blocks % threads or column_blocks < threads:
                row_blocks = min(steps, max(row_blocks, -(-wanted // column_blocks)))
        else:
            if row_blocks > wanted:
                row_blocks += -row_blocks % threads
            thick = min(wanted, max(steps // self.fewest_steps, 2))
            row_blocks = min(steps, max(row_blocks, thick, -(-wanted // columns)))
            column_blocks = min(columns, -(-wanted // row_blocks))
        return batches * row_blocks * column_blocks, (row_blocks, column_blocks, int(bias > 0))
