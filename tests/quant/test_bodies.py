"""Calibration and the climb, for layers in a loop."""

import numpy as np
import torch
from torch import nn

import graphq
from graphq.ir import Graph, ops
from graphq.quant.calibration.calibrator import Calibrator
from graphq.quant.calibration.passes import Passes
from graphq.quant.calibration.statistics import as_rows
from tests.quant.helpers import batches, sqnr
from tests.store.samples import floats
from tests.support.flows import STEPS, X, counted, layer


def test_a_range_covers_every_pass():
    outputs = counted([X, X], lambda h, total: ([h * 2, total + layer(h)], []))
    calibrator = Calibrator(
        Graph((X, STEPS), tuple(outputs)), dict.fromkeys(("", "fc"), graphq.QConfig())
    )
    for steps in (0, 5):
        calibrator([x := abs(floats(3, 8)), np.array(steps)])
    [site], [seen] = calibrator.placement.sites, calibrator.statistics
    assert site.tensor.op is ops.carried
    assert seen.count == 15
    np.testing.assert_array_equal(seen.high, 16 * x.max(0))


def test_a_long_loop_is_thinned_but_keeps_its_extremes():
    passes, every = Passes(axis=1), floats(70, 1, 16, 8192)
    for values in every:
        passes.add(values)
    rows = as_rows(passes.joined(), 1)
    assert every.size / 16 < rows.size < every.size / 4
    np.testing.assert_array_equal(rows.max(0), every.max((0, 1, 3)))
    np.testing.assert_array_equal(rows.min(0), every.min((0, 1, 3)))


class Repeated(nn.Linear):
    def forward(self, x):
        def body(count, h):
            return count + 1, torch.sin(3 * nn.functional.linear(h, self.weight, self.bias))

        return torch.while_loop(lambda count, h: count < 3, body, (torch.tensor(0), x))[1]


def test_a_layer_in_a_loop_climbs():
    torch.manual_seed(0)
    model, data = Repeated(32, 32), batches(8, 32, count=12)
    quantized = graphq.quantize(model, data[0], calibration=data, min_sqnr=55)
    assert [row.precision for row in graphq.report(quantized).layers] == ["int16"]
    assert sqnr(model, quantized, batches(8, 32, seed=1)[0]) > 50
