"""Recurrent layers, their cells, and embedding bags."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.frontends.converting.claims import require
from graphq.frontends.recurrence import Weights, cell_step, stacked_layers
from graphq.frontends.spellings import broadcast, pieces, typed
from graphq.frontends.torch.converters.table import CONVERTERS, converts
from graphq.ir import INT64, Node, const, ops

CELLS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
"""By the name of torch's operator."""
_SUM, _MEAN, _MAX = range(3)


def _listed(state: Node | Sequence[Node]) -> Sequence[Node]:
    return [state] if isinstance(state, Node) else state


def _padded_layers(
    out: Any,
    name: str,
    x: Node,
    lengths: Node | None,
    states: Sequence[Node],
    parameters: Sequence[Node],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
) -> list[Node]:
    require(x.rank == 3 and not (training and dropout and layers > 1))
    each = len(parameters) // (layers * (1 + bidirectional))
    weights = []
    for at in range(0, len(parameters), each):
        own: list[Any] = [*parameters[at : at + each]]
        weights.append(Weights(*own[:2], *[None] * (0 if has_biases else 2), *own[2:]))
    direction = "both" if bidirectional else "forward"
    return stacked_layers(CELLS[name], direction, x, states, weights, lengths)


def _layers(name: str) -> Callable[..., list[Node]]:
    def convert(out: Any, x: Node, state: Any, *settings: Any) -> list[Node]:
        *others, batch_first = settings
        require(x.rank == 3)
        y, *finals = _padded_layers(
            out, name, ops.swapped(x, 0, int(batch_first)), None, _listed(state), *others
        )
        return [ops.swapped(y, 0, int(batch_first)), *finals]

    return convert


def _cell(name: str) -> Callable[..., list[Node]]:
    return lambda out, x, state, *weights: cell_step(
        CELLS[name], x, _listed(state), Weights(*weights)
    )


for _name in CELLS:
    converts(_name, ops.recurrent)(_layers(_name))
    converts(f"{_name}_cell")(_cell(_name))
CONVERTERS["graphq.padded_layers"] = _padded_layers
CONVERTERS["graphq.count_to"] = lambda out, count, most: ops.items(
    ops.count_to(count, most=most, results=(out,))
)


@converts("embedding_bag _embedding_bag _embedding_bag_forward_only", ops.reduce_segments)
def embedding_bag(
    out: Any,
    table: Node,
    ids: Node,
    offsets: Node,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Node | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Node:
    """Rows are looked up as in any embedding, so that the table is quantized like one."""
    [count], bounds = ids.shape, typed(offsets, INT64)
    if not include_last_offset:
        bounds = ops.concat(bounds, broadcast(typed(count, INT64), (1,)), axis=0)
    rows, bags = ops.take(table, ids, axis=0), bounds.shape[0] - 1
    if weights is not None:
        rows = rows * ops.reshaped(weights, (count, 1))
    if padding_idx is None or padding_idx < 0:
        starts, stops = pieces(bounds, 0, [bags])[0], pieces(bounds, 0, [1, bags])[1]
        counts = typed(ops.reshaped(stops - starts, (bags, 1)), table.dtype)
    else:
        is_real = ops.logical_not(ops.equal(ops.reshaped(ids, (count, 1)), padding_idx))
        rows = ops.where(is_real, rows, const(-np.inf if mode == _MAX else 0, table.dtype))
        counts = ops.reduce_segments(typed(is_real, table.dtype), bounds, reduction="sum")
    y = ops.reduce_segments(rows, bounds, reduction="max" if mode == _MAX else "sum")
    if mode == _MAX:
        return ops.where(ops.less(0, counts), y, 0)
    return y / ops.maximum(counts, 1) if mode == _MEAN else y
