"""The anchored matcher finds what networkx's search of the whole graph finds."""

import itertools
import random

import networkx as nx
import pytest

from benchmarks.rewriting import MODELS, stacked
from graphq.ir import OPS, Graph, ops
from graphq.patterns import DEFAULT, find, op, rewrite, value
from graphq.rewrite.matcher import embeddings
from graphq.rewrite.variants import variants
from tests.support.graphs import given

ARITY = {"relu": 1, "neg": 1, "add": 2, "mul": 2, "sub": 2}


def random_graph(rng):
    inputs = (given(2, name="a"), given(2, name="b"))
    nodes = list(inputs)
    for name in rng.choices(list(ARITY), k=rng.randint(6, 12)):
        nodes.append(OPS[name](*rng.choices(nodes[-5:], k=ARITY[name])))
    return Graph(inputs, tuple(nodes[2:]))


def random_pattern(rng, graph):
    """A piece of the graph, at times spoilt: its outputs, and its shape as a plain network."""
    network, patterns = nx.DiGraph(), {}

    def cut(node, depth):
        key = node if rng.random() < 0.9 else object()
        if key not in patterns:
            name = f"n{len(network)}"
            network.add_node(name, op=None, operands=())
            if node.inputs and depth > 0:
                kind = node.op.name
                if rng.random() < 0.1:
                    kind = rng.choice([other for other in ARITY if ARITY[other] == ARITY[kind]])
                parts = [cut(x, depth - rng.randint(1, 2)) for x in node.inputs]
                parts = parts[::-1] if rng.random() < 0.3 else parts
                network.add_node(name, op=kind, operands=[part for part, _ in parts])
                network.add_edges_from((part, name) for part, _ in parts)
                patterns[key] = name, getattr(op, kind)(*(p for _, p in parts)).named(name)
            else:
                patterns[key] = name, getattr(value, name)
        return patterns[key]

    first = rng.choice(graph.outputs)
    roots = [cut(first, 3)]
    siblings = [x for x in graph.users(first.inputs[0]) if x not in patterns]
    if siblings and rng.random() < 0.5:
        roots.append(cut(rng.choice(siblings), 1))
    return roots, network


def exhaustive(graph, network, outputs):
    """Each node is offered once for each step, as two steps may lie on one node."""
    whole = nx.DiGraph()
    for name, node in itertools.product(network, graph.nodes):
        if network.nodes[name]["op"] in (None, node.op.name):
            whole.add_node((name, node), name=name)
    for a, b in itertools.permutations(whole, 2):
        if network.has_edge(a[0], b[0]) and graph.network.has_edge(a[1], b[1]):
            whole.add_edge(a, b)
    nx.set_node_attributes(network, {name: name for name in network}, "name")
    matcher = nx.isomorphism.DiGraphMatcher(whole, network, lambda a, b: a["name"] == b["name"])
    for mapping in matcher.subgraph_monomorphisms_iter():
        found = dict(mapping.keys())
        in_order = all(
            tuple(found[x] for x in step["operands"])
            in (found[name].inputs, found[name].inputs[:: -1 if found[name].op.commutative else 1])
            for name, step in network.nodes.items()
            if step["op"]
        )
        if in_order and len({found[name] for name in outputs}) == len(outputs):
            yield frozenset(found.items())


def anchored(graph, variant):
    return {
        frozenset((name, node) for step, node in embedding.items() for name in step.captures)
        for anchor in graph.nodes
        for embedding in embeddings(variant, anchor, graph.users)
    }


@pytest.mark.parametrize("seed", range(4))
def test_anchored_matches_are_those_of_an_exhaustive_search(seed):
    rng = random.Random(seed)
    seen = {"none": 0, "one": 0, "several": 0, "two outputs": 0}
    for _ in range(60):
        graph = random_graph(rng)
        roots, network = random_pattern(rng, graph)
        if len(network) > 7 or not nx.is_weakly_connected(network):
            continue
        expected = set(exhaustive(graph, network, [name for name, _ in roots]))
        for variant in variants([pattern for _, pattern in roots]):
            assert anchored(graph, variant) == expected, (str(graph), roots)
        seen[["none", "one", "several"][min(len(expected), 2)]] += 1
        seen["two outputs"] += len(roots) > 1 and bool(expected)
    assert all(seen.values()), seen


def test_two_holes_may_hold_one_value():
    x = given(2)
    graph = Graph((x,), (ops.sub(x, x),))
    (variant,) = variants([value.a - value.b])
    assert anchored(graph, variant) == {frozenset({("a", x), ("b", x)})}


def searches(monkeypatch, answer):
    """Puts ``answer(what networkx finds)`` in the place of every search."""
    matcher = nx.isomorphism.DiGraphMatcher
    search = matcher.subgraph_monomorphisms_iter
    monkeypatch.setattr(matcher, "subgraph_monomorphisms_iter", lambda self: answer(search(self)))


@pytest.mark.parametrize("model", MODELS)
def test_no_rule_fires_without_networkx(model, monkeypatch):
    graph = stacked(*MODELS[model], 40)
    assert rewrite(graph, DEFAULT).counts
    searches(monkeypatch, lambda found: iter(()))
    assert rewrite(graph, DEFAULT).counts == {}
    assert not find(DEFAULT, graph)


def test_a_pattern_of_one_op_needs_networkx_too(monkeypatch):
    x = given(2)
    graph = Graph((x,), (ops.relu(x),))
    assert find(op.relu(value.x), graph)
    searches(monkeypatch, lambda found: iter(()))
    assert not find(op.relu(value.x), graph)


@pytest.mark.parametrize(
    "pattern",
    [value.x * op.tanh(value.x), value.x * op.tanh(value.y.where(rank=2))],
    ids=["wiring", "condition"],
)
def test_it_is_networkx_that_turns_a_near_miss_down(pattern, monkeypatch):
    x, y = given(2, name="x"), given(2, name="y")
    answers = []
    searches(monkeypatch, lambda found: answers.append(list(found)) or iter(answers[-1]))
    assert not find(pattern, Graph((x, y), (x * ops.tanh(y),)))
    assert answers == [[]]
