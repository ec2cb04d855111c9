"""The forms of recurrent op that a runtime has no plain layer for."""

import numpy as np
import onnxruntime
import pytest

import graphq
from graphq import GraphqError
from graphq.ir import Graph, ops, reference
from tests.store.samples import H, N, W, given, inputs_for, model_of, recurrent
from tests.support.paddle_models import predict, predictor


def in_reverse(cell, has_product=True):
    layer = recurrent(x := given("x", N, 4, H, W), cell, "reverse")
    if not has_product:
        steps = ops.sliced(layer.inputs[0].inputs[0], 2, 0, 3)
        layer = layer.with_inputs(steps, *layer.inputs[1:])
    graph = Graph((x,), (layer,))
    return graph, inputs_for(graph, n=3)


@pytest.mark.parametrize(("cell", "has_product"), [("gru_reset_first", True), ("tanh", False)])
def test_onnx_holds_any_cell_in_reverse(cell, has_product, tmp_path):
    graph, arrays = in_reverse(cell, has_product)
    graphq.export(model_of(graph), path := tmp_path / "m.onnx")
    [found] = onnxruntime.InferenceSession(path).run(None, {"x": arrays[0]})
    np.testing.assert_allclose(found, reference.run(graph, arrays)[0], atol=1e-5)


def test_paddle_holds_a_layer_in_reverse_but_no_gru_that_resets_first(tmp_path):
    graph, arrays = in_reverse("lstm")
    graphq.export(model_of(graph), path := tmp_path / "m.json")
    [found] = predict(predictor(path), *arrays)
    np.testing.assert_allclose(found, reference.run(graph, arrays)[0], atol=1e-5)
    with pytest.raises(GraphqError, match="resets before"):
        graphq.export(model_of(in_reverse("gru_reset_first")[0]), tmp_path / "other.json")
