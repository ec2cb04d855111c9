"""From what a user passes as ``rules=`` to a rule set."""

from __future__ import annotations

import os
import runpy
import traceback
from collections.abc import Iterable
from importlib.metadata import entry_points
from pathlib import Path
from typing import TypeAlias

from graphq.errors import GraphqError
from graphq.patterns.library import DEFAULT, PASSES
from graphq.rewrite import Rule, RuleSet
from graphq.rewrite.language import suggestion

ENTRY_POINT_GROUP = "graphq.rules"
RuleSource: TypeAlias = "Rule | str | os.PathLike[str] | Iterable[RuleSource]"


def chosen(rules: RuleSource = ()) -> RuleSet:
    """The rules to run: a ``RuleSet`` as it is, and anything else ahead of the built-in ones."""
    return rules if isinstance(rules, RuleSet) else RuleSet(load_rules(rules), DEFAULT)


def load_rules(source: RuleSource) -> RuleSet:
    """The rules of a ``.py`` file, a built-in pass or an installed package, or of several."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and source.endswith(".py")):
        return _from_file(Path(source))
    if isinstance(source, str):
        return PASSES[source] if source in PASSES else _from_package(source)
    if isinstance(source, Iterable) and not isinstance(source, RuleSet):
        return RuleSet(map(load_rules, source))
    return RuleSet(source)


def _from_file(path: Path) -> RuleSet:
    if not path.is_file():
        raise GraphqError(f"There is no rules file {str(path)!r}; check the path.")
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = error if isinstance(error, GraphqError) else f"{type(error).__name__}: {error}"
        raise GraphqError(f"Cannot load {str(path)!r}{''.join(lines[-1:])}: {cause}") from error
    rules = RuleSet(names.get("RULES", [x for x in names.values() if isinstance(x, Rule)]))
    if not rules:
        raise GraphqError(f"{str(path)!r} has no rule; put @rule(...) on a top-level function.")
    return rules


def _from_package(name: str) -> RuleSet:
    offered = entry_points(group=ENTRY_POINT_GROUP)
    if name not in offered.names:
        raise GraphqError(
            f"{name!r} is not a .py file, a built-in pass or the rules of an installed package. "
            + suggestion(name, [*PASSES, *offered.names])
        )
    try:
        return RuleSet(offered[name].load())
    except (ImportError, AttributeError) as error:
        raise GraphqError(f"Cannot load the rules {name!r} ({error}); mend its package.") from error
