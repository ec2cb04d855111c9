import numpy as np
import pytest

from graphq.ir import ops, reference
from graphq.patterns import DEFAULT
from graphq.rewrite import rewrite
from tests.support.kernels import TARGETS, assert_agrees, run_guarded
from tests.support.random_graphs import random_graph


@pytest.mark.parametrize("case", range(12))
def test_rules_keep_the_numbers_and_kernels_match_the_reference(draft, case):
    graph = random_graph(draft)
    fused = rewrite(graph, DEFAULT).graph
    results = zip(*(reference.run(g, draft.arrays) for g in (fused, graph)), strict=True)
    for result, expected in results:
        np.testing.assert_allclose(result, expected, 1e-3, 1e-4 * np.abs(expected).max())
    target = draft.choose(*TARGETS.values())
    assert_agrees(draft.choose(graph, fused), draft.arrays, target, tolerance=1e-4)


@pytest.mark.parametrize("case", range(12))
def test_kernels_match_the_quantized_reference(draft, case):
    """A value that rounds the other way moves all that follows, so floats are held to a ratio."""

    def quantized(old, node):
        if node.op not in ops.WEIGHT_OPS:
            return node
        x, weight, bias = node.inputs
        scale, zero = draft.parameters()
        x = ops.dequantize(ops.quantize(x, scale, zero), scale, zero)
        axis = int(node.op is ops.conv_transpose)
        return node.with_inputs(x, draft.int8_weight(weight.shape, axis), bias)

    graph = random_graph(draft).rebuild(quantized)
    results = run_guarded(graph, draft.arrays, draft.choose(*TARGETS.values()))
    for result, expected in zip(results, reference.run(graph, draft.arrays), strict=True):
        assert np.square(result - expected).sum() <= 1e-4 * np.square(expected).sum()
