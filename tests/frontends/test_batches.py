"""Every source of models tells a batch's inputs from its labels by one rule."""

import numpy as np
import paddle
import pytest
import torch

from graphq import GraphqError, frontend
from graphq.frontends.programs import TracedProgram

A, B, LABELS = np.float32([[3, 4]]), np.float32([[1, 2]]), np.int64([7])


def subtracting(base):
    return type("Subtract", (base,), {"forward": lambda self, a, b: a - b})()


@pytest.fixture(scope="module", params=["torch", "paddle", "program"])
def traced(request):
    base = torch.nn.Module if request.param == "torch" else paddle.nn.Layer
    found = frontend.trace(subtracting(base), {"a": A, "b": B})
    return TracedProgram(found.graph) if request.param == "program" else found


@pytest.mark.parametrize(
    "batch",
    [
        (A, B),
        [A, B, LABELS],
        ((A, B), LABELS),
        {"b": B, "label": LABELS, "a": A},
        ({"b": B, "a": A}, LABELS),
    ],
)
def test_labels_are_dropped(traced, batch):
    np.testing.assert_array_equal(traced.arrays(batch), [A, B])


@pytest.mark.parametrize("batch", [A, (A,), {"a": A, "label": LABELS}])
def test_a_missing_input_is_named(traced, batch):
    with pytest.raises(GraphqError, match="'b' is missing"):
        traced.arrays(batch)
