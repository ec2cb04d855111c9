"""Models that other quantizers get wrong: fuse equals float, and quantize stays close."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import graphq
from tests.support.torch_models import Net, assert_near, assert_same, conv_bn

IMAGE = (4, 4, 8, 8)


def chain(m, x):
    return m.bn(m.conv(x))


def shared_weights():
    def forward(m, x):
        return m.bn(m.conv(x)) + m.conv(x * 2) + F.conv2d(x, m.conv.weight)

    return Net(forward, **conv_bn(4)), IMAGE


def second_consumer():
    return Net(lambda m, x: m.bn(y := m.conv(x)).relu() + y, **conv_bn(4)), IMAGE


def slices_of_one_position_broadcast():
    def forward(m, x):
        return chain(m, x * x[:, :, -1:] + x[..., :1] * x[..., 2:3] + x[:, :, -2:-1])

    return Net(forward, **conv_bn(4)), IMAGE


def transposed_conv_in_groups():
    ups = [nn.ConvTranspose2d(4, 4, 2, groups=2), nn.ConvTranspose2d(4, 6, 3, 2, groups=2)]
    body = nn.Sequential(ups[0], nn.BatchNorm2d(4), ups[1], nn.BatchNorm2d(6))
    return Net(lambda m, x: m.body(x), body=body), IMAGE


def linear_and_batch_norm_on_different_axes():
    return Net(chain, conv=nn.Linear(3, 5), bn=nn.BatchNorm1d(5)), (2, 5, 3)


def batch_norm_without_affine_parameters():
    return Net(chain, conv=nn.Conv2d(4, 4, 3), bn=nn.BatchNorm2d(4, affine=False)), IMAGE


def padding():
    convs = nn.ModuleList(
        nn.Conv2d(4, 4, 4, padding="same", dilation=(1, 2), padding_mode=mode)
        for mode in ("zeros", "reflect", "replicate", "circular")
    )
    return Net(
        lambda m, x: [m.bn(conv(x)) for conv in m.convs], convs=convs, bn=nn.BatchNorm2d(4)
    ), IMAGE


def in_place_with_the_result_discarded():
    def forward(m, x):
        y = m.conv(x)
        y.add_(1)
        y.relu_()
        return m.bn(y)

    return Net(forward, **conv_bn(4)), IMAGE


def in_place_through_a_view():
    def forward(m, x):
        y = m.conv(x)
        earlier = y.flatten(1)
        y[:, :2].mul_(-3)
        return m.bn(y), earlier

    return Net(forward, **conv_bn(4)), IMAGE


def hooks():
    model = Net(chain, **conv_bn(4))
    model.conv.register_forward_hook(lambda module, inputs, y: y * 2)
    model.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1)
    return model, IMAGE


def reparametrised_weights():
    changes = (
        nn.utils.spectral_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda conv: prune.l1_unstructured(conv, "weight", 0.3),
    )
    convs = nn.ModuleList(change(nn.Conv2d(4, 4, 3)) for change in changes)
    return Net(
        lambda m, x: [m.bn(conv(x)) for conv in m.convs], convs=convs, bn=nn.BatchNorm2d(4)
    ), IMAGE


@torch.no_grad()
def dead_channels():
    model = Net(
        lambda m, x: m.last(m.bn(m.conv(x)).relu()) + m.never((x - 99).relu())[..., 2:, 2:],
        **conv_bn(4),
        last=nn.Conv2d(4, 4, 1),
        never=nn.Conv2d(4, 4, 1),
    )
    model.conv.weight[0] = 0
    model.bn.weight[1], model.bn.bias[1] = 1e-9, 1
    return model, IMAGE


def an_additive_mask_of_minus_infinity():
    def forward(m, x):
        q, k, v = m.qkv(x).chunk(3, -1)
        mask = torch.full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        return m.out((q @ k.mT / 3 + mask).softmax(-1) @ v)

    return Net(forward, qkv=nn.Linear(8, 24), out=nn.Linear(8, 8)), (4, 6, 8)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "case",
    [
        shared_weights,
        second_consumer,
        slices_of_one_position_broadcast,
        transposed_conv_in_groups,
        linear_and_batch_norm_on_different_axes,
        batch_norm_without_affine_parameters,
        padding,
        in_place_with_the_result_discarded,
        in_place_through_a_view,
        hooks,
        reparametrised_weights,
        dead_channels,
        an_additive_mask_of_minus_infinity,
    ],
    ids=lambda case: case.__name__,
)
def test_fuse_equals_float_and_quantize_stays_close(case):
    model, shape = case()
    x, *calibration = torch.randn(9, *shape)
    assert_same(model, graphq.fuse(model, x), x)
    quantized = graphq.quantize(model, x, calibration=calibration)
    report = graphq.report(quantized)
    assert (report.int8_fraction, list(report.host_ops)) == (1, [])
    assert_near(model, quantized, x)


@pytest.mark.parametrize("traced_at", [1, 4])
def test_the_batch_size_is_never_frozen(traced_at):
    model = Net(
        lambda m, x: m.fc(chain(m, x).view(x.size(0), -1)), **conv_bn(), fc=nn.Linear(64, 9)
    )
    data = torch.randn(11, 3, 6, 6)
    quantized = graphq.quantize(model, data[:traced_at], calibration=data.split(4))
    for batch in (1, 7):
        assert_near(model, quantized, data[:batch])
    assert torch.equal(quantized(data[:7])[:1], quantized(data[:1]))
