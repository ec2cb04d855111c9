"""fuse(layers=...) on a Layer."""

import pytest
from paddle import nn

import graphq
from tests.support.paddle_models import Net, answers, assert_same, randn

X = randn(2, 4, 6, 6)


def block(function, conv=None, bn=None):
    return Net(
        function, conv=conv or nn.Conv2D(4, 4, 1), bn=bn or nn.BatchNorm2D(4), relu=nn.ReLU()
    )


def chain(m, x):
    return m.bn(m.conv(x))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: (nn.Conv2D(4, 6, 3, bias_attr=False), nn.BatchNorm2D(6)), X.shape),
        (lambda: (nn.Conv2DTranspose(4, 6, 3, groups=2), nn.BatchNorm(6)), X.shape),
        (lambda: (nn.Conv1D(4, 6, 3), nn.BatchNorm1D(6, weight_attr=False)), (2, 4, 6)),
        (lambda: (nn.Linear(4, 6), nn.BatchNorm1D(6)), (2, 4)),
        (
            lambda: (nn.Conv2D(4, 6, 1, data_format="NHWC"), nn.BatchNorm2D(6, data_format="NHWC")),
            (2, 5, 5, 4),
        ),
    ],
)
def test_the_result_is_a_copy_of_the_users_class_with_an_identity(build, shape):
    model, x = block(chain, *build()), randn(*shape)
    fused = graphq.fuse(model, x, layers=[["conv", "bn"]])

    assert type(fused) is Net
    assert isinstance(fused.bn, nn.Identity)
    assert not isinstance(model.bn, nn.Identity)
    assert_same(answers(fused, x), answers(model, x))


def test_a_reused_relu_and_the_outer_hooks_survive_in_place():
    model = block(lambda m, x: m.relu(m.relu(chain(m, x)) + x))
    model.conv.register_forward_pre_hook(lambda layer, inputs: inputs[0] + 1)
    model.bn.register_forward_post_hook(lambda layer, inputs, y: y * 3)
    expected = answers(model, X)

    assert graphq.fuse(model, X, layers=["conv", "bn", "relu"], inplace=True) is model
    assert isinstance(model.bn, nn.Identity)
    assert_same(answers(model, X), expected)


@pytest.mark.parametrize(
    ("function", "group", "reason"),
    [
        (lambda m, x: m.bn(m.relu(m.conv(x))), ["conv", "bn"], "not adjacent"),
        (lambda m, x: m.bn(y := m.conv(x)) + y, ["conv", "bn"], "also used without bn"),
        (lambda m, x: m.bn(chain(m, x)), ["conv", "bn"], "also called on something other"),
        (lambda m, x: chain(m, x) * m.conv.weight.sum(), ["conv", "bn"], "reads their parameters"),
        (chain, ["bn", "conv"], "in that order"),
        (chain, ["conv1", "bn"], "did you mean 'conv'"),
    ],
)
def test_an_unsafe_group_is_refused_with_the_reason(function, group, reason):
    model = block(function)
    expected = answers(model, X)

    with pytest.raises(graphq.GraphqError, match=reason):
        graphq.fuse(model, X, layers=[group], inplace=True)
    assert_same(answers(model, X), expected, 0)
