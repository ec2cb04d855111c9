"""The faults of other quantizers: fuse equals float, and quantize stays close to it."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

import graphq
from tests.support.paddle_models import Net, answers, assert_same, op_names, randn, sqnr

IMAGE = (2, 4, 8, 8)


def conv(**settings):
    return nn.Conv2D(4, 4, 3, **{"padding": 1, **settings})


def conv_bn(function, **layers):
    return Net(function, **{"conv": conv(), "bn": nn.BatchNorm2D(4), **layers})


def chain(first, norm):
    return Net(lambda m, x: m.bn(m.conv(x)), conv=first, bn=norm)


def changed_in_place(m, x):
    y = m.conv(x)
    y.scale_(2.0)
    F.relu_(y)
    return m.bn(y) + y


def hooked():
    model = chain(conv(), nn.BatchNorm2D(4))
    model.conv.register_forward_post_hook(lambda layer, inputs, y: y * 2)
    return model


def reparametrised(apply):
    model = chain(conv(), nn.BatchNorm2D(4))
    apply(model.conv)
    model.eval()
    return model


def dead_channels():
    model = Net(
        lambda m, x: m.last(F.relu(m.bn(m.conv(x)))), conv=conv(), bn=nn.BatchNorm2D(4), last=conv()
    )
    model.conv.weight.set_value(model.conv.weight.numpy() * np.float32([[[[0]]], *[[[[1]]]] * 3]))
    model.bn.weight.set_value(np.float32([1, 1e-9, 1, 1]))
    model.bn.bias.set_value(np.float32([0, 1, -100, 0]))
    return model


def outlier_channel():
    def forward(m, x):
        x = x * paddle.to_tensor([100.0] + [1.0] * 15)
        return m.out(F.gelu(m.up(m.norm(x))))

    return Net(forward, norm=nn.LayerNorm(16), up=nn.Linear(16, 32), out=nn.Linear(32, 16))


# The model, its input's shape, and how many batch norms must be left after fuse.
CASES = {
    "one conv called twice": (lambda: conv_bn(lambda m, x: m.conv(m.bn(m.conv(x)))), IMAGE, 0),
    "two ops reading one parameter": (
        lambda: conv_bn(lambda m, x: m.bn(m.conv(x)) + F.conv2d(x, m.conv.weight, padding=1)),
        IMAGE,
        0,
    ),
    "a second consumer": (
        lambda: conv_bn(lambda m, x: F.relu(m.bn(y := m.conv(x))) + y),
        IMAGE,
        1,
    ),
    "transposed conv, 4 to 6": (
        lambda: chain(nn.Conv2DTranspose(4, 6, 3, 2, groups=2), nn.BatchNorm2D(6)),
        IMAGE,
        0,
    ),
    "transposed conv, 4 to 4": (
        lambda: chain(nn.Conv2DTranspose(4, 4, 3, 2, groups=2), nn.BatchNorm2D(4)),
        IMAGE,
        0,
    ),
    "depthwise transposed conv": (
        lambda: chain(nn.Conv2DTranspose(4, 4, 2, 2, groups=4), nn.BatchNorm2D(4)),
        IMAGE,
        0,
    ),
    "linear and norm on other axes": (
        lambda: chain(nn.Linear(3, 5), nn.BatchNorm1D(5)),
        (2, 5, 3),
        1,
    ),
    "non-square linear": (lambda: chain(nn.Linear(3, 5), nn.BatchNorm1D(5)), (8, 3), 0),
    "no affine parameters": (
        lambda: chain(conv(), nn.BatchNorm2D(4, weight_attr=False, bias_attr=False)),
        IMAGE,
        0,
    ),
    "channels last": (
        lambda: chain(conv(data_format="NHWC"), nn.BatchNorm2D(4, data_format="NHWC")),
        (2, 8, 8, 4),
        0,
    ),
    "one dimension": (lambda: chain(nn.Conv1D(4, 6, 3), nn.BatchNorm1D(6)), (2, 4, 16), 0),
    "same padding, even kernel": (
        lambda: chain(nn.Conv2D(4, 4, 4, 2, "same"), nn.BatchNorm2D(4)),
        IMAGE,
        0,
    ),
    "reflect padding": (lambda: chain(conv(padding_mode="reflect"), nn.BatchNorm2D(4)), IMAGE, 0),
    "in-place ops": (lambda: conv_bn(changed_in_place), IMAGE, 1),
    "a hook before the norm": (hooked, IMAGE, 0),
    "spectral norm": (lambda: reparametrised(nn.utils.spectral_norm), IMAGE, 0),
    "weight norm": (lambda: reparametrised(nn.utils.weight_norm), IMAGE, 0),
    "dead channels": (dead_channels, IMAGE, 0),
    "an outlier channel": (outlier_channel, (4, 16, 16), 0),
}


@pytest.mark.parametrize(("build", "shape", "norms"), CASES.values(), ids=CASES)
def test_fuse_equals_float_and_int8_stays_close(build, shape, norms):
    model, x = build(), randn(*shape)
    expected = answers(model, x)

    fused = graphq.fuse(model, x)
    quantized = graphq.quantize(model, x, calibration=[x, randn(*shape, seed=1)])

    assert_same(answers(fused, x), expected)
    assert op_names(fused._compiled.graph).count("batch_norm") == norms
    assert graphq.report(quantized).int8_fraction == 1
    assert sqnr(answers(quantized, x)[0], expected[0]) > 28
    assert_same(answers(model, x), expected, 0)


def test_a_branch_on_a_size_is_right_or_refused():
    model = conv_bn(lambda m, x: m.conv(F.pad(x, [0, 0, 0, 1]) if x.shape[2] % 2 else x))
    even, odd = randn(3, 4, 10, 7), randn(1, 4, 9, 8)
    quantized = graphq.quantize(model, randn(*IMAGE))

    assert sqnr(answers(quantized, even)[0], answers(model, even)[0]) > 25
    for result in (quantized, graphq.fuse(model, randn(*IMAGE))):
        with pytest.raises(graphq.GraphqError, match="decided something from a size"):
            answers(result, odd)


@pytest.mark.parametrize("traced_at", [1, 4])
def test_the_batch_size_stays_free(traced_at):
    model = Net(
        lambda m, x: m.fc(m.conv(x).reshape([x.shape[0], -1])), conv=conv(), fc=nn.Linear(256, 8)
    )
    batches = [randn(count, 4, 8, 8, seed=count) for count in (4, 4, 3)]
    quantized = graphq.quantize(model, randn(traced_at, 4, 8, 8), calibration=batches)

    for x in (randn(1, 4, 8, 8), randn(7, 4, 8, 8)):
        assert sqnr(answers(quantized, x)[0], answers(model, x)[0]) > 25


def test_masked_padding_changes_nothing():
    def forward(m, ids, mask):
        return m.block(m.embed(ids), paddle.where(mask, 0.0, -np.inf).astype("float32"))

    model = Net(forward, embed=nn.Embedding(20, 16), block=nn.TransformerEncoderLayer(16, 2, 32))

    def sentence(length):
        ids = np.zeros((1, length), np.int64)
        ids[0, :9] = np.arange(1, 10)
        return ids, (ids > 0)[:, None, None]

    quantized = graphq.quantize(model, sentence(16))
    short, long = (answers(quantized, *sentence(length))[0][:, :9] for length in (16, 128))

    assert "attention" in op_names(quantized._compiled.graph)
    assert sqnr(short, answers(model, *sentence(16))[0][:, :9]) > 25
    assert sqnr(long, short) > 45


@pytest.mark.parametrize(
    "step",
    [
        lambda x: F.interpolate(x, scale_factor=0.5, mode="bilinear"),
        lambda x: F.interpolate(x, scale_factor=0.5, mode="bicubic"),
        lambda x: F.interpolate(x, [x.shape[2] // 2, x.shape[3] // 2], mode="bilinear"),
        lambda x: F.interpolate(x, [1, 3], mode="bilinear"),
        lambda x: x[:, :, -(x.shape[2] // 4) :],
        lambda x: paddle.concat([x[:, :, : -(x.shape[2] // 4)], x], 2),
    ],
)
def test_a_size_that_shrinks_to_one_or_nothing_keeps_paddles_meaning(step):
    model = Net(lambda m, x: step(m.conv(x)), conv=conv())
    for other in (
        graphq.fuse(model, randn(*IMAGE)),
        graphq.quantize(model, randn(*IMAGE), skip=[""]),
    ):
        assert graphq.report(other).host_ops == ()
        for sides in ((8, 8), (2, 12), (3, 3)):
            x = randn(2, 4, *sides)
            assert_same(answers(other, x), answers(model, x))
