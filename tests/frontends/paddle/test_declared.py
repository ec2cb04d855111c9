"""A size that a saved program declares is enforced only where its ops need it."""

import pytest
from paddle import nn

import graphq
from tests.support.legacy_programs import op, plain_predictor, write
from tests.support.paddle_models import (
    answers,
    assert_same,
    op_names,
    predict,
    predictor,
    randn,
    saved,
    settle,
)

FORMATS = pytest.mark.parametrize("legacy", [False, True])


@FORMATS
@pytest.mark.parametrize("middle", [nn.ReLU, nn.ThresholdedReLU, lambda: nn.Maxout(2)])
def test_other_sizes_are_taken(tmp_path, legacy, middle):
    model = settle(nn.Sequential(nn.Conv2D(3, 4, 3), middle(), nn.MaxPool2D(2)))
    path, other = saved(model, tmp_path / "m", [1, 3, 8, 10], legacy), randn(2, 3, 13, 6)
    graphq.export(fused := graphq.fuse(path, None), target := tmp_path / "new" / path.name)

    assert_same([fused(other)], answers(model, other))
    assert_same(predict(predictor(target), other), answers(model, other))
    with pytest.raises(graphq.GraphqError, match="must be 3"):
        fused(randn(1, 4, 8, 10))


@FORMATS
def test_a_size_that_a_layer_needs_stays_a_number(tmp_path, legacy):
    model = settle(nn.Sequential(nn.Conv2D(3, 4, 3), nn.Flatten(), nn.Linear(4 * 6 * 8, 2)))
    graph = graphq.trace(saved(model, tmp_path / "m", [2, 3, 8, 10], legacy), None)
    assert str(graph.inputs[0].type) == "float32[batch, 3, 8, 10]"


def test_a_size_stays_if_freeing_it_would_cost_a_host_op(tmp_path):
    path = write(tmp_path / "m.pdmodel", x := randn(2, 1, 5), [op("squeeze2", X="x")])
    graph = graphq.trace(path, None)
    assert (graph.inputs[0].shape, op_names(graph)) == (x.shape, ["reshape"])


@pytest.mark.parametrize("kind", ["max", "avg"])
def test_an_axis_shorter_than_the_window_is_one_window(tmp_path, kind):
    pool = op("pool2d", X="x", pooling_type=kind, ksize=[2, 2], strides=[2, 2])
    path = write(tmp_path / "m.pdmodel", x := randn(2, 3, 1, 6), [pool])
    fused = graphq.fuse(path, other := randn(1, 3, 5, 4))

    assert "host" not in op_names(graphq.trace(path, other))
    for each in (x, other):
        assert_same([fused(each)], predict(plain_predictor(path), each))
