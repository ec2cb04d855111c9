"""Applying rules until none matches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from graphq.errors import GraphqError
from graphq.ir import Array, Graph, Node, ancestors, ops
from graphq.rewrite.agenda import Agenda
from graphq.rewrite.checking import Checker
from graphq.rewrite.matches import Attempt, Group, Match, attempts, closes_cycle, learnt_sizes
from graphq.rewrite.rules import Rules, RuleSet
from graphq.rewrite.workspace import Workspace, edit, location

MOST_GENERATIONS = 100
"""How often a rewrite may be made wholly of the results of earlier ones."""


@dataclass(frozen=True)
class Rewritten:
    """The new graph, and how many times each rule changed it."""

    graph: Graph
    counts: Mapping[str, int]


def rewrite(
    graph: Graph,
    rules: Rules,
    *,
    inputs: Sequence[Array] | None = None,
    group: Group | None = None,
    other_inputs: Sequence[Sequence[Array]] = (),
    allows: Callable[[str, str], bool] | None = None,
) -> Rewritten:
    """Apply ``rules`` until none matches. ``graph`` stays as it is.

    Checked rules are run on ``inputs`` and ``other_inputs``. Weight ops for which ``group`` differs
    are never merged. ``allows`` is asked before each rewrite, with the rule's name and the layer.
    """
    rules = RuleSet(rules)
    checkers = []
    if any(map(rules.is_checked, rules)):
        if inputs is None:
            raise GraphqError("Checked rules need values to run on; pass inputs=[array, ...].")
        checkers = [Checker(graph, arrays) for arrays in (inputs, *other_inputs)]
    space = Workspace(graph)
    agenda = Agenda(rules, space)
    space.changed = agenda.wake
    counts: Counter[str] = Counter()
    lineages: dict[Node, tuple[str, ...]] = {}
    for rule, variants, node in agenda:
        for attempt in attempts(rule, variants, node, space, group):
            if attempt.refusal or (allows and not allows(rule.name, _layer(attempt.match))):
                continue
            pairs, made = _admit(attempt, space)
            if not pairs:
                continue
            for checker in checkers if rules.is_checked(rule) else ():
                checker.compare(attempt.match, attempt.replacements)
            sizes = learnt_sizes(attempt.match, attempt.replacements, space)
            dead = space.replace(pairs)
            if sizes:
                space.resize(sizes)
            _record_layers(attempt.match, made, dead)
            _record_lineage(attempt.match, made, dead, lineages)
            for changed in (*made, node):
                if changed in space.readers:
                    agenda.wake(changed)
            for checker in checkers:
                checker.forget(dead)
            counts[rule.name] += 1
            break
    return Rewritten(space.finished(), {r.name: counts[r.name] for r in rules if counts[r.name]})


def _layer(match: Match) -> str:
    return next((node.layer for node in (*match.outputs, *match.nodes) if node.layer), "")


def _admit(attempt: Attempt, space: Workspace) -> tuple[list[tuple[Node, Node]], list[Node]]:
    """Put the replacements in the workspace: the (old, new) pairs, and the ops that are new."""
    match = attempt.match
    failure = f"Rule {match.rule.name!r} failed in {location(match.outputs[0])}"
    layer = _layer(match)
    done: dict[Node, Node] = {}
    made: dict[Node, None] = {}
    for node in ancestors(attempt.replacements, stop=space.readers):
        if node.op is ops.input_:
            raise GraphqError(f"{failure}: its replacement reads an input of another graph.")
        before = len(space.readers)
        inputs = tuple(done.get(x, x) for x in node.inputs)
        done[node] = space.add(space.share(node) if node.is_const else node, inputs, layer)
        if len(space.readers) > before:
            made[done[node]] = None
    news = [done.get(node, node) for node in attempt.replacements]
    pairs = [(old, new) for old, new in zip(match.outputs, news, strict=True) if old is not new]
    news = [new for _, new in pairs]
    reads = [x for x in (*news, *(x for node in made for x in node.inputs)) if x not in made]
    if pairs and closes_cycle([old for old, _ in pairs], reads):
        raise GraphqError(
            f"{failure}: its replacement needs a value that it replaces, which makes a cycle. "
            "Build the replacement from the match's operands."
        )
    # A constant is left over when the op that read it turned out to be here already.
    space.sweep(node for node in made if node.is_const and node not in news)
    return pairs, [node for node in made if not node.is_const]


def _record_layers(match: Match, made: Sequence[Node], dead: Sequence[Node]) -> None:
    """The layers that the match loses are fused into its new weight op, or its last new op."""
    if not made:
        return
    heir = next((node for node in made if node.op in ops.WEIGHT_OPS), made[-1])
    rebuilt = {(node.op, node.layer) for node in made}
    lost = (x for x in match.nodes if x in dead and (x.op, x.layer) not in rebuilt)
    edit(heir, origin=heir.origin.absorbing(node.origin for node in lost))


def _record_lineage(
    match: Match, made: Sequence[Node], dead: Sequence[Node], lineages: dict[Node, tuple[str, ...]]
) -> None:
    """Rules that settle soon use up an older op; rules that loop only feed on their own work."""
    used = [lineages.pop(node, ()) for node in dead if not node.is_const]
    lineage = (*min(used, key=len), match.rule.name)
    if len(lineage) > MOST_GENERATIONS:
        names = " and ".join(map(repr, sorted(set(lineage[MOST_GENERATIONS // 2 :]))))
        raise GraphqError(
            f"The rules never settle: {names} rewrote the same ops in {location(match.outputs[0])} "
            f"{MOST_GENERATIONS} times over. A rule matches its own replacement or undoes "
            "another's; stop that with require(...), or remove one from the set."
        )
    lineages.update(dict.fromkeys(made, lineage))
