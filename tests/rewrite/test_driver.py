"""What the engine keeps true, whatever a rule does."""

import sys

import numpy as np
import pytest

from graphq import GraphqError
from graphq.ir import Graph, Guard, TensorType, ops, reference, symbol
from graphq.patterns import DEFAULT, RuleSet, op, require, rewrite, rule, scalar, value
from tests.support.graphs import (
    FakeHost,
    arrays_for,
    batch_norm,
    conv,
    given,
    graph_of,
    linear,
    normal,
    op_names,
    ops_after,
    rewritten,
)

x = value.x
X = given("n", 4)


@rule(op.exp(op.log(x)))
def cancel(x):
    return x


def applied(rules, *outputs):
    return rewrite(graph_of(*outputs), rules)


def test_the_given_graph_is_left_as_it_was():
    graph = graph_of(ops.relu(batch_norm(conv(given("n", 4, 5, 5))) * 2))
    nodes = [(node, dict(vars(node))) for node in graph.nodes]
    assert rewrite(graph, DEFAULT).counts == {"fold_norm_scale": 1, "fold_batch_norm": 1}
    assert all(vars(node) == fields for node, fields in nodes)


def test_an_inner_value_that_is_read_outside_the_match_blocks_it():
    inner = ops.log(X)
    assert applied(cancel, ops.exp(inner)).counts == {"cancel": 1}
    assert not applied(cancel, ops.exp(inner) + inner).counts
    assert not applied(cancel, ops.exp(inner), inner).counts


def test_an_inner_value_that_is_also_a_hole_blocks_the_match():
    inner = ops.log(X)
    through = rule(op.exp(op.log(x)) - value.y)(lambda x, y: x - y)
    assert not applied(through, ops.exp(inner) - inner).counts


def test_a_shared_op_stays_for_its_other_readers():
    inner = ops.log(X)
    lenient = rule(op.exp(op.log(x).shared()))(lambda x: x)
    assert op_names(applied(lenient, ops.exp(inner) + inner).graph) == ["log", "add"]


def test_a_match_is_tried_again_once_its_outside_reader_has_gone():
    inner = ops.log(X)
    ignore = rule(op.maximum(x, op.sin(value._)), name="ignore")(lambda x: x)
    result = applied(cancel + ignore, ops.maximum(ops.exp(inner), ops.sin(inner)))
    assert result.counts == {"cancel": 1, "ignore": 1}


def test_an_earlier_rule_goes_first_even_where_it_lies_later_in_the_graph():
    unlog = rule(op.log(x), name="unlog")(lambda x: op.neg(x))
    assert applied(cancel + unlog, ops.exp(ops.log(X))).counts == {"cancel": 1}
    assert applied(unlog + cancel, ops.exp(ops.log(X))).counts == {"unlog": 1}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: op.transpose(x, axes=(1, 0)), r"changes the shape, from float32\[n, 4\]"),
        (lambda x: op.less(x, 0), "changes the dtype"),
        (lambda node: op.neg(node), "cycle"),
        (lambda x: op.neg(op.relu(x)), "cycle"),
        (lambda x: (x, x), "2 value.* for 1 pattern"),
        (lambda x: "x", "returned a str"),
        (lambda: op.neg(x), "returned the pattern neg"),
        (lambda x: x + given("n", 4, name="other"), "another graph"),
        (lambda x: x + normal(3), "sizes must agree"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_faulty_replacement_is_refused_with_the_rule_and_the_layer(function, message):
    faulty = rule(op.relu(x).named("node"), name="faulty")(function)
    with pytest.raises(GraphqError, match=f"Rule 'faulty' failed in layer 'act': .*{message}"):
        applied(faulty, ops.relu(X).named("act"))


def test_outputs_whose_replacements_need_each_other_are_a_cycle():
    both = rule(op.exp(x), x - value.y, name="both")(lambda x, y: (op.neg(y), op.neg(x)))
    with pytest.raises(GraphqError, match=r"'both'.*cycle"):
        applied(both, X - ops.sin(ops.exp(X)))


def test_rules_that_undo_each_other_are_named():
    there = rule(x * 2, name="there")(lambda x: x + x)
    back = rule(x + x, name="back")(lambda x: x * 2)
    with pytest.raises(GraphqError, match=r"never settle: 'back' and 'there' .* layer 'twice'"):
        applied(RuleSet(there, back, cancel), ops.exp(ops.log((X * 2).named("twice"))))


@pytest.mark.parametrize("inner", [x, op.exp(x).shared().named("x2")])
def test_a_rule_that_multiplies_its_own_matches_is_stopped_early(inner):
    calls = []

    @rule(op.relu(inner).named("node"))
    def split(node):
        calls.append(node)
        return op.relu(node.inputs[0] / 2) + op.relu(op.exp(op.log(node.inputs[0]) - np.log(2)))

    with pytest.raises(GraphqError, match="never settle: 'split'"):
        applied(split, ops.relu(ops.exp(X)))
    assert len(calls) < 500


def test_a_rule_that_declines_or_rebuilds_its_match_changes_nothing():
    rules = [
        rule(op.relu(x), name="none")(lambda: None),
        rule(op.relu(x), name="unmet")(lambda x: require(x.rank > 2, "it is no image")),
        rule(op.relu(x).named("node"), name="same")(lambda node: node),
        rule(op.relu(x), name="equal")(lambda x: op.relu(x)),
    ]
    assert not applied(rules, ops.relu(X)).counts


def test_a_chain_far_deeper_than_the_recursion_limit_is_folded_link_by_link():
    y = linear(X)
    for _ in range(depth := sys.getrecursionlimit() + 200):
        y = y + 0.001
    result = applied(DEFAULT, y)
    assert (op_names(result.graph), result.counts) == (["linear"], {"fold_bias": depth})


def test_ten_times_the_ops_take_about_ten_times_the_tries():
    def tries(count):
        seen, y = [], X
        for _ in range(count):
            y = ops.relu(batch_norm(linear(y)) + X)
        applied(rule(op.any(...).where(seen.append))(lambda: None) + DEFAULT, y)
        return len(seen)

    assert tries(200) <= 11 * tries(20)


def test_repeated_ops_are_computed_once_but_host_ops_and_layers_stay_apart():
    assert ops_after(ops.exp(X * 2) - ops.exp(X * 2), rules=()) == ["mul", "exp", "sub"]
    layer = linear(X)
    assert ops_after(layer - layer.named("other"), rules=()) == ["linear", "linear", "sub"]
    call = FakeHost("lib.noise", np.copy)
    a, b = (ops.host_results(call, [X], [X.type])[0] for _ in range(2))
    assert ops_after(a - b, rules=()).count("host") == 2


def test_ops_that_a_rewrite_makes_equal_are_merged():
    merged = applied(cancel, ops.sin(ops.tanh(ops.exp(ops.log(X)))) - ops.sin(ops.tanh(X)))
    assert op_names(merged.graph) == ["tanh", "sin", "sub"]


def test_tied_weights_stay_one_constant_when_both_uses_are_folded_alike():
    first = linear(X)
    graph = rewritten(first.with_inputs(ops.relu(first * 2), *first.inputs[1:]) * 2)
    assert len({node.inputs[1] for node in graph.nodes if node.op is ops.linear}) == 1


def test_a_weight_op_keeps_its_layer_and_records_what_is_fused_into_it():
    y = (batch_norm(conv(given("n", 4, 5, 5), layer="a.conv"), "a.bn") * 2).named("a.scale")
    (node,) = rewritten(y).outputs
    assert (node.layer, set(node.origin.fused)) == ("a.conv", {"a.bn", "a.scale"})


def test_a_new_op_takes_the_layer_of_what_it_replaces():
    (node,) = rewritten((X * ops.sigmoid(X).named("gate")).named("act")).outputs
    assert (node.op, node.layer, node.origin.fused) == (ops.silu, "act", ("gate",))


def test_weight_ops_of_different_groups_are_not_merged():
    heads = [ops.reshape(linear(X, layer=name), shape=(symbol("n"), 2, 2)) for name in "qkv"]
    graph = rewrite(graph_of(*heads), DEFAULT, group=lambda node: node.layer == "k").graph
    layers = [{node.layer, *node.origin.fused} for node in graph.nodes if node.op is ops.linear]
    assert layers == [{"q", "v"}, {"k"}]


def test_the_guard_of_a_removed_op_is_still_checked():
    z = given("n", "m")
    pairs = ops.reshape(z, shape=(symbol("n"), symbol("m") // 2, 2)).named("pairs")
    graph = rewritten(ops.reshape(pairs, shape=z.shape), m=6)
    assert op_names(graph) == []
    with pytest.raises(GraphqError, match=r"layer 'pairs'.*number of values"):
        reference.run(graph, arrays_for(graph, m=5))


def test_a_guard_on_a_host_ops_size_waits_until_that_op_has_run():
    call = FakeHost("lib.positive", lambda x: x[x > 0])
    (found,) = ops.host_results(call, [X], [TensorType(X.dtype, (symbol("count"),))])
    pairs = ops.reshape(found, shape=(symbol("count") // 2, 2))
    graph = applied(DEFAULT, ops.reshape(pairs, shape=found.shape)).graph
    assert op_names(graph) == ["host", "item"]
    assert len(reference.run(graph, [np.float32([[1, 2, -1, -1]])])[0]) == 2
    with pytest.raises(GraphqError, match="number of values"):
        reference.run(graph, [np.float32([[1, 2, 3, -1]])])


def test_a_graphs_guards_unused_inputs_and_output_names_survive():
    guard, unused = Guard(symbol("n"), ">=", 2, "why"), given(3, name="unused")
    graph = rewrite(Graph((X, unused), (X * 1,), (guard,), ("out",)), DEFAULT).graph
    assert (graph.inputs, graph.guards, graph.output_names) == ((X, unused), (guard,), ("out",))


def test_checking_names_the_rule_that_changed_the_numbers():
    wrong = rule(x / scalar.c, name="wrong")(lambda x, c: x * c)
    graph = graph_of(batch_norm(linear((X / 2).named("halve"))))
    assert rewrite(graph, DEFAULT.checked(), inputs=arrays_for(graph)).counts
    with pytest.raises(GraphqError, match=r"'wrong' changed the numbers in layer 'halve'.* became"):
        rewrite(graph, (wrong + DEFAULT).checked(), inputs=arrays_for(graph))
    assert rewrite(graph, wrong + DEFAULT.checked(), inputs=arrays_for(graph)).counts["wrong"] == 1


def test_checking_sees_an_error_beside_a_masks_huge_values():
    wrong = rule(op.where(value.c, x, scalar.fill), name="wrong")(
        lambda c, x, fill: op.where(op.logical_not(c), fill, x + 1)
    )
    graph = graph_of(ops.where(ops.less(X, 0), X, -1e30))
    with pytest.raises(GraphqError, match="changed the numbers"):
        rewrite(graph, RuleSet(wrong).checked(), inputs=arrays_for(graph))


def test_checking_needs_inputs():
    with pytest.raises(GraphqError, match="inputs="):
        applied(DEFAULT.checked(), X * 1)


def test_rule_sets_are_listed_added_removed_and_ordered():
    rules = cancel + (DEFAULT - "fold_batch_norm" - [DEFAULT["fold_bias"]])
    assert len(rules) == len(DEFAULT) - 1
    assert (next(iter(rules)), list(DEFAULT + cancel)[-1]) == (cancel, cancel)
    assert "fold_bias" not in rules
    assert "fold_padding  " in str(rules)
    assert next(iter(DEFAULT["find_gelu"] + DEFAULT)).name == "find_gelu"
    with pytest.raises(GraphqError, match="Did you mean 'fold_batch_norm'"):
        DEFAULT - "fold_batchnorm"
    with pytest.raises(GraphqError, match="Two different rules are named 'cancel'"):
        cancel + rule(op.relu(x), name="cancel")(lambda x: x)
