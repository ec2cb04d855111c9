"""Rules, and ordered sets of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from graphq.errors import GraphqError
from graphq.rewrite.language import suggestion
from graphq.rewrite.pattern import Pattern, pattern_svg
from graphq.rewrite.variants import Variant, variants

USERS = "users"
Rules: TypeAlias = "Rule | Iterable[Rules]"


class Declined(GraphqError):
    """A rule's function leaves this match as it is."""


def require(condition: Any, why: str) -> None:
    """In a rule: leave this match alone unless ``condition`` holds. ``explain`` shows ``why``."""
    if not condition:
        raise Declined(why)


@dataclass(frozen=True, eq=False, repr=False)
class Rule:
    """A pattern for each value that it replaces, and the function that builds the new ones.

    ``arguments`` holds the function's parameters, with what each gets when it is not captured.
    """

    name: str
    patterns: tuple[Pattern, ...]
    function: Callable[..., Any]
    variants: tuple[Variant, ...]
    arguments: dict[str, Any]

    @property
    def summary(self) -> str:
        """The first paragraph of the function's docstring."""
        return " ".join((self.function.__doc__ or "").split("\n\n")[0].split())

    def __add__(self, other: Rules) -> RuleSet:
        return RuleSet(self, other)

    def __repr__(self) -> str:
        return f"<Rule {self.name}: {', '.join(map(repr, self.patterns))}>"

    def _repr_svg_(self) -> str:
        return pattern_svg(self.patterns)


def rule(*patterns: Pattern, name: str | None = None) -> Callable[[Callable[..., Any]], Rule]:
    """Make a rule of a function that takes captures by name and returns the replacement.

    With several patterns, it returns one replacement for each.
    """
    if not patterns or not all(isinstance(pattern, Pattern) for pattern in patterns):
        raise GraphqError("@rule needs a pattern, as in @rule(op.relu(value.x)).")

    def define(function: Callable[..., Any]) -> Rule:
        title = name or function.__name__
        try:
            found = tuple(variants(patterns))
            return Rule(title, patterns, function, found, _arguments(function, found))
        except GraphqError as error:
            raise GraphqError(f"Rule {title!r}: {str(error).rstrip('.')}.") from None

    return define


def _arguments(function: Callable[..., Any], found: Iterable[Variant]) -> dict[str, Any]:
    captured = {name for variant in found for step in variant.network for name in step.captures}
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        has_default = parameter.default is not parameter.empty
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments = dict.fromkeys(sorted(captured)) | arguments
        elif name in captured or name == USERS:
            arguments[name] = parameter.default if has_default else None
        elif not has_default:
            raise GraphqError(
                f"its function takes {name!r}, which its pattern does not capture (it captures: "
                f"{', '.join(sorted(captured)) or 'nothing'}); write value.{name} or const.{name} "
                f'for an operand, or .named("{name}") on an op'
            )
    return arguments


class RuleSet:
    """Rules in order: an earlier one is tried everywhere before a later one is tried anywhere."""

    def __init__(self, *rules: Rules) -> None:
        self._rules: dict[str, Rule] = {}
        self._checked: frozenset[str] = frozenset()
        for item in rules:
            self._include(item)

    def _include(self, item: Rules) -> None:
        if isinstance(item, Rule):
            if self._rules.setdefault(item.name, item) is not item:
                raise GraphqError(
                    f"Two different rules are named {item.name!r}; rename one, or leave the other "
                    f"out, as in DEFAULT - {item.name!r}."
                )
            return
        if isinstance(item, str) or not isinstance(item, Iterable):
            raise GraphqError(f"{item!r} is not a rule; make one with the @rule(...) decorator.")
        for inner in item:
            self._include(inner)
        if isinstance(item, RuleSet):
            self._checked |= item._checked

    def checked(self) -> RuleSet:
        """The same rules, with each of their rewrites run before and after on the example."""
        result = RuleSet(self)
        result._checked = frozenset(self._rules)
        return result

    def is_checked(self, rule: Rule) -> bool:
        return rule.name in self._checked

    def __getitem__(self, name: str) -> Rule:
        if name not in self._rules:
            raise GraphqError(f"This set has no rule {name!r}. {suggestion(name, self._rules)}")
        return self._rules[name]

    def __contains__(self, item: Rule | str) -> bool:
        return item in self._rules if isinstance(item, str) else item in self._rules.values()

    def __iter__(self) -> Iterator[Rule]:
        return iter(self._rules.values())

    def __len__(self) -> int:
        return len(self._rules)

    def __add__(self, other: Rules) -> RuleSet:
        return RuleSet(self, other)

    def __radd__(self, other: Rules) -> RuleSet:
        return RuleSet(other, self)

    def __sub__(self, other: Rule | str | Iterable[Rule | str]) -> RuleSet:
        items = [other] if isinstance(other, Rule | str) else other
        gone = {self[item].name if isinstance(item, str) else item.name for item in items}
        result = RuleSet(rule for rule in self if rule.name not in gone)
        result._checked = self._checked - gone
        return result

    def __str__(self) -> str:
        width = max(map(len, self._rules), default=0)
        return "\n".join(f"{rule.name:{width}}  {rule.summary}".rstrip() for rule in self)

    def __repr__(self) -> str:
        return f"RuleSet({', '.join(self._rules)})"
