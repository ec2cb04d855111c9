"""Graphs: their order, their text, and what they demand of inputs."""

import numpy as np
import pytest

from graphq import GraphqError
from graphq.ir import Graph, Guard, Origin, const, expanded, ops, reference, symbol
from graphq.ir.size import smaller, substituted
from tests.support.graphs import conv, given, graph_of, linear, normal, op_names

X = given("n", 4)


def test_the_text_has_a_line_for_each_op_with_its_layer():
    y = ops.leaky_relu(linear(X, 2).at(Origin("fc", ("bn",))), slope=0.5) * 2
    assert str(Graph((X,), (y,), (Guard(symbol("n"), ">=", 2, ""),))).splitlines() == [
        "graph(%x: float32[n, 4]):",
        "  require n >= 2",
        "  %0 = linear(%x, float32[2, 4], float32[2]): float32[n, 2]  # fc + bn",
        "  %1 = leaky_relu(%0, slope=0.5): float32[n, 2]",
        "  %2 = mul(%1, 2.0): float32[n, 2]",
        "  return %2",
    ]


def test_an_edge_is_keyed_by_the_operands_position():
    square = X * X
    assert list(graph_of(square).network.edges(keys=True)) == [(X, square, 0), (X, square, 1)]


def test_a_graph_that_reads_an_undeclared_input_is_refused():
    with pytest.raises(GraphqError, match="'other', which is not an input"):
        _ = Graph((X,), (X + given(4, name="other"),)).nodes


def test_rebuilding_leaves_the_old_graph_whole():
    graph = graph_of(ops.exp(ops.silu(X)))
    new = graph.rebuild(lambda old, node: expanded(node))
    assert op_names(graph) == ["silu", "exp"]
    assert op_names(new) == ["neg", "exp", "add", "div", "exp"]


def test_a_constant_is_out_of_reach_of_its_source():
    source = np.ones(2, np.float32)
    node = const(source)
    source[0] = 5
    assert node.value.tolist() == [1, 1]
    assert not node.value.flags.writeable


def test_other_operands_give_a_new_type_and_the_same_layer():
    layer = linear(X).at(Origin("fc", ("bn",)))
    other = layer.with_inputs(X, normal(7, 4), normal(7))
    assert (other.shape, other.layer, other.origin.fused) == ((symbol("n"), 7), "fc", ("bn",))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([], "takes 1 input"),
        ([np.ones((1, 4, 3, 3))], "dtype float64"),
        ([normal(4, 3, 3)], "rank 3"),
        ([normal(1, 5, 3, 3)], "axis 1 must be 4"),
        ([normal(1, 4, 2, 3)], "layer 'conv'.*smaller than the window"),
    ],
)
def test_an_input_that_does_not_suit_is_refused(arrays, message):
    with pytest.raises(GraphqError, match=message):
        reference.run(graph_of(conv(given("n", 4, "h", "w"), padding=0)), arrays)


def test_sizes_are_substituted_inside_divisions_and_minima():
    h, w = symbol("h"), symbol("w")
    assert (
        substituted(smaller(h, 9) + (h + 1) // 2 * w, {"h": 4 * w}) == smaller(4 * w, 9) + 2 * w * w
    )
