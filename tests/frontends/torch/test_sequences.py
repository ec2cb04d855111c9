"""Recurrent layers, packed sequences and embedding bags."""

import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

import graphq
from graphq import GraphqError, QConfig
from tests.support.paddle_models import predict, predictor
from tests.support.torch_models import Net, assert_near, assert_same


def sequences(batch, length, features=6):
    """With lengths in no order, none of which is the whole."""
    return torch.randn(batch, length, features), torch.randint(1, length, (batch,))


def rows(model):
    return [(x.op, x.precision) for x in graphq.report(model).layers]


LAYERS = {
    "projected LSTM": lambda: nn.LSTM(6, 9, 2, bias=False, bidirectional=True, proj_size=4),
    "GRU": lambda: nn.GRU(6, 9, 2, batch_first=True, dropout=0.5),
    "ReLU": lambda: nn.RNN(6, 9, nonlinearity="relu", bidirectional=True),
    "tanh": lambda: nn.RNN(6, 9),
}


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_a_layer_runs_in_int8_from_any_state_at_any_size(build, tmp_path):
    model = build().eval()

    @torch.no_grad()
    def batch(*sizes):
        state = model(x := torch.randn(*sizes, 6))[1]
        return x, tuple(20 * each for each in state) if isinstance(state, tuple) else 20 * state

    assert_same(model, graphq.fuse(model, batch(3, 4)), *batch(5, 1))
    quantized = graphq.quantize(model, batch(3, 4), calibration=[batch(9, 8)])
    report = graphq.report(quantized)
    assert (report.host_ops, report.int8_fraction) == ((), 1)
    assert "recurrent_int8" in {layer.kernel for layer in report.layers}
    assert_near(model, quantized, *(other := batch(21, 18)), decibels=28)
    graphq.save(quantized, tmp_path / "m.graphq")
    assert torch.equal(graphq.load(tmp_path / "m.graphq")(*other)[0], quantized(*other)[0])


def test_cells_and_a_sequence_with_no_batch_need_no_host_op():
    def forward(m, x):
        h, c = m.lstm(m.layer(x)[0])
        return m.relu(m.gru(h, c), h), m.tanh(m.lstm(h[0], (h[1], c[1]))[1])

    cells = {"lstm": nn.LSTMCell(6, 6), "gru": nn.GRUCell(6, 6, bias=False)}
    cells |= {kind: nn.RNNCell(6, 6, nonlinearity=kind) for kind in ("relu", "tanh")}
    model = Net(forward, layer=nn.LSTM(6, 6), **cells)
    fused = graphq.fuse(model, torch.randn(4, 6))
    assert not graphq.report(fused).host_ops
    assert_same(model, fused, torch.randn(7, 6))


def tagger(forward, **options):
    def packed(m, x, lengths):
        return forward(m, pack_padded_sequence(x, lengths, True, enforce_sorted=False))

    return Net(packed, rnn=nn.LSTM(6, 8, 2, bidirectional=True, **options), fc=nn.Linear(6, 6))


def padded(m, packed, **options):
    y, state = m.rnn(packed)
    return pad_packed_sequence(y, True, **options), state


PACKED = {
    "longest length": padded,
    "total length": lambda m, packed: padded(m, packed, padding_value=-2.0, total_length=12),
    "data": lambda m, x: m.rnn(PackedSequence(m.fc(x.data), *x[1:]))[0].data,
}


@pytest.mark.parametrize("forward", PACKED.values(), ids=PACKED)
def test_a_packed_sequence_runs_natively_at_any_lengths(forward):
    model = tagger(forward)
    assert_same(model, graphq.fuse(model, sequences(3, 5)), *sequences(4, 11))
    quantized = graphq.quantize(model, sequences(3, 5), calibration=[sequences(16, 9)])
    assert not graphq.report(quantized).host_ops
    x, lengths = sequences(5, 12)
    x[:, -1] = torch.nan
    assert_near(model, quantized, x, lengths, decibels=28)
    with pytest.raises(GraphqError, match="out of range"):
        quantized(x, lengths + 12)


@pytest.mark.parametrize("read", [torch.Tensor.tolist, lambda x: x.cpu().numpy()])
def test_lengths_may_be_handed_over_as_a_list(read):
    def forward(m, x, lengths):
        packed = pack_padded_sequence(x, read(lengths), True, enforce_sorted=False)
        return m.rnn(packed)[1]

    model = Net(forward, rnn=nn.GRU(6, 8))
    assert_same(model, graphq.fuse(model, sequences(3, 5)), *sequences(4, 11))


def test_a_layer_takes_a_sequence_that_was_packed_outside():
    def packed(*sizes):
        return (pack_padded_sequence(*sequences(*sizes), True, enforce_sorted=False),)

    model = nn.GRU(6, 8, bidirectional=True).eval()
    quantized = graphq.quantize(model, packed(3, 5), calibration=[packed(16, 9)])
    report = graphq.report(quantized)
    assert (report.host_ops, report.int8_fraction) == ((), 1)
    assert_near(model, quantized, *packed(4, 7), decibels=28)


def test_a_layer_obeys_its_settings():
    model, x = (
        Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(6, 8), fc=nn.Linear(8, 4)),
        torch.randn(9, 8, 6),
    )
    skipped = graphq.quantize(model, x, skip=["rnn"])
    assert rows(skipped) == [("linear", "float"), ("gru", "float"), ("linear", "int8")]
    assert graphq.report(skipped).int8_fraction == pytest.approx(32 / (32 + 24 * (6 + 8)))
    wide = graphq.quantize(model, x, qconfig={"rnn": QConfig(activation_bits=16, weight_bits=16)})
    assert rows(wide) == [("linear", "int16"), ("gru", "int16"), ("linear", "float")]
    assert_near(model, wide, x, decibels=60)


def test_a_layer_climbs_where_its_state_is_too_uneven_for_8_bits():
    rnn = nn.RNN(6, 16, nonlinearity="relu")
    with torch.no_grad():
        rnn.bias_hh_l0[0], rnn.weight_hh_l0[:, 0] = 500, 0
    model, x = Net(lambda m, x: m.rnn(x)[0][..., 1:], rnn=rnn), torch.randn(16, 10, 6)
    quantized = graphq.quantize(model, x, calibration=[x])
    layer = graphq.report(quantized).layers[1]
    assert (layer.activation_bits, layer.weight_bits) == (16, 8)
    assert "to reach" in layer.reason
    assert_near(model, quantized, torch.randn(30, 4, 6))


def test_a_quantized_layer_exports_as_onnx_s_own(tmp_path):
    model = Net(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(64, 64, 2, batch_first=True))
    x = torch.randn(8, 9, 64)
    graphq.export(
        graphq.quantize(model, x, qconfig=QConfig.portable()), path := tmp_path / "m.onnx"
    )
    assert path.stat().st_size < 0.4 * sum(p.nbytes for p in model.parameters())
    session = onnxruntime.InferenceSession(path)
    name = session.get_inputs()[0].name
    assert_near(model, lambda x: torch.tensor(session.run(None, {name: x.numpy()})[0]), x[:3, :5])


@pytest.mark.parametrize("name", ["m.onnx", "m.json", "m.pdmodel"])
def test_a_packed_sequence_exports(name, tmp_path):
    model, other = tagger(lambda m, packed: padded(m, packed)[0][0]), sequences(4, 9)
    graphq.export(graphq.fuse(model, sequences(3, 5)), path := tmp_path / name)
    arrays = [x.numpy() for x in other]
    if name.endswith("onnx"):
        session = onnxruntime.InferenceSession(path)
        [found] = session.run(
            None, dict(zip((x.name for x in session.get_inputs()), arrays, strict=True))
        )
    else:
        [found] = predict(predictor(path), *arrays)
    assert_same(model, lambda *_: torch.tensor(found), *other)


def test_training_leaves_a_layer_and_a_bag_in_float():
    layers = {"bag": nn.EmbeddingBag(20, 16), "rnn": nn.LSTM(16, 8), "fc": nn.Linear(8, 4)}
    model = Net(lambda m, ids: m.fc(m.rnn(m.bag(ids))[0]), **layers)
    trained = graphq.prepare_qat(model, ids := torch.randint(20, (9, 3))).train()
    trained(ids).sum().backward()
    assert trained.rnn.weight_hh_l0.grad.any()
    converted = graphq.convert(trained)
    assert [precision for _, precision in rows(converted)] == ["float"] * 3 + ["int8"]
    assert_near(trained.eval(), converted, ids, decibels=35)


BAGS = {
    "weighted sum": {"mode": "sum"},
    "mean to the last offset": {"mode": "mean", "include_last_offset": True},
    "padded mean": {"mode": "mean", "padding_idx": -1},
    "padded max": {"mode": "max", "padding_idx": 19},
}


@pytest.mark.parametrize("options", BAGS.values(), ids=BAGS)
def test_a_bag_has_an_int8_table(options):
    def bags(count, offsets):
        ids = torch.randint(20, (count,)).index_fill(0, torch.tensor([0, 1, 5]), 19)
        return ids, torch.tensor(offsets), *[torch.randn(count)] * (options["mode"] == "sum")

    model = nn.EmbeddingBag(20, 24, **options).eval()
    example, other = bags(9, [0, 4, 9]), bags(15, [0, 2, 2, 11, 15])
    assert_same(model, graphq.fuse(model, example), *other)
    quantized = graphq.quantize(model, example)
    assert (rows(quantized), graphq.report(quantized).host_ops) == ([("embedding", "int8")], ())
    assert_near(model, quantized, *other, decibels=35)
    with pytest.raises(GraphqError, match="offset"):
        quantized(*bags(15, [0, 9, 3, 15]))


def test_bags_of_one_length_may_be_of_any():
    model = nn.EmbeddingBag(20, 24, padding_idx=0).eval()
    quantized = graphq.quantize(model, torch.randint(20, (1, 4), dtype=torch.int32))
    assert_near(model, quantized, torch.randint(20, (5, 9), dtype=torch.int32), decibels=35)
