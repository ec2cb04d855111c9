"""A layer in a branch is guarded, but only for the inputs that go its way."""

import numpy as np
import pytest

from graphq.check.fidelity import decibels
from graphq.ir import Graph, ops, reference
from graphq.ir.flow import branch_results
from graphq.model import Compiled
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.config import QConfig
from graphq.quant.conversion import Conversion
from graphq.quant.guard.assembly import guard_of
from tests.store.samples import floats, fresh_sizes
from tests.support.flows import X, layer


@pytest.mark.parametrize("way", [0, 1])
def test_a_branch_that_does_not_run_gives_no_verdict(way, warnings):
    is_high = ops.reshaped(ops.less(0.0, ops.reduce_sum(X, axes=(0, 1))), ())
    ways = [[ops.captured(X, depth=0, body=body) * 2] for body in range(2)]
    ways[way] = [layer(ways[way][0])]
    graph = Graph((X,), tuple(branch_results(is_high, *ways, 0, fresh_sizes())))
    x = abs(floats(64, 8)) * (-1) ** way
    calibrator = Calibrator(graph, dict.fromkeys(["", "fc"], QConfig.portable()))
    calibrator([x])
    conversion = Conversion(calibrator)
    converted = conversion.after({})
    model = Compiled(converted.graph, range_guard=guard_of(conversion, converted))
    np.testing.assert_array_equal(model([-100 * x])[0], -200 * x)
    assert not warnings()
    assert decibels(reference.run(graph, [100 * x]), model([100 * x])) > 35
    assert warnings()
