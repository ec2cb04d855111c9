"""Finding out what a rule does: why it matches or not, and whether it keeps the numbers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from graphq import frontend
from graphq.errors import GraphqError
from graphq.ir import Graph
from graphq.patterns.library import DEFAULT, SPELLINGS
from graphq.patterns.loading import RuleSource, load_rules
from graphq.rewrite import Pattern, Rewritten, Rule, RuleSet, rewrite
from graphq.rewrite.finding import as_graph, as_rule
from graphq.rewrite.misses import Explanation, explanation

_STAGES = {
    "": RuleSet(),
    " once constants and views are folded": SPELLINGS,
    " after the built-in rules": DEFAULT,
}


def explain(rule: Rule | Pattern, graph: Graph) -> Explanation:
    """Where ``rule`` matches, or else the nearest miss: the layer, and the condition that failed.

    A rule also sees what the built-in rules make of a graph, so the best of those stages is told.
    """
    subject = as_rule(rule)
    if not isinstance(subject, Rule):
        raise GraphqError(f"explain takes one rule or pattern, not a {type(rule).__name__}.")
    found = []
    for stage, rules in _STAGES.items():
        staged = rewrite(as_graph(graph), rules - [subject]).graph if rules else as_graph(graph)
        found.append(replace(explanation(subject, staged), stage=stage))
        if found[-1].matches:
            return found[-1]
    best = max(found, key=lambda each: each.misses[0].fit if each.misses else 0)
    return replace(best, stage=best.stage and f", even{best.stage}")


def check(rules: RuleSource, model: Any, example_inputs: Any) -> Rewritten:
    """For tests: raise unless each rule applies to ``model`` and keeps its numbers.

    ``model`` is anything that ``quantize`` takes, or a graph with an array for each input.
    """
    own = load_rules(rules)
    if isinstance(model, Graph):
        several = isinstance(example_inputs, tuple | list)
        graph, arrays = model, list(example_inputs) if several else [example_inputs]
    else:
        trace = frontend.trace(model, example_inputs)
        graph, arrays = trace.graph, trace.arrays(example_inputs)
    result = rewrite(graph, own.checked() + (DEFAULT - own), inputs=arrays)
    for rule in own:
        if rule.name not in result.counts:
            told = explain(rule, graph)
            beaten = f"Rule {rule.name!r} never applied: another rule took its match first."
            raise GraphqError(f"{beaten}\n{told}" if told.matches else str(told))
    return result
