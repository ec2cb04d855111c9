"""Inputs made from an example: with other values, of other sizes, or all but the same."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from graphq.check.bounds import bounding_inputs
from graphq.errors import GraphqError
from graphq.ir import Array, Graph, Node, ops
from graphq.ir.binding import bind_inputs, check_decided
from graphq.ir.size import evaluate, resolve, symbol_name, symbols

MASK = -9e3  # the mildest mask in common use is -10,000

_MOST_ROWS = 2
_LARGE, _TOO_LARGE = 2**22, 2**24  # values in one tensor
_GARBAGE = 1e15


def sample(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """As much of an example as is cheap to run, with values in the place of unwritten memory."""

    def sane(x: Array) -> Array:
        if x.dtype.kind != "f" or _is_mask(x) or float(abs(x).max(initial=0)) < _GARBAGE:
            return x
        return np.asarray(np.random.default_rng(0).random(x.shape), x.dtype)

    return list(map(sane, affordable(graph, first_rows(graph, arrays))))


def affordable(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    return cropped(graph, arrays, _TOO_LARGE) or list(arrays)


def varied(arrays: Sequence[Array], seed: int = 0, integers: bool = True) -> list[Array]:
    """Other values of the same kind. Masks stay, and ``integers`` only change places."""
    random = np.random.default_rng(seed)

    def other(x: Array, is_data: bool) -> Array:
        if x.dtype.kind in "iu" and integers and x.ndim > 1 and len(np.unique(x)) > 2:
            return _shuffled(x, random)
        if not is_data:
            return x
        low, high = x.min(), x.max()
        if low == high:
            return np.asarray(x + random.random(x.shape), x.dtype)
        moved = x
        for axis in range(2, x.ndim) if x.ndim > 3 else ():
            moved = np.roll(moved, random.integers(x.shape[axis] // 4 + 1), axis)
        # A gain for each line of values keeps neighbours alike, and signs and zeros as they are.
        lines = (*x.shape[:2], *[1] * (x.ndim - 2))[: x.ndim]
        return np.asarray(moved * random.uniform(0.75, 1, lines).astype(x.dtype))

    return list(map(other, arrays, _are_data(arrays)))


def within_columns(
    arrays: Sequence[Array], examples: Sequence[Sequence[Array]], seed: int
) -> list[Array]:
    """Features outside what ``examples`` have, such as a year times 0.8, take one of theirs."""
    result, random = list(arrays), np.random.default_rng(seed)
    for index, x in enumerate(arrays):
        others = [example[index] for example in examples]
        if x.dtype.kind == "f" and x.size and x.ndim in (2, 3):
            width = x.shape[-1]
            if all(other.size and other.shape[-1] == width for other in others):
                rows = np.concatenate([other.reshape(-1, width) for other in others])
                drawn = rows[random.integers(len(rows), size=x.shape), np.arange(width)]
                result[index] = np.where((rows.min(0) <= x) & (x <= rows.max(0)), x, drawn)
    return result


def _shuffled(tokens: Array, random: np.random.Generator) -> Array:
    """Each row in another order. Its ends stay, and so does any run of padding there."""
    result = tokens.copy()
    for row in result.reshape(-1, tokens.shape[-1]):
        changes = np.flatnonzero(row[1:] != row[:-1])
        random.shuffle(row[changes[0] + 1 : changes[-1] + 1] if len(changes) > 2 else row)
    return result if (result != tokens).any() else np.roll(tokens, 1, -1)


def nudged(arrays: Sequence[Array], seed: int, precision: float) -> list[Array]:
    """The same input but for the last few bits, which shows what rounding alone can do."""
    random = np.random.default_rng(seed)

    def near(x: Array, is_data: bool) -> Array:
        if not is_data:
            return x
        reach = precision if precision > 1e-6 else 16 * np.finfo(x.dtype).eps
        noise = random.uniform(-reach, reach, x.shape)
        return np.asarray(x * (1 + noise) if x.any() else noise, x.dtype)

    return list(map(near, arrays, _are_data(arrays)))


def _is_mask(x: Array) -> bool:
    return bool(((x == 0) | (x == 1) | (x < MASK)).all())


def _are_data(arrays: Sequence[Array]) -> list[bool]:
    return [
        x.dtype.kind == "f"
        and x.size > 0
        and bool(np.isfinite(x).all())
        and not (i and _is_mask(x))
        for i, x in enumerate(arrays)
    ]


def has_free_integers(graph: Graph) -> bool:
    """A host op may take integers for lengths or offsets, and Paddle's do not check them."""
    if bounding_inputs(graph):
        return False
    return all(node.op is not ops.host for node in graph.nodes) or all(
        node.dtype.kind not in "iu" for node in graph.inputs
    )


def first_rows(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """``arrays`` with a small batch, if ``graph`` takes that."""
    batch, rows = _batch(graph, arrays)
    fewer = _resized(graph, arrays, {batch: _MOST_ROWS}) if rows > _MOST_ROWS else None
    return fewer or list(arrays)


def second_inputs(graph: Graph, arrays: Sequence[Array]) -> Iterator[list[Array]]:
    """Inputs that ``graph`` takes, of other values than ``arrays``, and first of other sizes."""
    known, (batch, rows) = _sizes(graph, arrays), _batch(graph, arrays)
    others = {name: size for name, size in known.items() if name != batch}
    more = {batch: 1 if rows > 1 else _MOST_ROWS} if batch else {}
    odd = {name: size // 2 | 1 for name, size in others.items() if size > 3}
    even = {name: size // 64 * 32 for name, size in others.items() if size >= 64}
    for sizes in (more | odd, more | even, odd, more):
        found = _resized(graph, arrays, sizes) if sizes else None
        if found and largest_tensor(graph, found) <= max(_LARGE, largest_tensor(graph, arrays)):
            yield varied(found, integers=has_free_integers(graph))
    yield varied(arrays, integers=has_free_integers(graph))


def cropped(graph: Graph, arrays: Sequence[Array], limit: int) -> list[Array] | None:
    """A piece of ``arrays`` for which no tensor has over ``limit`` values, if there is one."""
    known, found = _sizes(graph, arrays), list(arrays)
    while largest_tensor(graph, found) > limit:
        if max(known.values(), default=1) == 1:
            return None
        name = max(known, key=known.__getitem__)
        known[name] = 1 << (known[name] - 1).bit_length() - 1  # suits the most guards
        found = _resized(graph, arrays, known) or found
    return found


def largest_tensor(graph: Graph, arrays: Sequence[Array]) -> int:
    """The most values that the NumPy reference holds for one op, its operands aside."""
    known = bind_inputs(graph, arrays)

    def values(node: Node) -> int:
        shape = node.shape
        if node.op is ops.attention:
            shape = (*shape[:-1], node.inputs[1].shape[-2])
        is_known = not node.is_const and all(symbols(size) <= known.keys() for size in shape)
        return math.prod(evaluate(size, known) for size in shape) if is_known else 0

    return max(map(values, graph.nodes))


def suits(graph: Graph, arrays: Sequence[Array]) -> bool:
    """Whether the sizes of ``arrays`` meet every guard that they are enough to decide."""
    try:
        check_decided(graph.guarded, bind_inputs(graph, arrays))
    except (GraphqError, ArithmeticError):
        return False
    return True


def _sizes(graph: Graph, arrays: Sequence[Array]) -> dict[str, int]:
    return {name: size for name, size in bind_inputs(graph, arrays).items() if name.isidentifier()}


def _batch(graph: Graph, arrays: Sequence[Array]) -> tuple[str, int]:
    """The symbol of the first free axis that may be a batch, and its size; or no symbol."""
    names = [symbol_name(size) for node in graph.inputs[:1] for size in node.shape[:2]]
    name = "batch" if "batch" in names else next(iter(names), None)
    return (name, _sizes(graph, arrays)[name]) if name else ("", 1)


def _resized(graph: Graph, arrays: Sequence[Array], sizes: Mapping[str, int]) -> list[Array] | None:
    """``arrays`` cut or repeated to ``sizes``, if ``graph`` takes those."""
    if not has_free_integers(graph) or not all(x.size for x in arrays):
        return None
    known = _sizes(graph, arrays)
    # Paddle gives each input a batch of its own, and leaves it to the ops to tie them.
    known |= {
        name: sizes[other]
        for name, size in known.items()
        for other in sizes
        if name.rpartition("_")[0] == other and size == known[other]
    } | dict(sizes)
    found = []
    for node, x in zip(graph.inputs, arrays, strict=True):
        for axis, size in enumerate(resolve(node.shape, known)):
            # A picture's subject is in the middle, and a sentence's at the start.
            start = max(x.shape[axis] - size, 0) // 2 if x.ndim > 3 and axis > 1 else 0
            if size != x.shape[axis]:
                x = x.take(start + np.arange(max(size, 0)), axis, mode="wrap")
        found.append(x)
    return found if suits(graph, found) else None
