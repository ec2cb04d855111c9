"""From a place where a pattern fits to a replacement that is safe to make."""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import Dim, Node, ancestors, const, ops
from graphq.ir.size import symbol_name
from graphq.rewrite.matcher import Embedding, embeddings
from graphq.rewrite.pattern import Pattern
from graphq.rewrite.rules import USERS, Declined, Rule
from graphq.rewrite.sizes import resized
from graphq.rewrite.variants import Variant
from graphq.rewrite.workspace import Workspace, location

Group: TypeAlias = Callable[[Node], object]
"""Weight ops for which this differs are never merged."""

_HINTS = {
    "read-only": " A constant cannot be changed in place; compute a new array.",
    "'Node' object has no attribute": " Capture a weight with const.NAME; settings are in .attrs.",
    "Node": " A rule gets graphq's nodes, not tensors; build on them with op.NAME or an Example.",
}


@dataclass(frozen=True, repr=False)
class Match:
    """Where a rule fits: the values that it replaces, all its ops, and its captures by name."""

    rule: Rule
    outputs: tuple[Node, ...]
    nodes: tuple[Node, ...]
    captures: Mapping[str, Any]

    @property
    def layers(self) -> tuple[str, ...]:
        """The user's layers that the matched ops come from."""
        return tuple(dict.fromkeys(node.layer for node in self.nodes if node.layer))

    def __repr__(self) -> str:
        names = ", ".join(node.op.name for node in self.nodes)
        return f"<Match of {self.rule.name} on {names} in {location(self.outputs[0])}>"


@dataclass(frozen=True)
class Attempt:
    """A match with its replacements, or with the reason that it has none."""

    match: Match
    replacements: tuple[Node, ...] = ()
    refusal: str = ""


def attempts(
    rule: Rule,
    variants: Sequence[Variant],
    anchor: Node,
    space: Workspace,
    group: Group | None = None,
) -> Iterator[Attempt]:
    """What ``rule`` makes of each place where it fits at ``anchor``. Nothing is changed."""
    try:
        for variant in variants:
            for embedding in embeddings(variant, anchor, space.users):
                match = _match(rule, variant, embedding)
                try:
                    _check_readers(match, embedding, space)
                    _check_groups(match, group)
                    yield Attempt(match, _replacements(match, space))
                except Declined as reason:
                    yield Attempt(match, refusal=str(reason))
    except Exception as error:
        message = f"Rule {rule.name!r} failed in {location(anchor)}: {_cause(error, rule)}"
        raise GraphqError(message) from error


def _cause(error: Exception, rule: Rule) -> str:
    """What went wrong, with the line of the rule's function that met it."""
    text = str(error)
    if not isinstance(error, GraphqError):
        hints = (hint for sign, hint in _HINTS.items() if sign in text)
        text = f"{type(error).__name__}: {text}.{next(hints, '')}"
    code = getattr(rule.function, "__code__", None)
    lines = [line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is code]
    return f"{text} ({code.co_filename}, line {lines[-1]})" if code and lines else text


def _match(rule: Rule, variant: Variant, embedding: Embedding) -> Match:
    steps = [step for branch in variant.branches for step in reversed(branch.steps)]
    return Match(
        rule,
        tuple(embedding[step] for step in variant.outputs),
        tuple(dict.fromkeys(embedding[step] for step in steps if step.op)),
        {name: read(embedding[step]) for step in steps for name, read in step.captures.items()},
    )


def _check_readers(match: Match, embedding: Embedding, space: Workspace) -> None:
    """An op that something else reads would have to be computed twice."""
    for step, node in embedding.items():
        if step.op is None or step.is_shared or node in match.outputs:
            continue
        for user in space.users(node):
            if user not in match.nodes:
                outside = user.op.name == "return"
                reader = "the model's output" if outside else f"{user.op.name} in {location(user)}"
                raise Declined(
                    f"the {node.op.name} in {location(node)} is also read by {reader}, outside the "
                    "match; mark it .shared() if it may be computed as well"
                )
        if any(other.op is None and held is node for other, held in embedding.items()):
            raise Declined(
                f"the {node.op.name} in {location(node)} is also an operand of the match"
            )


def _check_groups(match: Match, group: Group | None) -> None:
    weighted = [node for node in match.nodes if node.op in ops.WEIGHT_OPS]
    for node in weighted[1:]:
        if group and group(node) != group(weighted[0]):
            raise Declined(
                f"{location(weighted[0])} and {location(node)} are configured differently"
            )


def _replacements(match: Match, space: Workspace) -> tuple[Node, ...]:
    given = {USERS: space.users, **match.captures}
    arguments = {name: given.get(name, absent) for name, absent in match.rule.arguments.items()}
    result = match.rule.function(**arguments)
    if result is None:
        raise Declined("the rule's function returned None")
    results = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(results) != len(match.outputs):
        raise GraphqError(
            f"it returned {len(results)} value(s) for {len(match.outputs)} pattern(s); return "
            "one for each."
        )
    new = tuple(map(_replacement, match.outputs, results))
    sizes = learnt_sizes(match, new, space)
    for old, node in zip(match.outputs, new, strict=True):
        if node.type != (resized(old.type, sizes) if sizes else old.type):
            what = "shape" if node.dtype == old.dtype else "dtype"
            raise GraphqError(
                f"its replacement changes the {what}, from {old.type} to {node.type}. Mend the "
                "replacement, or rule this case out with require(...)."
            )
    if new == match.outputs:
        raise Declined("the rule's function returned what it matched")
    return new


def _replacement(old: Node, result: Any) -> Node:
    if isinstance(result, np.ndarray | np.generic | int | float):
        is_float = np.asarray(result).dtype.kind == old.dtype.kind == "f"
        takes_dtype = is_float or type(result) is int
        result = const(result, old.dtype if takes_dtype else None)
    if isinstance(result, Pattern):
        raise GraphqError(
            f"it returned the pattern {result}; build the replacement from the function's "
            "parameters, not from value.NAME or const.NAME."
        )
    if not isinstance(result, Node):
        raise GraphqError(f"it returned a {type(result).__name__}; return a node or an array.")
    return result


def learnt_sizes(match: Match, new: Sequence[Node], space: Workspace) -> dict[str, Dim]:
    """The sizes of a host op's results that only running it gave, as its replacement has them."""
    return {
        name: size
        for old, node in zip(match.outputs, new, strict=True)
        if old.shape != node.shape
        for unknown, size in zip(old.shape, node.shape, strict=False)
        if (name := symbol_name(unknown)) and space.fixers.get(name) in match.nodes
    }


def closes_cycle(replaced: Sequence[Node], reads: Sequence[Node]) -> bool:
    """Whether any of the nodes that a replacement ``reads`` needs one that is ``replaced``."""
    doubtful = [
        node for node in reads if node.inputs and not all(_feeds(node, old) for old in replaced)
    ]
    return not set(replaced).isdisjoint([*reads, *ancestors(doubtful)])


def _feeds(source: Node, node: Node) -> bool:
    """Breadth first, as a replacement's operands are nearly always close by."""
    seen, todo = {node}, deque([node])
    while todo:
        for operand in todo.popleft().inputs:
            if operand is source:
                return True
            if operand not in seen:
                seen.add(operand)
                todo.append(operand)
    return False
