import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import graphq
from graphq.cli.facts import report_facts
from graphq.ir import Graph, Origin, ops
from graphq.notes import LayerNote, Notes, outline
from graphq.report.gather import describe
from tests.store.samples import (
    CASES,
    NOTES,
    N,
    floats,
    given,
    linear,
    model_of,
    rounded,
    sixteen_bits,
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.mix, self.head = nn.Conv2d(8, 8, 1), nn.Linear(8, 5)

    def forward(self, x):
        x = self.mix(self.mix(self.norm(self.conv(x)).relu()).relu())
        return torch.cummax(self.head(x.mean((2, 3))), 1).values


@pytest.fixture(scope="module")
def made():
    torch.manual_seed(0)
    model, x = Net().eval(), torch.randn(2, 3, 6, 6)
    return model, x, graphq.quantize(model, x, calibration=[x], skip=["head"])


def test_each_call_of_a_layer_has_a_row_under_the_users_name(made):
    report = graphq.report(made[2])
    rows = [(layer.name, layer.op, layer.precision) for layer in report.layers]
    int8 = [(name, "conv", "int8") for name in ("conv", "mix", "mix")]
    assert rows == [*int8, ("head", "linear", "float")]
    assert "skip" in report.layers[3].reason
    assert "norm" in report.layers[0].fused
    assert ["cummax" in name for name in report.host_ops] == [True]


def test_the_int8_fraction_counts_multiply_adds(made):
    convolutions, head = 2 * 16 * 8 * (27 + 8 + 8), 2 * 8 * 5
    assert graphq.report(made[2]).int8_fraction == convolutions / (convolutions + head)


def test_layers_have_their_kernel_time_and_error(made):
    report = graphq.report(made[2])
    assert all(layer.kernel and layer.seconds > 0 for layer in report.layers)
    assert "relu" in report.layers[0].fused
    assert report.seconds >= sum(layer.seconds for layer in report.layers)
    for layer in report.layers[:3]:
        assert 20 < layer.accumulated_db < layer.alone_db + 3 < 80
        assert 0 <= layer.clipped < 0.05


def test_a_loaded_model_reports_what_the_original_did(made, tmp_path):
    graphq.save(made[2], tmp_path / "m.graphq")
    before, after = (
        [dataclasses.replace(layer, seconds=None) for layer in graphq.report(model).layers]
        for model in (made[2], graphq.load(tmp_path / "m.graphq"))
    )
    assert after == before


def test_a_fused_model_reports_its_rules_and_no_int8(made):
    report = graphq.report(graphq.fuse(*made[:2]))
    assert any("batch_norm" in name for name in report.rules)
    assert report.int8_fraction == 0


def test_a_float_model_is_refused_by_name(made):
    with pytest.raises(graphq.GraphqError, match="Cannot report on a Net"):
        graphq.report(made[0])


def test_merged_layers_each_have_a_row_and_share_the_work():
    x = given("x", N, 4)
    graph = Graph((x,), (linear(rounded(x), 5).at(Origin("q", ("k", "v"))),))
    notes = Notes((LayerNote("q", "", merged=("k", "v")),), shapes=((1, 4),))
    layers = graphq.report(model_of(graph, notes)).layers
    assert [(x.name, x.multiply_adds) for x in layers] == [("q", 7), ("k", 7), ("v", 6)]
    assert layers[1].fused == ("q", "v")


def test_the_text_has_a_line_for_each_layer_and_the_totals():
    lines = str(graphq.report(model_of(CASES["cnn"], NOTES))).splitlines()
    assert [line.split()[:2] for line in lines[:3]] == [
        ["layer", "precision"],
        ["stem", "int8"],
        ["block.depthwise", "int8"],
    ]
    assert {"41.5", "0.20%"} <= set(lines[1].split())
    assert any(line.startswith("4 of 4 layers and 100% of multiply-adds") for line in lines)
    assert lines[-1] == "One example was seen."


def test_a_layers_name_cannot_steer_a_terminal():
    x = given("x", N, 4)
    graph = Graph((x,), (linear(rounded(x), 5).named("a\x1b[2J\nb"),))
    assert str(graphq.report(model_of(graph))).splitlines()[1].startswith(r"a\x1b[2J\nb ")


def test_an_outline_reads_the_same_and_holds_no_weights():
    x = given("x", N, 40)
    graph = Graph((x,), (ops.linear(x, floats(50, 40), floats(50)),))
    hollow = outline(graph)
    assert str(hollow) == str(graph)
    assert not any(np.any(node.value.strides) for node in hollow.nodes if node.is_const)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.own = nn.Conv2d(3, 4, 3), nn.Parameter(torch.ones(4, 1, 1))

    def forward(self, x):
        y = self.first(x) * self.own
        return y if y.numpy(force=True).sum() > 0 else -y


def test_a_model_quantized_in_parts_reports_what_was_left_too():
    report = graphq.report(graphq.quantize(Branching(), torch.randn(2, 3, 5, 5)))
    assert [(x.name, x.precision) for x in report.layers] == [("first", "int8"), ("", "float")]
    assert 0.99 < report.int8_fraction < 1


def test_every_form_of_the_report_shows_the_widths():
    report = describe(sixteen_bits())
    layers = report_facts(report)["layers"]
    rows = [(x["precision"], x["weight_bits"], x["activation_bits"]) for x in layers]
    assert rows == [("int16", 8, 16), ("int16", 16, 16), ("int16", 16, 8)]
    assert report.int8_fraction == 1
    for shown in (str(report), report._repr_html_()):
        assert all(words in shown for words in ("W8A16", "W16A16", "W16A8", "in int8 or int16"))
