"""Finding matches, telling why there is none, and drawing both."""

import itertools
import xml.etree.ElementTree as ET

import pytest

from graphq import GraphqError
from graphq.ir import ops
from graphq.patterns import DEFAULT, const, draw, explain, find, host, op, require, rule, value
from tests.support.graphs import FakeHost, batch_norm, conv, given, graph_of, linear, normal

x, w, b = value.x, const.w, const.b
IMAGE = given("n", 4, 6, 6)
SVG = "{http://www.w3.org/2000/svg}"


def network():
    first = ops.relu(conv(IMAGE, layer="stem")).named("stem_act")
    second = conv(first, stride=2, layer="down")
    return graph_of(((second * ops.tanh(second).named("gate")).named("gate") * 0.5).named("half"))


def test_find_lists_matches_on_the_graphs_own_nodes():
    graph = network()
    matches = find(op.conv(x, w, b), graph)
    assert [match.layers for match in matches] == [("stem",), ("down",)]
    assert matches[1].captures["x"] in graph.nodes
    assert {node for match in matches for node in match.nodes} <= set(graph.nodes)


def test_find_leaves_out_what_a_rule_declines():
    fold = DEFAULT["fold_batch_norm"]
    assert len(find(fold, graph_of(batch_norm(linear(given("n", 3)))))) == 1
    assert not find(fold, graph_of(batch_norm(linear(given("n", 4, 3)))))


@pytest.mark.parametrize(
    ("pattern", "layer", "reason"),
    [
        (
            op.relu(op.conv(x, w, b, stride=(2, 2))),
            "stem",
            "stride=(2, 2), but it has stride=(1, 1)",
        ),
        (x * op.sigmoid(x), "gate", "wants sigmoid going into the mul, not tanh"),
        (op.gelu(op.conv(x, w, b, stride=(1, 1))), "stem_act", "wants gelu, not relu"),
        (x * op.tanh(x) * 0.25, "half", "must be 0.25, but it is 0.5"),
        (const.c * op.tanh(x), "gate", "'c' going into the mul must be a constant, but it is conv"),
        (op.tanh(op.conv(x, w, b)), "gate", "conv in layer 'down' is also read by mul"),
        (x * op.tanh(op.conv(x, w, b).shared()), "down", "'x' is used more than once"),
        (
            op.relu(op.conv(x, w.where(lambda w: w.shape[2] == 1, "be 1x1"), b)),
            "stem",
            "must be 1x1, but it is a constant float32[4, 4, 3, 3]",
        ),
    ],
)
def test_the_nearest_miss_names_the_layer_and_the_condition(pattern, layer, reason):
    told = explain(pattern, network())
    assert not told.matches
    assert told.misses[0].layer == layer
    assert reason in told.misses[0].reason
    assert f"In layer {layer!r}" in str(told)


def test_a_rules_own_reason_is_told():
    picky = rule(op.relu(x), name="picky")(lambda x: require(x.rank == 2, "x must be a matrix"))
    assert "In layer 'stem_act': x must be a matrix" in str(explain(picky, network()))


def test_a_missing_second_output_is_told():
    pair = rule(op.tanh(x), op.sin(x), name="pair")(lambda x: (x, x))
    assert "no further sin shares a value" in str(explain(pair, network()))


def test_a_host_op_of_another_name_is_told():
    (y,) = ops.host_results(FakeHost("aten.tan", None), [IMAGE], [IMAGE.type], "odd")
    told = str(explain(host("tan", x), graph_of(y)))
    assert "must be the host op tan, but it is the host op aten.tan" in told


def test_a_match_that_the_built_in_rules_bring_about_is_told():
    graph = graph_of(ops.relu(batch_norm(conv(IMAGE))))
    told = explain(op.relu(op.conv(x, w, b)), graph)
    assert "matches in 1 place after the built-in rules" in str(told)


def test_where_nothing_is_near_the_graphs_ops_are_listed():
    assert "ops are: conv, mul, relu, tanh" in str(explain(op.attention(...), network()))


def test_a_model_in_the_place_of_a_graph_is_refused():
    with pytest.raises(GraphqError, match=r"graphq\.trace"):
        explain(op.relu(x), object())


def boxes(svg, kind=None):
    groups = ET.fromstring(svg).iter(f"{SVG}g")
    return [g.find(f"{SVG}text").text for g in groups if kind in (None, g.get("class"))]


def test_a_graph_draws_with_its_matches_marked():
    graph = network()
    assert boxes(graph._repr_svg_()) == ["input", "conv", "relu", "conv", "tanh", "mul", "mul"]
    assert boxes(find(x * op.tanh(x), graph)._repr_svg_(), "marked") == ["tanh", "mul"]


def test_boxes_never_overlap():
    y = IMAGE
    for _ in range(3):
        y = ops.concat(y, conv(y), ops.relu(conv(y)), y * normal(1), axis=1)
    rects = [r for r in ET.fromstring(draw(graph_of(y)).svg).iter(f"{SVG}rect") if r.get("x")]
    places = sorted((float(r.get("y")), float(r.get("x")), float(r.get("width"))) for r in rects)
    assert all(a[0] < b[0] or a[1] + a[2] < b[1] for a, b in itertools.pairwise(places))


def test_a_pattern_draws_each_hole_once_and_its_choices():
    drawn = boxes((value.x * (op.tanh(value.x) | op.sigmoid(value.x)))._repr_svg_())
    assert drawn == ["x", "tanh", "sigmoid", "either", "mul"]
    assert all(boxes(draw(built_in).svg) for built_in in DEFAULT)


def test_a_layers_name_stays_text_in_a_drawing():
    svg = draw(graph_of(ops.relu(IMAGE).named('<b id="1">&\x00'))).svg
    assert '<b id="1">&?' in [text.text for text in ET.fromstring(svg).iter(f"{SVG}text")]
