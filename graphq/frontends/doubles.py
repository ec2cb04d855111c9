"""Which of a model's float64 values stay float64.

A product with weights is float32 at best, and so is what follows from products alone. Arithmetic
that no product has rounded keeps its type, also where it joins a product's result: a timestamp
loses a minute in float32.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from graphq.ir import BOOL, DOUBLE, FLOAT, Graph, Node, Origin, ancestors, const, located, ops
from graphq.ir.floats import as_float32

_LARGEST = float(np.finfo(FLOAT).max)
_LARGE = 2**10  # from here on, float32's steps are over 1e-4
_SMALLEST_EMBEDDING = 16

# These give the same float32 whether their operands or their result are rounded.
_SELECTING = {
    *(ops.input_, ops.reshape, ops.transpose, ops.expand, ops.slice_, ops.concat, ops.take),
    *(ops.pad, ops.where, ops.maximum, ops.minimum, ops.neg, ops.absolute, ops.relu, ops.clip),
    *(ops.max_pool, ops.adaptive_max_pool, ops.reduce_max, ops.reduce_min),
}
# These can turn their operands' last digits into their result's first.
_AMPLIFYING = {
    *(ops.add, ops.sub, ops.floor, ops.ceil, ops.rint, ops.sin, ops.cos, ops.cumsum, ops.cast),
    *(ops.equal, ops.less, ops.less_equal, ops.argmax),
}
_NORMALIZING = {ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm, ops.group_norm}


class _Exactness(enum.Enum):
    SMALL = enum.auto()  # constants that float32 holds well enough, and selections from them
    EXACT = enum.auto()  # what no product has rounded
    ROUNDED = enum.auto()  # what follows from products and small constants
    JOINED = enum.auto()  # a rounded value that met an exact one, or that the model cast to float64


def narrowed(graph: Graph) -> Graph:
    """``graph`` with float32 for float64 wherever that loses nothing that a product would keep.

    Inputs and outputs keep their types, so that the check and the report see what is lost.
    """
    if all(node.dtype != DOUBLE for node in graph.nodes):
        return graph
    graph = graph.rebuild(lambda _, node: _apart_from_large_bias(node))
    wide = _wide_nodes(graph) | set(graph.inputs)
    done: dict[Node, Node] = {}

    @functools.cache
    def typed(node: Node, is_wide: bool) -> Node:
        if node.dtype != DOUBLE or done[node].dtype == (DOUBLE if is_wide else FLOAT):
            return done[node]
        if node.is_const:
            return const(as_float32(node.value)).at(node.origin)
        if is_wide:
            new = ops.cast(done[node], dtype=DOUBLE)
        else:
            finite = _within_float32(done[node]) if _may_be_mask(node, graph) else done[node]
            new = ops.cast(finite, dtype=FLOAT)
        return located(new, {done[node]}, Origin(node.layer))

    for node in graph.nodes:
        operands = [typed(operand, node in wide) for operand in node.inputs]
        is_kept = node in wide or node.is_const or not _has_doubles(node)
        done[node] = replace(node, inputs=tuple(operands)) if is_kept else _narrow(node, operands)
    outputs = (typed(node, True) for node in graph.outputs)
    return replace(graph, inputs=tuple(map(done.__getitem__, graph.inputs)), outputs=tuple(outputs))


def _apart_from_large_bias(node: Node) -> Node:
    """Such a bias would take the last digits of a float32 sum."""
    if node.op not in ops.WEIGHT_OPS or node.dtype != DOUBLE:
        return node
    x, weight, bias = node.inputs
    if not bias.is_const or not _is_large(bias):
        return node
    product = node.with_inputs(x, weight, const(np.zeros_like(bias.value), DOUBLE))
    offset = bias.value.reshape(-1, *[1] * (weight.rank - 2))
    return located(product + offset, {product}, Origin(node.layer))


def _has_doubles(node: Node) -> bool:
    return any(x.dtype == DOUBLE for x in (node, *node.inputs))


def _wide_nodes(graph: Graph) -> set[Node]:
    """The nodes that work on float64. A host op is run as the model runs it."""
    exactness: dict[Node, _Exactness] = {}
    for node in graph.nodes:
        exactness[node] = _exactness(node, exactness)
    wanted, wide = set(graph.outputs), set()
    for node in filter(_has_doubles, reversed(graph.nodes)):
        is_rounded = exactness[node] == _Exactness.ROUNDED
        is_wanted = node in wanted and node.dtype == DOUBLE and not is_rounded
        is_typed = node.op.has_items or node.op in (ops.item, ops.carried)
        if is_wanted or is_typed or _is_sensitive(node, exactness):
            wide.add(node)
            wanted.update(node.inputs)
    return wide


def _exactness(node: Node, exactness: Mapping[Node, _Exactness]) -> _Exactness:
    if node.is_const:
        return _Exactness.EXACT if node.dtype == DOUBLE and _is_large(node) else _Exactness.SMALL
    if _is_product(node, exactness):
        return _Exactness.ROUNDED
    carried = {exactness[x] for x in node.inputs if x.dtype.kind in "fc" or x.op.has_items}
    if all(exactness[x] in (_Exactness.SMALL, _Exactness.EXACT) for x in node.inputs):
        is_flag = node.op is ops.cast and node.inputs[0].dtype == BOOL
        is_small = is_flag or (_selects(node) and carried == {_Exactness.SMALL})
        return _Exactness.SMALL if is_small else _Exactness.EXACT
    joins = carried & {_Exactness.EXACT, _Exactness.JOINED} and node.op not in _NORMALIZING
    widens = node.op is ops.cast and node.dtype == DOUBLE
    is_float32 = node.dtype == FLOAT
    return _Exactness.JOINED if (joins or widens) and not is_float32 else _Exactness.ROUNDED


def _is_large(constant: Node) -> bool:
    return bool(np.abs(constant.value).max(initial=0, where=np.isfinite(constant.value)) >= _LARGE)


def _is_product(node: Node, exactness: Mapping[Node, _Exactness]) -> bool:
    """An embedding counts. A product of exact data with itself, as for distances, does not."""
    if node.op is ops.matmul:
        return any(x.is_const or exactness[x] != _Exactness.EXACT for x in node.inputs)
    if node.op is ops.take and (table := node.inputs[0]).is_const:
        is_wide = table.rank == 2 and min(table.value.shape) >= _SMALLEST_EMBEDDING
        return is_wide and table.dtype.kind == "f" and exactness[table] == _Exactness.SMALL
    return node.op in (*ops.WEIGHT_OPS, ops.attention, ops.recurrent)


def _selects(node: Node) -> bool:
    return node.op in _SELECTING or (node.op is ops.cast and node.dtype.kind == "f")


def _is_sensitive(node: Node, exactness: Mapping[Node, _Exactness]) -> bool:
    """Whether it needs float64 even for a result that is read as float32."""
    if node.is_const or _selects(node) or exactness[node] == _Exactness.ROUNDED:
        return False
    if exactness[node] == _Exactness.JOINED:
        doubles = (exactness[x] for x in node.inputs if x.dtype == DOUBLE)
        return node.op in _AMPLIFYING and _Exactness.ROUNDED not in doubles
    return True


def _narrow(node: Node, operands: list[Node]) -> Node:
    if node.op is ops.cast and node.dtype in (FLOAT, DOUBLE):
        (x,) = operands
        return x if x.dtype == FLOAT else node.with_inputs(x, dtype=FLOAT)
    return node.with_inputs(*operands, **{k: _in_range(value) for k, value in node.attrs.items()})


def _in_range(attr: Any) -> Any:
    if not isinstance(attr, float):
        return attr
    near = float(as_float32(np.array(attr)))
    return attr if np.isclose(near, attr, atol=0) else near


def _may_be_mask(x: Node, graph: Graph) -> bool:
    """Whether it can hold float64's lowest number: from a constant, or from an added input."""
    is_added = any(user.op in (ops.add, ops.attention) for user in graph.users(x))
    return any(
        _overflows(node) if node.is_const else node.op is ops.input_ and is_added
        for node in ancestors([x], stop=_Narrow())
    )


def _within_float32(x: Node) -> Node:
    """What is finite stays so when it is rounded, or a row that is all masked would give NaN."""
    is_infinite = ops.equal(ops.absolute(x), np.inf)
    return ops.where(is_infinite, x, ops.clip(x, low=-_LARGEST, high=_LARGEST))


def _overflows(constant: Node) -> bool:
    return bool((np.isfinite(constant.value) & (np.abs(constant.value) > _LARGEST)).any())


class _Narrow(Container[Node]):
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and node.dtype != DOUBLE
