"""Widths that are set by hand: what each layer reads, and what that does to the answer."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from graphq import GraphqError, QConfig
from graphq.ir import encodings, ops
from graphq.quant.config_file import read_qconfig
from tests.quant.helpers import batches, in_one_step, nodes, sqnr

NARROW = QConfig(activation_bits=8, weight_bits=8)
WIDE = QConfig(activation_bits=16, weight_bits=16)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.head = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.pool = nn.AvgPool2d(2)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head(self.pool(x + self.branch(x)))


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return self.narrow(x), self.wide(x)


def widths(quantized):
    products = (node for op in ops.WEIGHT_OPS for node in nodes(quantized, op))
    return {node.layer: tuple(each.bits for each in encodings(node)) for node in products}


def mixed_layers():
    layers = OrderedDict(
        dense=nn.Conv2d(8, 8, 3),
        depthwise=nn.Conv2d(8, 8, 3, groups=8),
        up=nn.ConvTranspose2d(8, 8, 2, 2),
        norm=nn.LayerNorm(16),
        rows=nn.Linear(16, 16),
    )
    return nn.Sequential(layers).eval()


@pytest.mark.parametrize("field", ["activation_bits", "weight_bits"])
@pytest.mark.parametrize("value", [2, 32, "16", 16.0, True])
def test_other_widths_are_refused(field, value):
    with pytest.raises(GraphqError, match=f"{field} cannot be .* 8, 16"):
        QConfig(**{field: value})


def test_a_file_sets_widths(tmp_path):
    (tmp_path / "layers.toml").write_text("[head]\nactivation_bits = 16\nweight_bits = 16")
    assert read_qconfig(tmp_path / "layers.toml") == {"head": WIDE}


@pytest.mark.parametrize(
    ("activation", "weight", "settings", "least_db"),
    [
        (16, 8, {}, 38),
        (8, 16, {}, 30),
        (16, 16, {}, 65),
        (16, 16, {"activation_granularity": "tensor", "activation_symmetric": True}, 65),
        (16, 16, {"weight_symmetric": False, "weight_observer": "mse"}, 65),
    ],
)
def test_each_operand_has_its_own_width(activation, weight, settings, least_db):
    model, data = mixed_layers(), batches(4, 8, 12, 12)
    config = QConfig(activation_bits=activation, weight_bits=weight, **settings)
    quantized = in_one_step(model, data, qconfig=config)
    assert list(widths(quantized).values()) == [(activation, weight)] * 4
    assert sqnr(model, quantized, torch.randn(4, 8, 12, 12)) > least_db


def test_a_wide_range_holds_more_than_calibration_saw():
    model, data = Residual().eval(), batches(4, 8, 12, 12)
    assert sqnr(model, in_one_step(model, data, qconfig=WIDE), 3 * data[0]) > 65


def test_readers_of_one_tensor_keep_their_widths():
    model, data = Fork().eval(), batches(4, 8, 12, 12)
    quantized = in_one_step(model, data, qconfig={"narrow": NARROW, "wide": WIDE})
    assert widths(quantized) == {"narrow": (8, 8), "wide": (16, 16)}
    assert sqnr(lambda x: model(x)[1], lambda x: quantized(x)[1], data[0]) > 70


def test_maps_on_the_way_to_a_wide_layer_are_stored_wide():
    model, data = Residual().eval(), batches(4, 8, 12, 12)
    quantized = in_one_step(model, data, qconfig={"": NARROW, "head": WIDE})
    assert widths(quantized) == {"stem": (8, 8), "branch": (8, 8), "head": (16, 16)}
    readers = [*nodes(quantized, ops.add), *nodes(quantized, ops.avg_pool)]
    stored = [x.inputs[0].dtype for node in readers for x in node.inputs if x.op is ops.dequantize]
    assert stored == [np.uint16, np.uint16]


def test_a_table_has_the_width_of_weights():
    model = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 16)).eval()
    data = list(torch.randint(32, (8, 4, 6)))
    quantized = in_one_step(model, data, qconfig=WIDE)
    assert np.int16 in [node.dtype for node in nodes(quantized, ops.take)]
    assert sqnr(model, quantized, data[0]) > 70
