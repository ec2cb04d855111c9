"""Rewriting a traced graph so that it is known to compute what the user's own model does.

The result is run against the model. Where they differ, the rule or the op at fault is found by
bisection, and left out or left to its framework.
"""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from graphq.check.original import Original, Unavailable
from graphq.check.trials import Trials
from graphq.errors import GraphqError
from graphq.frontend import Traced
from graphq.ir import Graph, reference
from graphq.model import Runner
from graphq.patterns import DEFAULT, PASSES
from graphq.rewrite import Rewritten, RuleSet, rewrite
from graphq.rewrite.matches import Group

_Model = TypeVar("_Model")
_Item = TypeVar("_Item", bound=Hashable)
_MOST_VETOES = 3  # a rule that is wrong in more places than this is left out altogether
_PRODUCTS = ("conv", "linear", "matmul", "mm", "einsum", "embedding")


@dataclass(frozen=True)
class Verified(Generic[_Model]):
    """``messages`` tell what had to be left out. ``original`` is what ``model`` was run against."""

    model: _Model
    counts: Mapping[str, int]
    messages: tuple[str, ...]
    original: Original


def verified(
    traced: Traced,
    rules: RuleSet,
    build: Callable[[Graph], tuple[_Model, Runner]],
    group: Group | None = None,
) -> Verified[_Model]:
    """What ``build`` makes of the rewritten graph. ``Untraceable`` if no graph is right."""
    assert traced.original is not None
    graph, messages = traced.graph, []
    try:
        trials = Trials(traced.original, graph)
    except Unavailable as error:
        messages.append(f"{error}, so the rewrites were checked against graphq's reading of it.")
        trials = Trials(_as_read(traced.original, graph), graph)
    search = _Search(trials, rules, build, group, messages)
    is_faithful = False
    while True:
        result, steps = search.rewritten(graph)
        model, runner = build(result.graph)
        if not (fault := trials.fault(runner, result.graph)):
            original = replace(trials.original, retrace=None)
            return Verified(model, result.counts, tuple(messages), original)
        if not is_faithful and (unwritten := search.fault(graph)):
            graph = search.retraced(unwritten)
        else:
            search.veto(graph, steps, fault)
        is_faithful = True


def _as_read(original: Original, graph: Graph) -> Original:
    def start() -> Runner:
        return lambda arrays: reference.run(graph, arrays)

    return replace(original, start=start, retrace=None, timed=None)


class _Search(Generic[_Model]):
    def __init__(
        self,
        trials: Trials,
        rules: RuleSet,
        build: Callable[[Graph], tuple[_Model, Runner]],
        group: Group | None,
        messages: list[str],
    ) -> None:
        self.trials, self.build, self.group, self.messages = trials, build, group, messages
        built_in = {*DEFAULT, *itertools.chain(*PASSES.values())}
        self.foreign = RuleSet(rule for rule in rules if rule not in built_in)
        # A user's rule is also run before and after each rewrite, which sees what no output shows.
        self.rules = rules + self.foreign.checked() if trials.inputs else rules
        self.vetoed: set[tuple[str, str]] = set()

    def fault(self, graph: Graph) -> str:
        return self.trials.fault(self.build(graph)[1], graph)

    def rewritten(
        self, graph: Graph, most: int | None = None
    ) -> tuple[Rewritten, list[tuple[str, str]]]:
        """With the rule and the layer of each step, of which it takes at ``most`` so many."""
        steps: list[tuple[str, str]] = []
        vetoes = Counter(name for name, _ in self.vetoed)

        def allows(name: str, layer: str) -> bool:
            if (name, layer) in self.vetoed or vetoes[name] > _MOST_VETOES or len(steps) == most:
                return False
            steps.append((name, layer))
            return True

        inputs = self.trials.inputs
        result = rewrite(
            graph,
            self.rules,
            inputs=inputs[0] if inputs else None,
            other_inputs=inputs[1:],
            group=self.group,
            allows=allows,
        )
        return result, steps

    def veto(self, graph: Graph, steps: Sequence[tuple[str, str]], fault: str) -> None:
        """Find the first of the ``steps`` after which the answer is wrong."""
        if not steps:
            raise self.trials.refusal(fault)
        before = bisect.bisect(
            range(1, len(steps)),
            0,
            key=lambda n: bool(self.fault(self.rewritten(graph, n)[0].graph)),
        )
        name, layer = steps[before]
        where = f"layer {layer!r}" if layer else "the model"
        if name in self.foreign:
            raise GraphqError(
                f"Rule {name!r} changed the model's answer in {where}: {fault}. Mend its "
                "replacement, or rule this case out with require(...)."
            )
        self.vetoed.add((name, layer))
        self.messages.append(f"Rule {name!r} changed the answer in {where}, and was left out.")

    def retraced(self, fault: str) -> Graph:
        """The graph in which the fewest ops stay in their framework for the answer to be right."""
        if (retrace := self.trials.original.retrace) is None:
            raise self.trials.refusal(fault)
        seen: dict[tuple[str, str], None] = {}
        retrace(lambda op, layer: bool(seen.setdefault((op, layer))))

        def mends(hosted: Sequence[tuple[str, str]]) -> bool:
            chosen = set(hosted)
            try:
                return not self.fault(retrace(lambda op, layer: (op, layer) in chosen))
            except GraphqError:
                return False

        def every(ops: Sequence[str]) -> list[tuple[str, str]]:
            return [site for site in seen if site[0] in ops]

        names = list(dict.fromkeys(op for op, _ in seen))
        # All at once may not be possible, where an op needs another to stay as it is.
        ways = itertools.chain([names], ([name] for name in names))
        if (enough := next((way for way in ways if mends(every(way))), None)) is None:
            raise self.trials.refusal(fault)
        culprits = _fewest(enough, lambda ops: mends(every(ops)))
        # An op that is wrong in one layer may be so in others, but a product is worth keeping.
        products = every([op for op in culprits if any(w in op.lower() for w in _PRODUCTS)])
        others = [site for site in every(culprits) if site not in products]
        hosted = {*others, *_fewest(products, lambda sites: mends([*others, *sites]))}
        self.messages.append(
            f"graphq's own {' and '.join(culprits)} gave another answer than "
            f"{self.trials.original.name}, so the framework runs that as a host op."
        )
        return retrace(lambda op, layer: (op, layer) in hosted)


def _fewest(items: Sequence[_Item], suffice: Callable[[Sequence[_Item]], bool]) -> list[_Item]:
    """Some of ``items``, all of which ``suffice``, such that none can be spared."""
    needed: list[_Item] = []
    while items and not suffice(needed):
        # The shortest run that is enough needs its last item.
        last = bisect.bisect(range(1, len(items)), 0, key=lambda n: suffice([*needed, *items[:n]]))
        needed, items = [*needed, items[last]], items[:last]
    return needed
