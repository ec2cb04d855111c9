"""What each word of the pattern language matches, and what it says of a mistake."""

import numpy as np
import pytest

from graphq import GraphqError
from graphq.ir import Graph, TensorType, expanded, ops, reference, symbol
from graphq.ir import const as constant
from graphq.patterns import (
    DEFAULT,
    const,
    elementwise,
    find,
    host,
    host_attrs,
    op,
    rewrite,
    rule,
    scalar,
    value,
)
from tests.support.graphs import (
    FakeHost,
    conv,
    given,
    graph_of,
    linear,
    normal,
    op_names,
    ops_after,
)

x, y = value.x, value.y
X, Y = given("n", 4), given("n", 4, name="y")


def captures(pattern, *outputs):
    return [match.captures for match in find(pattern, graph_of(*outputs))]


def test_a_value_a_constant_and_a_scalar_arrive_as_a_node_an_array_and_a_number():
    (found,) = captures(x * const.c + scalar.s, X * np.float32([1, 2, 3, 4]) + 0.5)
    assert (found["x"], found["c"].tolist(), found["s"]) == (X, [1, 2, 3, 4], 0.5)


def test_a_constant_hole_takes_no_computed_value():
    assert not captures(x - const.c, X - Y)
    assert not captures(x - scalar.c, X - normal(4))


def test_only_commutative_ops_match_in_either_order():
    assert captures(op.relu(x) * y, Y * ops.relu(X))[0]["y"] is Y
    assert not captures(op.relu(x) - y, Y - ops.relu(X))


def test_a_repeated_name_is_one_value():
    assert captures(x * op.tanh(x), X * ops.tanh(X))
    assert not captures(x * op.tanh(x), Y * ops.tanh(X))
    assert captures(value._ * op.tanh(value._), Y * ops.tanh(X))


def test_a_repeated_constant_may_be_an_equal_copy():
    c = normal(4)
    assert captures((x - const.c) / const.c, (X - c) / c.copy())
    assert not captures((x - const.c) / const.c, (X - c) / (c + 1))


def test_an_op_written_twice_matches_one_that_the_model_computed_twice_or_once():
    pattern, once = op.relu(x) - op.exp(op.relu(x)), ops.relu(X)
    assert captures(pattern, once - ops.exp(once))
    assert captures(pattern, ops.relu(X) - ops.exp(ops.relu(X)))


def test_numbers_match_to_five_digits():
    assert captures(x * (1 / 6), X * 0.166667)
    assert not captures(x * (1 / 6), X * 0.1667)


def test_a_number_does_not_match_a_constant_that_adds_axes():
    assert captures(x * 2, X * np.full((1, 1), 2.0))
    assert not captures(x * 2, X * np.full((1, 1, 1), 2.0))


def test_arithmetic_with_a_number_matches_as_a_factor_and_a_shift_too():
    pairs = [(x - 1, X + -1), (x / 4, X * 0.25), (-x, X * -1), (3 - x, X * -1 + 3)]
    assert all(captures(pattern, node) for pattern, node in pairs)
    assert not captures(x - 1, X + 1)


def test_a_square_is_a_power_or_a_product():
    assert [len(captures(x**2, z)) for z in (X**2, X * X, X * Y, X**3)] == [1, 1, 0, 0]


def test_an_optional_op_is_taken_when_present_and_its_captures_default_when_not():
    seen = []

    @rule(op.exp((x * scalar.factor).named("scaled").optional()))
    def note(x, scaled, factor=1.0):
        seen.append((x, scaled is None, factor))

    rewrite(graph_of(ops.exp(X * 3), ops.exp(Y)), note)
    assert (seen[0][1:], seen[-1]) == ((False, 3.0), (Y, True, 1.0))


def test_an_alternative_used_twice_is_the_same_choice_both_times():
    either = op.relu(x) | op.tanh(x)
    assert captures(either - op.exp(either), ops.tanh(X) - ops.exp(ops.tanh(X)))
    assert not captures(either - op.exp(either), ops.relu(X) - ops.exp(ops.tanh(X)))


@pytest.mark.parametrize(
    ("pattern", "count"),
    [
        (op.conv(..., stride=(2, 2)), 1),
        (op.conv(..., stride=[1, None]), 0),
        (op.conv(..., groups=lambda groups: groups > 1), 1),
        (op.conv(x.where(rank=3), ...), 0),
        (op.conv(x.where(shape=(None, 4, None, 8), dtype="float32"), ...), 1),
        (op.conv(x, const.w.where(lambda w: w.shape[1] == 2), const.b), 1),
        (op.conv(x, const.w.where(lambda w: w.max() > 100), const.b), 0),
        (op.any(x, const.w, const.b), 1),
        (op.any(x), 0),
    ],
)
def test_conditions_on_attributes_shapes_and_constants(pattern, count):
    assert len(captures(pattern, conv(given("n", 4, "h", 8), stride=2, groups=2))) == count


def test_a_rule_with_several_outputs_replaces_them_together():
    @rule(op.sin(x), op.cos(x))
    def from_tangent(x):
        t = op.sin(x / 2) / op.sin(x / 2 + np.pi / 2)
        return 2 * t / (1 + t * t), (1 - t * t) / (1 + t * t)

    assert "cos" not in ops_after(ops.sin(X), ops.cos(X), rules=from_tangent)
    assert ops_after(ops.sin(X), ops.cos(Y), rules=from_tangent) == ["sin", "cos"]


@elementwise
def bent(x, slope, *, knee=1.0):
    return op.where(op.less(x, knee), x, knee + (x - knee) * slope)


def test_a_users_op_has_a_reference_and_expands_to_ordinary_ops():
    node = bent(X, np.float32([0, 1, 2, 3]), knee=2.0)
    (result,) = reference.run(graph_of(node), [np.full((1, 4), 3, np.float32)])
    assert result.tolist() == [[2, 3, 4, 5]]
    assert op_names(graph_of(expanded(node))) == ["less", "sub", "mul", "add", "where"]


def test_a_users_op_is_a_pattern_too_both_as_itself_and_spelled_out():
    node = bent(X, Y, knee=2.0)
    assert captures(bent(x, y, knee=2.0), node)
    assert captures(bent.spelled_out(x, y, knee=2.0), expanded(node))
    assert not captures(bent.spelled_out(x, y), expanded(node))


def hosted(x, result=None, **attrs):
    call = FakeHost("lib.scaled", lambda x, by: x * np.float32(by), **attrs)
    return ops.host_results(call, [x], [result or x.type], "custom")[0]


@rule(host("lib::scaled", x).named("result"))
def teach(x, result):
    return x * host_attrs(result)["by"]


def test_a_host_op_is_matched_by_name_and_its_arguments_are_read():
    assert ops_after(hosted(X, by=3), rules=teach) == ["mul"]
    assert captures(host("lib.scaled", x, by=3), hosted(X, by=3))
    assert not captures(host("lib.scaled", x, by=2), hosted(X, by=3))
    assert not captures(host("lib.other", x), hosted(X, by=3))


def test_sizes_that_only_the_host_op_knew_become_the_replacements():
    unknown = hosted(X, TensorType(X.dtype, (symbol("found"), 4)), by=3)
    flat = ops.reshape(linear(unknown) + X, shape=(symbol("found") * 4,))
    result = rewrite(graph_of(flat), teach + DEFAULT).graph
    assert "found" not in str(result)
    assert ops_after(flat, rules=teach + DEFAULT) == ["linear", "add", "reshape"]


def test_a_host_op_with_a_result_that_is_read_elsewhere_stays():
    call = FakeHost("lib.pair", lambda x: (x + 1, x - 1))
    up, down = ops.host_results(call, [X], [X.type, X.type])
    one = rule(host("lib.pair", x), name="one")(lambda x: x + 1)
    both = rule(host("lib.pair", x), host("lib.pair", x, result=1))(lambda x: (x + 1, x - 1))
    assert ops_after(up, down, rules=one) == ["host", "item", "item"]
    assert ops_after(up, down, rules=both) == ["add", "sub"]


def test_a_replacement_may_be_an_array():
    zeros = rule(x - x)(lambda x: np.zeros(x.shape))
    z = given(2, 2)
    assert op_names(rewrite(Graph((z,), (z - z,)), zeros).graph) == []


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: op.conv2d, "no op 'conv2d'. Did you mean 'conv'"),
        (lambda: op.conv(x), r"op.conv\(x, weight, bias, \*, stride.*missing.*'weight'"),
        (lambda: op.relu(x, y), "too many"),
        (lambda: op.conv(..., strides=(1, 1)), "unexpected keyword argument 'strides'"),
        (lambda: op.add(x, constant(1.0)), "cannot hold a Node"),
        (lambda: normal(3) * x, "cannot hold a ndarray"),
        (lambda: x.optional(), "only an op with an operand"),
        (lambda: rule(lambda x: x), "@rule needs a pattern"),
        (lambda: rule(x)(lambda x: x), "not a bare hole"),
        (lambda: rule(op.relu(x))(lambda z: z), "takes 'z'.*it captures: x"),
        (lambda: rule(op.relu(x), op.relu(y))(lambda: 0), "share no value"),
        (lambda: rule(op.relu(x).named("x"))(lambda x: x), "'x' is given to two different"),
        (lambda: rule(sum(op.relu(x) | op.exp(x) for _ in range(11)))(print), "over 1024 ways"),
        (lambda: elementwise(lambda x: np.sin(x)), "such as op.sin"),
        (lambda: elementwise(lambda x: op.softmax(x, axis=0)), "uses softmax"),
        (lambda: elementwise(lambda x: op.less(x, 0)), "gives bool"),
        (lambda: elementwise(lambda x: x if x > 0 else -x), "op.where"),
        (lambda: bent(X, 1.0, knee=normal(4)), "make it an operand"),
        (lambda: elementwise(ops.relu.expand), "already has an op 'relu'"),
    ],
)
def test_a_mistake_is_refused_where_it_is_written(mistake, message):
    with pytest.raises(GraphqError, match=message):
        mistake()
