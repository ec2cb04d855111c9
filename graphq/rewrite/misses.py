"""Why a rule did not match: the place that comes nearest, and the first thing wrong there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from graphq.ir import Graph, Node
from graphq.rewrite.finding import Matches, draw, every_attempt
from graphq.rewrite.pattern import ANY_OP
from graphq.rewrite.rules import Rule
from graphq.rewrite.variants import Step, Variant
from graphq.rewrite.workspace import Workspace, location

_SHOWN = 3


@dataclass(frozen=True)
class Miss:
    """``nodes`` fit the pattern, but ``reason`` holds at ``node``. ``fit`` runs from 0 to 1."""

    node: Node
    reason: str
    nodes: tuple[Node, ...]
    fit: float

    @property
    def layer(self) -> str:
        return next((node.layer for node in (self.node, *self.nodes) if node.layer), "")

    def __str__(self) -> str:
        where = f"In layer {self.layer!r}" if self.layer else "In the model"
        return f"{where}: {self.reason}."


@dataclass(frozen=True, repr=False)
class Explanation:
    """A rule's ``matches`` in ``graph``, and its near ``misses``, the nearest first."""

    rule: Rule
    graph: Graph
    matches: Matches
    misses: tuple[Miss, ...]
    stage: str = ""

    def __repr__(self) -> str:
        count = len(self.matches)
        verdict = f"matches in {count} place{'s' * (count > 1)}" if count else "does not match"
        lines = [f"Rule {self.rule.name!r} {verdict}{self.stage}."]
        lines += [f"  {location(match.outputs[0])}" for match in self.matches[:_SHOWN]]
        lines += ["  ..."] * (count > _SHOWN)
        reasons: dict[str, list[Miss]] = {}
        for miss in self.misses:
            if miss.fit == self.misses[0].fit:
                reasons.setdefault(miss.reason, []).append(miss)
        if reasons:
            lines.append("The nearest miss:" if len(reasons) == 1 else "The nearest misses:")
        for first, *others in list(reasons.values())[:_SHOWN]:
            lines.append(f"  {first}" + f" Likewise in {len(others)} more." * bool(others))
            ops = ", ".join(_name(node) for node in reversed(first.nodes))
            lines += [f"    What fits there: {ops}."] * bool(ops)
        if not count and not reasons:
            present = sorted({_name(node) for node in self.graph.nodes if node.inputs})
            lines.append(f"Nothing comes near. The graph's ops are: {', '.join(present)}.")
        return "\n".join(lines)

    def _repr_svg_(self) -> str:
        nearest = [node for miss in self.misses[:1] for node in (miss.node, *miss.nodes)]
        return draw(self.graph, self.matches or nearest).svg


def explanation(rule: Rule, graph: Graph) -> Explanation:
    """How ``rule`` fares on ``graph`` as it stands."""
    space = Workspace(graph)
    tried = list(every_attempt(rule, space))
    misses = [
        Miss(x.match.outputs[0], x.refusal, x.match.nodes[::-1], 1) for x in tried if x.refusal
    ]
    reached = {node for x in tried for node in x.match.nodes}
    for node, original in space.originals.items():
        if original not in reached and not node.is_const:
            near = [miss for v in rule.variants for miss in _misses(v, node, space)]
            misses += sorted(near, key=lambda miss: -miss.fit)[:1]
    matches = Matches((x.match for x in tried if not x.refusal), graph)
    return Explanation(rule, graph, matches, tuple(sorted(misses, key=lambda miss: -miss.fit)))


@dataclass(frozen=True)
class _Trial:
    """A pattern laid on a graph so far: where its steps lie, and what is wrong."""

    laid: dict[Step, Node] = field(default_factory=dict)
    fitting: tuple[Node, ...] = ()
    score: float = 0
    faults: tuple[tuple[Node, str], ...] = ()

    def faulted(self, node: Node, reason: str) -> _Trial:
        return replace(self, faults=(*self.faults, (node, reason)))

    def scored(self, points: float) -> _Trial:
        return replace(self, score=self.score + points)


def _misses(variant: Variant, anchor: Node, space: Workspace) -> Iterator[Miss]:
    trial = _fitted(variant.anchor, anchor, _Trial())
    for branch in variant.branches[1:]:
        nodes = [trial.laid[branch.link]] if branch.link in trial.laid else []
        for _ in range(branch.distance):
            nodes = [user for node in nodes for user in space.users(node)]
        taken = [trial.laid.get(step) for step in variant.outputs]
        root = branch.steps[0]
        trials = [_fitted(root, x, trial) for x in nodes if x not in taken and root.has_op(x)]
        lacking = trial.faulted(anchor, f"no further {root.op} shares a value with this one")
        trial = max(trials, key=lambda trial: trial.score, default=lacking)
    if trial.faults and trial.fitting:
        node, reason = trial.faults[0]
        nodes = [space.originals[x] for x in (node, *dict.fromkeys(trial.fitting))]
        yield Miss(
            nodes[0], reason, tuple(nodes[1:]), trial.score / sum(map(_worth, variant.network))
        )


def _worth(step: Step) -> float:
    return (2 if step.op else 0.25) + 0.25 * len(step.conditions) + 0.25 * max(step.uses - 1, 0)


def _fitted(step: Step, node: Node, trial: _Trial, reader: Node | None = None) -> _Trial:
    """The best way to go on with ``step`` on ``node``, an operand of ``reader``."""
    if step in trial.laid:
        return _repeated(step, node, trial, reader or node)
    trial = replace(trial, laid={**trial.laid, step: node})
    role = f" going into the {_name(reader)}" if reader else ""
    site = node if reader is None or (step.op and node.inputs) else reader
    if step.op and not step.has_op(node):
        faulted = trial.faulted(site, f"the pattern wants {_wanted(step)}{role}, not {_seen(node)}")
        # The first wrong op is looked past, as all below it may fit.
        return faulted if trial.faults else _with_operands(step, node, faulted)
    if not step.orders(node):
        counts = f"{len(node.inputs)} operand(s), but the pattern gives it {len(step.operands)}"
        trial = trial.faulted(site, f"the {_name(node)} has {counts}")
    trial = trial.scored(2 if step.op else 0.25)
    if step.op:
        trial = replace(trial, fitting=(*trial.fitting, node))
    for condition in step.conditions:
        if not condition.holds(node):
            subject = _subject(step) + ("" if step.op else role)
            found = condition.found(node) or f"it is {_seen(node)}"
            trial = trial.faulted(site, f"{subject} must {condition.wanted}, but {found}")
            break
        trial = trial.scored(0.25)
    return _with_operands(step, node, trial)


def _repeated(step: Step, node: Node, trial: _Trial, site: Node) -> _Trial:
    first = trial.laid[step]
    comparable = step.has_op(node) and step.has_op(first)
    if node is first or (comparable and step.identity(node) == step.identity(first)):
        return trial.scored(0.25)
    other = "a different one" if _seen(node) == _seen(first) else _seen(node)
    return trial.faulted(
        site,
        f"{_subject(step)} is used more than once, so it must be one value, but it is "
        f"{_seen(first)} in one place and {other} in the next",
    )


def _with_operands(step: Step, node: Node, trial: _Trial) -> _Trial:
    trials = []
    for operands in step.orders(node):
        attempt = trial
        for child, operand in zip(step.operands, operands, strict=True):
            attempt = _fitted(child, operand, attempt, node)
        trials.append(attempt)
    return max(trials, key=lambda trial: (trial.score, -len(trial.faults)), default=trial)


def _name(node: Node) -> str:
    return f"host op {node.attrs['call'].name}" if node.op.name == "host" else node.op.name


def _wanted(step: Step) -> str:
    if step.op == "item":
        return f"the host op {step.operands[0].label}"
    return "an op" if step.op == ANY_OP else str(step.op)


def _subject(step: Step) -> str:
    if step.op:
        return f"the {'op' if step.op in (ANY_OP, 'host') else step.op}"
    return repr(step.label) if step.captures else "the operand"


def _seen(node: Node) -> str:
    if node.is_const:
        return f"{node.value.item():g}" if node.value.size == 1 else f"a constant {node.type}"
    if node.op.name == "input":
        return f"the input {node.attrs['name']!r}, {node.type}"
    if node.op.name in ("host", "item"):
        return f"the {_name(node.inputs[0] if node.op.name == 'item' else node)}"
    return f"{node.op.name} ({node.type})"
