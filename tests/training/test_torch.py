import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphq
from graphq import GraphqError, QConfig
from graphq.ir import ops
from graphq.patterns import op, rule, value
from tests.support.qat import assert_wins_back_half, placement, precisions, weight_scales, widths
from tests.support.torch_models import Net, assert_near, settled

IMAGE = (8, 3, 8, 8)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def train(model, x, steps=3, rate=1e-3):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    model.train()
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - 1).square().mean().backward()
        optimizer.step()
    return model.eval()


def deployed(model, x, decibels=45, **settings):
    """Trains and converts. Rounding alone leaves about 40 dB, so more shows that it is the same."""
    trained = train(graphq.prepare_qat(model, x, **settings), x)
    converted = graphq.convert(trained)
    assert_near(trained, converted, x, decibels=decibels)
    return converted


def small():
    layers = nn.Conv2d(3, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten(), nn.Linear(216, 5)
    return settled(nn.Sequential(*layers))


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        projection = nn.Conv2d(inputs, outputs, 1), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential(*projection[: 2 * (inputs != outputs)])

    def forward(self, x):
        y = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        y += self.shortcut(x)
        return self.relu(y)


def residual():
    stem = nn.Conv2d(3, 4, 3, padding=1), nn.ReLU()
    return nn.Sequential(*stem, Block(4, 4), Block(4, 8), nn.Conv2d(8, 2, 1))


def functional_residual():
    def forward(m, x):
        x = F.relu(m.a(x))
        return m.c(F.relu(x + m.b(x)))

    return Net(forward, a=nn.Conv2d(3, 4, 3), b=nn.Conv2d(4, 4, 1), c=nn.Conv2d(4, 2, 1))


def squeeze_excite():
    def forward(m, x):
        x = m.expand(x)
        return m.project(x * m.gate(x))

    gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(6, 6, 1), nn.Hardsigmoid())
    expand = nn.Sequential(nn.Conv2d(3, 6, 1), nn.Hardswish(), nn.Conv2d(6, 6, 3, groups=6))
    return Net(forward, expand=expand, gate=gate, project=nn.Conv2d(6, 2, 1))


@pytest.mark.parametrize("build", [residual, functional_residual, squeeze_excite])
def test_tensors_are_quantized_where_quantize_puts_them(build):
    model, x = build(), torch.randn(IMAGE)
    converted = deployed(model, x)
    data = torch.randn(
        2, 700, *IMAGE[1:]
    )  # with too little, some scales would be taken at run time
    assert placement(converted) == placement(graphq.quantize(model, x, calibration=list(data)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="reflect", groups=2), (4, 4, 6, 6)),
        (lambda: nn.Conv2d(4, 8, 3, padding=2, padding_mode="circular", groups=4), (4, 4, 6, 6)),
        (lambda: nn.Conv1d(4, 6, 2, padding="same", padding_mode="replicate"), (4, 4, 9)),
        (lambda: nn.Conv3d(2, 6, 2, bias=False), (4, 2, 4, 4, 4)),
        (lambda: nn.Conv2d(4, 6, 3), (4, 6, 6)),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), (4, 4, 5, 5)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3)), (4, 4, 9)),
        (lambda: nn.Linear(7, 6), (4, 5, 7)),
    ],
)
def test_every_kind_of_layer_converts_to_what_was_trained(layer, shape):
    model, x = layer(), torch.randn(shape)
    x *= torch.logspace(-1, 0, shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    prepared = graphq.prepare_qat(model, x)
    for _ in range(2):
        assert_near(model, prepared, x, decibels=30)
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
    model[1].weight.data *= torch.tensor([1, -4, 0.2, 0, 1, 2])
    converted = deployed(model, torch.randn(IMAGE), 55, qconfig=qconfig, learn_scales=learn_scales)
    whole = qconfig.weight_granularity == "tensor"
    assert [scale.size for scale in weight_scales(converted)] == ([1, 1] if whole else [6, 5])
    assert "batch_norm" not in dict(placement(converted))


def test_a_transformer_has_every_projection_and_its_table_in_int8():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    model = nn.Sequential(nn.Embedding(20, 16), encoder)
    converted = deployed(model, torch.randint(20, (4, 6)))
    assert {layer.precision for layer in graphq.report(converted).layers} == {"int8"}
    assert len(graphq.report(converted).layers) == 9


def test_rewrites_that_training_does_not_see_are_left_out():
    layers = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 6, 1), nn.ReLU(), nn.BatchNorm2d(6)
    model = settled(nn.Sequential(*layers, nn.Conv2d(6, 2, 3)))
    assert list(precisions(deployed(model, torch.randn(IMAGE), 55))) == ["0", "1", "4"]


def test_functional_and_repeated_layers_are_trained():
    def forward(m, x):
        return F.linear(m.fc(5 * m.fc(x).tanh()) @ m.matrix, m.fc.weight)

    model = Net(forward, fc=nn.Linear(6, 6), matrix=nn.Parameter(torch.randn(6, 6)))
    assert graphq.report(deployed(model, torch.randn(16, 6))).int8_fraction == 1


def test_a_weight_that_cannot_be_simulated_stays_in_float_with_a_warning(caplog):
    def forward(m, x):
        return torch.einsum("bi,io->bo", m.fc(x), m.matrix)

    model = Net(forward, fc=nn.Linear(6, 6), matrix=nn.Parameter(torch.randn(6, 6)))
    assert precisions(deployed(model, torch.randn(16, 6))) == {"fc": "int8", "": "float"}
    assert "stay in float" in caplog.text


def test_a_weight_that_is_also_used_out_of_sight_stays_in_float():
    def forward(m, x):
        return 9 * torch.einsum("bi,oi->bo", 9 * m.fc(m.first(x)).tanh(), m.fc.weight)

    model = Net(forward, first=nn.Linear(6, 6), fc=nn.Linear(6, 6))
    layers = graphq.report(deployed(model, torch.randn(16, 6))).layers
    assert [layer.name for layer in layers if layer.precision == "int8"] == ["first"]


def test_a_wrong_rule_is_refused_before_training():
    @rule(op.relu(value.x))
    def wrong(x):
        return op.absolute(x)

    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6))
    with pytest.raises(GraphqError, match="'wrong'"):
        graphq.prepare_qat(model, torch.randn(16, 6), rules=wrong)


def test_a_traced_op_knows_the_paths_of_its_weight():
    def forward(m, x):
        return F.linear(m.a(x), m.b.weight[2:] * m.gain)

    model = Net(forward, a=nn.Linear(4, 4, False), b=nn.Linear(4, 4), gain=nn.Buffer(torch.ones(4)))
    model.b.weight = model.a.weight
    graph = graphq.trace(model, torch.randn(3, 4))
    assert [set(node.origin.parameters) for node in graph.nodes if node.op.name == "linear"] == [
        {"a.weight", "b.weight"},
        {"a.weight[8:]", "b.weight[8:]", "gain"},
    ]


def test_weights_that_start_out_equal_are_told_apart():
    def forward(m, x):
        return F.linear(F.linear(x, m.first).tanh(), m.second)

    model = Net(forward, first=nn.Parameter(torch.eye(6)), second=nn.Parameter(torch.eye(6)))
    state = graphq.prepare_qat(model, torch.randn(8, 6)).state_dict()
    assert state.keys() >= {"qat_input_range", "qat_input1_range"}


def test_a_part_is_trained_with_a_weight_that_is_tied_to_another_part():
    def forward(m, x):
        return m.b(m.a(x if x.sum() > 0 else -x))

    model = Net(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    model.b.weight = model.a.weight
    converted = deployed(model, torch.randn(16, 6))
    assert [graphq.report(part).int8_fraction for part in (converted.a, converted.b)] == [1, 1]


def test_a_model_that_cannot_be_traced_whole_is_converted_in_parts():
    model = Net(lambda m, x: m.body(x if x.sum() > 0 else -x), body=small())
    x = torch.randn(IMAGE)
    assert graphq.report(deployed(model, x).body).int8_fraction == 1


def test_a_skipped_layer_is_exact():
    converted = deployed(small(), torch.randn(IMAGE), 60, skip=["0"])
    assert precisions(converted) == {"0": "float", "4": "int8"}


def test_gradients_pass_straight_through_rounding_and_stop_where_it_clips():
    model, x = nn.Linear(6, 4), torch.randn(32, 6)
    prepared = graphq.prepare_qat(model, x, qconfig=QConfig.portable())
    prepared(x)
    graphq.freeze(prepared)
    x[0, 0] = 100
    x.requires_grad_()
    prepared(x).sum().backward()
    assert x.grad[0, 0] == 0
    torch.testing.assert_close(x.grad[1:], model.weight.sum(0).expand(31, 6), atol=0.02, rtol=0)
    x.data[0, 0] = x[1:].max()
    torch.testing.assert_close(prepared.weight.grad, x.sum(0).expand(4, 6), atol=0.2, rtol=0)


@pytest.mark.parametrize(("observer", "high"), [("auto", 2.8), ("minmax", 3)])
def test_ranges_follow_the_data_and_outlive_an_overflow(observer, high):
    x = torch.tensor([[-1.0, 3]])
    qconfig = QConfig.portable(activation_observer=observer)
    prepared = graphq.prepare_qat(nn.Linear(2, 2), x, qconfig=qconfig)
    for batch in [*[x] * 10, x * torch.inf, x / 3]:
        prepared(batch)
    assert prepared.qat_input_range[1].item() == pytest.approx(high)
    assert prepared(x[:0]).shape == (0, 2)


def test_learned_scales_clip_a_rare_outlier():
    model, x = nn.Linear(4, 4, bias=False), torch.randn(256, 4)
    prepared = graphq.prepare_qat(model, x, qconfig=QConfig.portable(), learn_scales=True)
    wanted = model(x).detach()[1:]
    x[0] = 300
    optimizer = torch.optim.Adam([prepared.qat_input_log_scale], 0.1)
    losses = []
    for _ in range(40):
        optimizer.zero_grad()
        losses.append(F.mse_loss(prepared(x)[1:], wanted))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20


def test_freezing_holds_through_train_and_can_be_undone():
    x = torch.randn(IMAGE)
    prepared = train(graphq.prepare_qat(small(), x), x)

    def changed():
        before = copy.deepcopy(prepared.state_dict())
        train(prepared, torch.randn(IMAGE), steps=1)
        after = prepared.state_dict()
        watched = "0.weight", "1.weight", "1.running_mean", "4.qat_input_range"
        return [not torch.equal(before[name], after[name]) for name in watched]

    graphq.freeze(prepared)
    assert changed() == [True, True, False, False]
    graphq.freeze(prepared, ranges=False)
    assert changed() == [True, True, False, True]
    graphq.freeze(prepared, batch_norm=False)
    assert changed() == [True, True, True, False]


def test_the_result_is_the_users_class_with_its_modes_and_dropout():
    model = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), nn.Linear(6, 2))
    x, before = torch.randn(8, 6), copy.deepcopy(model.state_dict())
    prepared = graphq.prepare_qat(model, x)
    assert (type(prepared), len(prepared), prepared.training) == (nn.Sequential, 3, True)
    assert inspect.signature(prepared.forward) == inspect.signature(model.forward)
    assert (prepared(x) - prepared(x)).abs().max() > 0.1
    train(prepared, x)
    assert torch.equal(prepared(x), prepared(x))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "forward" not in vars(model)


def test_checkpoints_and_copies_give_the_same_bits():
    x, file = torch.randn(IMAGE), io.BytesIO()
    prepared = train(graphq.prepare_qat(functional_residual(), x, learn_scales=True), x)
    fresh = graphq.prepare_qat(functional_residual(), torch.zeros(1, 3, 5, 5), learn_scales=True)
    fresh.load_state_dict(prepared.state_dict())
    twin, expected = copy.deepcopy(prepared), prepared(x)
    assert torch.equal(graphq.convert(fresh)(x), graphq.convert(prepared)(x))
    train(prepared, 3 * x)
    assert torch.equal(twin(x), expected)
    torch.save(prepared := train(graphq.prepare_qat(small(), x), x), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), prepared(x))


def test_training_runs_in_mixed_precision_with_checkpointing_and_off_the_cpu():
    x = torch.randn(IMAGE)
    prepared = graphq.prepare_qat(residual(), x, learn_scales=True)
    with torch.autocast("cpu"):
        loss = checkpoint(prepared, x, use_reentrant=False).square().mean()
    loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in prepared.parameters())
    prepared.to("meta")(x.to("meta")).sum().backward()


def test_misuse_is_refused_with_the_fix():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    prepared = graphq.prepare_qat(model, x)
    prepared.eval()(x)
    for call, message in [
        (lambda: graphq.convert(prepared), "train mode"),
        (lambda: graphq.convert(prepared, evaluate=len, max_drop=0), "skip="),
        (lambda: graphq.quantize(prepared, x), "graphq.convert"),
        (lambda: graphq.prepare_qat(prepared, x), "float model"),
        (lambda: graphq.prepare_qat(model, x, skip=[nn.Linear]), "No layer"),
        (lambda: graphq.prepare_qat(model, x[:, :2]), "fails on the example"),
        (lambda: graphq.freeze(model), "result of prepare_qat"),
        (lambda: graphq.convert(train(prepared, x, rate=torch.inf)), "diverged"),
    ]:
        with pytest.raises(GraphqError, match=message):
            call()


def test_a_layer_replaced_afterwards_is_refused():
    x = torch.randn(IMAGE)
    prepared = train(graphq.prepare_qat(small(), x), x)
    with pytest.raises(GraphqError, match="'1' was replaced"):
        graphq.convert(nn.SyncBatchNorm.convert_sync_batchnorm(prepared))


def test_training_wins_back_half_of_what_quantize_loses_on_digits():
    assert_wins_back_half("qat_torch.py")


@pytest.mark.parametrize("learn_scales", [False, True])
@pytest.mark.parametrize(("activation", "weight", "decibels"), [(16, 8, 65), (8, 16, 45)])
def test_widths_are_trained_as_deployed(activation, weight, decibels, learn_scales):
    qconfig = QConfig(activation_bits=activation, weight_bits=weight)
    x = torch.randn(IMAGE)
    converted = deployed(residual(), x, decibels, qconfig=qconfig, learn_scales=learn_scales)
    assert widths(converted) == {(activation, weight)}


def test_a_wide_layer_is_trained_on_maps_that_no_narrow_one_rounded():
    qconfig = {"": QConfig(), "c": QConfig(activation_bits=16)}
    converted = deployed(functional_residual(), torch.randn(IMAGE), qconfig=qconfig)
    [add] = [node for node in converted._compiled.graph.nodes if node.op is ops.add]
    assert not any(x.op is ops.dequantize for x in add.inputs)
    assert widths(converted) == {(8, 8), (16, 8)}


def test_a_wide_range_holds_more_than_training_saw():
    model, x = residual(), torch.randn(IMAGE)
    qconfig = QConfig(activation_bits=16, weight_bits=16)
    trained = train(graphq.prepare_qat(model.eval(), x, qconfig=qconfig), x, rate=0)
    float_model = train(model, x, rate=0)
    assert_near(float_model, graphq.convert(trained), 2 * x, decibels=55)
