"""Loops and branches.

A body is part of the one graph, so rules, the quantizer and files treat its nodes like any others.
It is all that depends on a ``carried`` or ``captured`` node of its ``depth``, which counts the
bodies around it; ``ir/blocks.py`` finds it. Whatever else it reads is worked out once, beforehand.
Outside its loop or branch, a node of a body has the value of the first pass.
"""

from __future__ import annotations

from graphq.ir.node import BOOL, Needs, TensorType, primitive

MOST_DEPTH = 8
_TRUTH = TensorType(BOOL, ())


def _check_depth(needs: Needs, depth: int) -> None:
    needs.that(0 <= depth < MOST_DEPTH, f"loops and branches nest at most {MOST_DEPTH} deep")


def _kind(x: TensorType, more_axes: int = 0) -> tuple[object, int]:
    return x.dtype, x.rank + more_axes


@primitive(lambda initial, **_: initial)
def carried(
    needs: Needs, initial: TensorType, *, depth: int, index: int, type: TensorType
) -> TensorType:
    """What its loop's state holds at ``index`` when a pass begins."""
    _check_depth(needs, depth)
    needs.that(_kind(initial) == _kind(type), f"{initial} cannot start a {type}")
    return type


@primitive(lambda x, **_: x)
def captured(needs: Needs, x: TensorType, *, depth: int, body: int) -> TensorType:
    """``x``, for readers that must run only when the body at ``depth`` does.

    ``body`` is any number that tells it from the graph's other bodies.
    """
    _check_depth(needs, depth)
    return x


@primitive(None, has_items=True)
def loop(
    needs: Needs,
    condition: TensorType,
    again: TensorType,
    *operands: TensorType,
    depth: int,
    state: tuple[TensorType, ...],
    results: tuple[TensorType, ...],
) -> TensorType:
    """Makes a pass if ``condition`` holds, and another whenever a pass gives ``again``.

    ``operands`` are the state's initial values, its values after a pass, and then any values to
    stack. ``results`` are the last state and the stacks, whose first axis counts the passes. A size
    that changes between passes is a symbol of its own in ``state``.
    """
    _check_depth(needs, depth)
    needs.that(condition == again == _TRUTH, "a condition must be one boolean")
    count = len(state)
    initial, following, stacked = (
        operands[:count],
        operands[count : 2 * count],
        operands[2 * count :],
    )
    kinds = list(map(_kind, state))
    alike = list(map(_kind, initial)) == kinds == list(map(_kind, following))
    needs.that(alike, "the state must keep its dtypes and ranks")
    given = [*kinds, *(_kind(x, 1) for x in stacked)]
    needs.that(given == list(map(_kind, results)), "the results must be the state and the stacks")
    return _TRUTH


@primitive(None, has_items=True)
def branch(
    needs: Needs,
    condition: TensorType,
    *operands: TensorType,
    depth: int,
    results: tuple[TensorType, ...],
) -> TensorType:
    """The first half of ``operands`` if ``condition`` holds, and otherwise the second."""
    _check_depth(needs, depth)
    needs.that(condition == _TRUTH, "the condition must be one boolean")
    alike = list(map(_kind, operands)) == 2 * list(map(_kind, results))
    needs.that(alike, "both ways must give the same dtypes and ranks")
    return _TRUTH


FLOW_OPS = (loop, branch)
ARGUMENT_OPS = (carried, captured)
