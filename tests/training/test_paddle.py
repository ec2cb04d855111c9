import copy

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn

import graphq
from graphq import GraphqError, QConfig
from tests.support.paddle_models import Net, answers, randn, settle, sqnr
from tests.support.qat import assert_wins_back_half, placement, precisions, weight_scales, widths

IMAGE = (8, 3, 8, 8)

pytestmark = pytest.mark.filterwarnings("ignore:When training")


def train(model, x, steps=3):
    optimizer = paddle.optimizer.Adam(1e-3, parameters=model.parameters())
    model.train()
    for _ in range(steps):
        (model(paddle.to_tensor(x)) - 1).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
    model.eval()
    return model


def deployed(model, x, decibels=45, **settings):
    """Trains and converts. Rounding alone leaves about 40 dB, so more shows that it is the same."""
    trained = train(graphq.prepare_qat(model, paddle.to_tensor(x), **settings), x)
    converted = graphq.convert(trained)
    assert sqnr(answers(converted, x), answers(trained, x)) > decibels
    return converted


def small():
    layers = nn.Conv2D(3, 6, 3), nn.BatchNorm2D(6), nn.ReLU(), nn.Flatten(), nn.Linear(216, 5)
    return settle(nn.Sequential(*layers))


def residual(data_format="NCHW"):
    def forward(m, x):
        x = F.relu(m.bn(m.a(x)))
        x = F.relu(x + m.b(x))
        return m.e(F.relu(m.c(x) + m.d(x)))

    sizes = {"a": (3, 4, 3), "b": (4, 4, 1), "c": (4, 6, 1), "d": (4, 6, 1), "e": (6, 2, 1)}
    convs = {name: nn.Conv2D(*size, data_format=data_format) for name, size in sizes.items()}
    return Net(forward, bn=nn.BatchNorm2D(4, data_format=data_format), **convs)


@pytest.mark.parametrize(("data_format", "shape"), [("NCHW", IMAGE), ("NHWC", (8, 6, 6, 3))])
def test_tensors_are_quantized_where_quantize_puts_them(data_format, shape):
    model, x = residual(data_format), randn(*shape)
    assert placement(deployed(model, x)) == placement(graphq.quantize(model, x, calibration=[x]))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2D(4, 6, 3, padding=1, padding_mode="reflect", groups=2), (4, 4, 6, 6)),
        (lambda: nn.Conv2D(4, 4, 3, padding=2, padding_mode="circular", groups=4), (4, 4, 6, 6)),
        (
            lambda: nn.Conv2D(4, 6, 3, padding=1, padding_mode="replicate", data_format="NHWC"),
            (4, 6, 6, 4),
        ),
        (lambda: nn.Conv1D(4, 6, 2, padding="same", data_format="NLC"), (4, 9, 4)),
        (lambda: nn.Conv3D(2, 6, 2, bias_attr=False), (4, 2, 4, 4, 4)),
        (lambda: nn.Conv2DTranspose(4, 6, 3, 2, 1, 1, groups=2), (4, 4, 5, 5)),
        (lambda: nn.Conv2DTranspose(4, 4, 2, 2, data_format="NHWC"), (4, 5, 5, 4)),
        (lambda: nn.Conv1DTranspose(4, 6, 3, 2), (4, 4, 5)),
        (lambda: nn.utils.weight_norm(nn.Conv2D(4, 6, 3)), (4, 4, 6, 6)),
        (lambda: nn.Linear(7, 6), (4, 5, 7)),
    ],
)
def test_every_kind_of_layer_converts_to_what_was_trained(layer, shape):
    model, x = settle(layer()), randn(*shape)
    prepared = graphq.prepare_qat(model, x)
    for _ in range(2):
        assert 30 < sqnr(answers(prepared, x), answers(model, x)) < 60
    assert graphq.report(deployed(model, x, decibels=60)).int8_fraction == 1


@pytest.mark.parametrize("learn_scales", [False, True])
@pytest.mark.parametrize(
    "qconfig",
    [
        QConfig.portable(weight_granularity="tensor", activation_symmetric=True),
        QConfig(weight_symmetric=False, activation_observer="minmax"),
        QConfig(activation_granularity="row", weight_granularity="tensor"),
    ],
)
def test_settings_are_trained_as_they_are_deployed(qconfig, learn_scales):
    model = small()
    model[1].weight.set_value(np.array([1, -4, 0.2, 0, 1, 2], np.float32))
    converted = deployed(model, randn(*IMAGE), 55, qconfig=qconfig, learn_scales=learn_scales)
    whole = qconfig.weight_granularity == "tensor"
    assert [scale.size for scale in weight_scales(converted)] == ([1, 1] if whole else [6, 5])
    assert "batch_norm" not in dict(placement(converted))


def test_a_transformer_has_its_projections_merged_and_its_table_in_int8():
    model = settle(nn.Sequential(nn.Embedding(20, 16), nn.TransformerEncoderLayer(16, 2, 32)))
    converted = deployed(model, np.random.default_rng(0).integers(20, size=(4, 6)))
    assert set(precisions(converted).values()) == {"int8"}
    assert [op for op, _ in placement(converted)].count("linear") == 4


def test_the_result_of_marked_arithmetic_is_quantized():
    model = Net(lambda m, x: m.add(m.fc(x), x), fc=nn.Linear(6, 6), add=nn.quant.add())
    x = randn(300, 6)
    assert len(np.unique(answers(deployed(model, x, 55), x))) <= 256


def test_a_weight_that_cannot_be_simulated_stays_in_float_with_a_warning(caplog):
    model = Net(lambda m, x: m.fc(x) @ m.fc.weight, fc=nn.Linear(6, 6))
    assert precisions(deployed(model, randn(16, 6))) == {"fc": "int8", "": "float"}
    assert "stay in float" in caplog.text


def test_gradients_reach_every_weight_and_learned_scale():
    model, x = nn.Linear(6, 4), paddle.to_tensor(randn(32, 6), stop_gradient=False)
    prepared = graphq.prepare_qat(model, x, learn_scales=True)
    prepared(x).sum().backward()
    for found, exact in [(x.grad, model.weight.sum(1)), (prepared.weight.grad.T, x.sum(0))]:
        assert sqnr(found, exact.expand_as(found)) > 30
    assert prepared.qat_input_log_scale.grad.abs().min() > 0
    assert prepared.qat_weight_log_scale.grad.abs().min() > 0


@pytest.mark.parametrize("norm", [nn.BatchNorm2D, nn.BatchNorm])
def test_freezing_holds_through_train_and_can_be_undone(norm):
    model, x = nn.Sequential(nn.Conv2D(3, 4, 3), norm(4)), randn(*IMAGE)
    prepared = train(graphq.prepare_qat(model, x), x)

    def changed(seed):
        before = {name: value.numpy() for name, value in prepared.state_dict().items()}
        after = train(prepared, randn(*IMAGE, seed=seed), steps=1).state_dict()
        watched = "0.weight", "1.weight", "1._mean", "0.qat_input_range"
        return [not np.array_equal(before[name], after[name]) for name in watched]

    graphq.freeze(prepared)
    assert changed(1) == [True, True, False, False]
    graphq.freeze(prepared, ranges=False, batch_norm=False)
    assert changed(2) == [True, True, True, True]


def test_the_result_is_the_users_class_with_its_modes_and_dropout():
    model, x = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 2)), randn(8, 6)
    before = model[0].weight.numpy()
    prepared = graphq.prepare_qat(model, x)
    assert (type(prepared), len(prepared), prepared.training) == (nn.Sequential, 3, True)
    assert sqnr(answers(prepared, x), answers(prepared, x)) < 20
    train(prepared, x)
    assert np.array_equal(answers(prepared, x), answers(prepared, x))
    assert np.array_equal(model[0].weight, before)
    assert "forward" not in vars(model)


def test_checkpoints_and_copies_give_the_same_bits(tmp_path):
    x, path = randn(*IMAGE), str(tmp_path / "model.pdparams")
    prepared = train(graphq.prepare_qat(residual(), x, learn_scales=True), x)
    paddle.save(prepared.state_dict(), path)
    fresh = graphq.prepare_qat(residual(), np.zeros((1, 3, 5, 5), np.float32), learn_scales=True)
    assert fresh.set_state_dict(paddle.load(path)) == ([], [])
    assert np.array_equal(*(answers(graphq.convert(model), x) for model in (fresh, prepared)))
    twin, expected = copy.deepcopy(prepared), answers(prepared, x)
    train(prepared, 3 * x)
    assert np.array_equal(answers(twin, x), expected)


def test_a_program_or_an_untrained_model_is_refused():
    with pytest.raises(GraphqError, match=r"give a paddle\.nn\.Layer"):
        graphq.prepare_qat("model.pdmodel", randn(2, 3))
    with pytest.raises(GraphqError, match="train mode"):
        graphq.convert(graphq.prepare_qat(nn.Linear(3, 2), randn(2, 3)))


def test_training_wins_back_half_of_what_quantize_loses_on_digits():
    assert_wins_back_half("qat_paddle.py")


@pytest.mark.parametrize(("activation", "weight", "decibels"), [(16, 8, 65), (8, 16, 45)])
def test_widths_are_trained_as_deployed(activation, weight, decibels):
    qconfig = QConfig(activation_bits=activation, weight_bits=weight)
    converted = deployed(residual(), randn(*IMAGE), decibels, qconfig=qconfig)
    assert widths(converted) == {(activation, weight)}
