import numpy as np
import pytest

from graphq import GraphqError
from graphq.frontends.programs import TracedProgram
from graphq.ir import FLOAT, Graph, TensorType, ops, symbol


@pytest.fixture
def traced():
    a, b = (ops.input_(name=name, type=TensorType(FLOAT, (symbol("n"),))) for name in "ab")
    return TracedProgram(Graph((a, b), (a - b,)))


def test_inputs_go_by_position_or_name_and_one_output_is_bare(traced):
    model = traced.emit(traced.graph)
    a, b = np.float32([3, 4]), np.float64([1, 1])
    for result in (model(a, b), model(b=b, a=a)):
        assert result.dtype == np.float32
        assert result.tolist() == [2, 3]


def test_labels_are_dropped_from_a_batch(traced):
    a, b = np.float32([3]), np.float32([1])
    for batch in ([a, b, "label"], {"b": b, "label": 0, "a": a}, ({"a": a, "b": b}, 0)):
        assert [x.item() for x in traced.arrays(batch)] == [3, 1]


def test_a_missing_input_or_one_that_is_no_array_is_named(traced):
    with pytest.raises(GraphqError, match=r"takes \(a, b\)"):
        traced.arrays({"a": np.float32([3])})
    with pytest.raises(GraphqError, match="is a str"):
        traced.emit(traced.graph)("3", np.float32([1]))
