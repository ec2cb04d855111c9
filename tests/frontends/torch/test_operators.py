"""Each family is one model with a result for each case, since exporting is the slow part."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from graphq import frontend
from graphq.ir import ops, reference
from graphq.lowering import Program
from tests.support.torch_models import Net, assert_same

ACTIVATIONS = """
    relu relu6 leaky_relu elu selu celu gelu silu mish hardswish hardsigmoid hardtanh softplus
    softsign logsigmoid tanhshrink hardshrink softshrink
"""
FUNCTIONS = "neg abs sigmoid tanh erf exp exp2 sin cos floor ceil round trunc sign square"
ON_POSITIVES = "sqrt rsqrt log log2 log10 log1p reciprocal"


def pointwise(m, image):
    x = image[:, :, 0, 0].clone()  # each free size makes every op slower to export
    whole, positive, flag = (x * 9).long(), x.abs() + 0.1, x > 0
    return {
        **{name: getattr(F, name)(x * 4) for name in ACTIVATIONS.split()},
        **{name: getattr(torch, name)(x * 2) for name in FUNCTIONS.split()},
        **{name: getattr(torch, name)(positive) for name in ON_POSITIVES.split()},
        "options": (F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), F.celu(x, 2)),
        "threshold": F.threshold(x, 0.1, 2),
        "clamp": (x.clamp(min=0.2), x.clamp_max(0.2), whole.clamp(-2, 3), x.clamp(max=x[:1])),
        "powers": (x**3, positive**-1.5, 2**x, whole**2),
        "alpha": (torch.add(x, 2, alpha=3), torch.sub(x, positive, alpha=2), 1 - x),
        "promotion": (whole * 0.5, whole / 2, flag * x, flag + flag, flag * 2, whole.int() + whole),
        "integers": (whole // -4, whole % 4, whole.div(-4, rounding_mode="trunc"), x // 2, ~whole),
        "comparisons": (whole > 0.5, whole != 1, x <= positive, whole >= 0, flag == 1),
        "logic": (~flag | (x < -1), flag & (x < 1), torch.logical_and(x, whole)),
        "choices": (torch.where(flag, x, 2), x.masked_fill(flag, -1), torch.max(x, -x)),
        "infinities": ((1 / whole).isinf(), x.log().isnan(), (whole / whole).nan_to_num()),
        "fills": (torch.ones_like(x), x.new_full((x.shape[0], 2), 3), torch.zeros_like(whole)),
        "ranges": (torch.arange(1, image.shape[2], 2), torch.arange(x.shape[0]) * 0.5),
        "sizes": (x / image.shape[2], x * image.shape[3] ** -0.5, whole + x.shape[0]),
        "three": (torch.lerp(x, positive, 0.3), torch.addcmul(x, x, x, value=2)),
        "gates": (F.glu(x, 1), m.prelu(image)),
    }


def movement(m, x):
    order = torch.tensor([2, -1, 0])
    return {
        "views": (x.flatten(1), x.view(x.shape[0], 2, -1), x.unflatten(1, (2, 2)), x[:, None]),
        "squeeze": x[:, :1].squeeze(1),
        "axes": (x.permute(0, 2, 3, 1), x.mT, x.movedim(1, -1), x[0, 0].T),
        "slices": (x[:, 1:, ::2, -3:], x[..., :-1], x[..., :6], x[:, -1], x.narrow(2, 1, 2)),
        "splits": (x.chunk(3, 1), x.split([1, 3], 1), x.unbind(1)),
        "cuts": (x.tensor_split(3, 1), x.tensor_split([1, 3], 1), x.tensor_split([2], 3)),
        "patches": (F.unfold(x, (3, 2), (1, 2), (1, 0), (2, 1)), F.unfold(x[0], 2)),
        "joins": (torch.cat([x, x.long()], -1), torch.stack([x, -x], 2)),
        "repeats": (x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1), x[:, :1].expand_as(x) * 2),
        "turns": (x.roll((1, -2), (2, 3)), x.flip(1, 3), x.unfold(2, 3, 2)),
        "pads": [F.pad(x, (1, 2, 2, 0), mode) for mode in ("reflect", "replicate", "circular")],
        "crop": F.pad(x, (1, -2, 0, 1), value=3),
        "shuffles": (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)),
        "unshuffle": F.pixel_unshuffle(x[:, :, :4, :4], 2),
        "triangles": (x.tril(1), x.triu(), x * torch.eye(*x.shape[2:])),
        "index": (x[:, order], x[:, order, :, order], x[:, :, order[:, None], order]),
        "select": (x.index_select(1, order.abs()), x.gather(2, x.argmax(2, keepdim=True))),
        "one hot": F.one_hot(x.argmax(1), 4),
        "grid": torch.meshgrid(x[0, 0, 0], x[0, 0, :, 0], indexing="xy"),
    }


def assignments(m, x):
    y = x[:, :, 0].clone()
    y[:, 1] = 0
    y[:, :, 1::2] += 1
    y[y > 1] = 5
    return y


def reductions(m, x):
    return {
        "sums": (x.sum(), x.sum((1, -1)), (x > 0).sum(1, keepdim=True), x.mean(2), x.cumsum(1)),
        "extremes": (x.amax((2, 3)), x.min(), *x.max(1), *x.min(2, True), x.argmax(), x.argmin(1)),
        "logic": ((x > 1).any(1), (x > -1).all(-1), (x > 0).all()),
        "spread": (x.var(1), x.std((2, 3), unbiased=False), x.var(), x.std(2, correction=2)),
        "norms": (F.normalize(x), x.norm(1, 2), x.norm(dim=-1), F.cosine_similarity(x, x + 1)),
        "softmax": (x.softmax(1), x.log_softmax(-1), x.logsumexp(2)),
        "diff": x.diff(dim=1, prepend=x[:, :1]),
    }


def products(m, x):
    rows, w = x.permute(0, 2, 3, 1), m.fc.weight
    flat, heads = rows.flatten(0, 2), x.flatten(2).mT.unflatten(2, (2, 2)).transpose(1, 2)
    keep = heads[:, :1, None, :, 0] > -1
    attend = F.scaled_dot_product_attention
    return {
        "weights": (m.fc(rows), rows @ w.T, w @ x.flatten(2), rows @ w[0]),
        "addmm": (torch.addmm(m.fc.bias, flat, w.T), torch.addmm(flat[:, :1], flat, w.T, alpha=2)),
        "activations": (x @ x.mT, F.linear(flat, flat), flat[0] @ flat.T, flat[0].outer(flat[1])),
        "einsum": (
            torch.einsum("bchw,oc->bohw", x, w),
            torch.einsum("...id,...jd->...ij", x, x),
            torch.einsum("bchw->wb", x),
            torch.einsum("nc,oc,nd", flat[:3], w, flat[:3]),
        ),
        "attention": (
            attend(heads, heads, heads, is_causal=True),
            attend(heads, heads, heads, keep, scale=0.3),
            attend(heads, heads[:, :1], heads[:, :1], keep.float(), enable_gqa=True),
        ),
    }


def windows(m, x):
    line, volume = x.flatten(2), x[:, :, None].expand(-1, -1, 3, -1, -1)
    by_rank = {1: line, 2: x, 3: volume}
    return {
        **{name: layer(by_rank[int(name[-1])]) for name, layer in m.named_children()},
        "unbatched": (m.conv2(x[0]), F.max_pool2d(x[0], 2)),
    }


def resizing(m, x):
    return {
        "nearest": (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (5, 11), mode="nearest-exact"),
        ),
        "halved": F.interpolate(x, scale_factor=0.5, mode="bilinear"),
        "corners": F.interpolate(x, x.shape[:1:-1], mode="bilinear", align_corners=True),
        "cubic": F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        "line": F.interpolate(x.flatten(2), 9, mode="linear"),
        "area": F.interpolate(x, (3, 2), mode="area"),
    }


FAMILIES = {
    pointwise: lambda: {"prelu": nn.PReLU(4)},
    movement: dict,
    assignments: dict,
    reductions: dict,
    products: lambda: {"fc": nn.Linear(4, 5)},
    resizing: dict,
    windows: lambda: {
        "conv1": nn.Conv1d(4, 2, 4, padding="same", dilation=3),
        "conv2": nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), groups=2, bias=False),
        "conv3": nn.Conv3d(4, 2, 3, padding=1, padding_mode="replicate"),
        "up1": nn.ConvTranspose1d(4, 3, 3, 2, dilation=2),
        "up2": nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
        "up3": nn.ConvTranspose3d(4, 2, 2, 2),
        "max1": nn.MaxPool1d(3, 1, 1, 2),
        "max2": nn.MaxPool2d(3, 2, ceil_mode=True),
        "max3": nn.MaxPool3d(2),
        "mean1": nn.AvgPool1d(3, 2, 1, count_include_pad=False),
        "mean2": nn.AvgPool2d(2, ceil_mode=True),
        "mean3": nn.AvgPool3d(2, divisor_override=3),
        "adaptive1": nn.AdaptiveMaxPool1d(5),
        "adaptive2": nn.AdaptiveAvgPool2d((3, None)),
        "adaptive3": nn.AdaptiveMaxPool3d(1),
        "batch1": nn.BatchNorm1d(4, affine=False),
        "batch2": nn.BatchNorm2d(4, track_running_stats=False),
        "batch3": nn.BatchNorm3d(4),
        "group2": nn.GroupNorm(2, 4),
        "instance1": nn.InstanceNorm1d(4, affine=True),
        "instance2": nn.InstanceNorm2d(4, track_running_stats=True),
    },
}


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_operators_need_no_host_op_and_match_torch_at_other_sizes(family):
    model = Net(family, **FAMILIES[family]())
    traced = frontend.trace(model, torch.randn(2, 4, 8, 9))
    graph = traced.graph
    assert [node.attrs["call"].name for node in graph.nodes if node.op is ops.host] == []
    for other in (traced.wrap(lambda arrays: reference.run(graph, arrays)), traced.emit(graph)):
        assert_same(model, other, torch.randn(2, 4, 8, 9))
        assert_same(model, other, torch.randn(3, 4, 11, 7))


def test_torchs_own_transformer_runs_sequence_first_at_any_batch_and_length():
    layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu")
    model = Net(
        lambda m, x, hide: m.last(m.rms(m.layer(x, src_key_padding_mask=hide))),
        layer=layer,
        rms=nn.RMSNorm(8),
        last=nn.LayerNorm(8, bias=False),
    )
    traced = frontend.trace(model, (torch.randn(5, 2, 8), torch.zeros(2, 5, dtype=torch.bool)))
    program = Program(traced.graph)
    assert program.host_ops == ()
    assert_same(model, traced.wrap(program), torch.randn(6, 3, 8), torch.eye(3, 6).bool())
    assert_same(model, traced.wrap(program), torch.randn(4, 1, 8), torch.eye(1, 4).bool())


def test_a_program_in_core_aten_converts_too():
    model = Net(
        lambda m, x: m.fc(m.norm(m.body(x).flatten(1))).softmax(1),
        body=nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.MaxPool2d(2)
        ),
        norm=nn.LayerNorm(16),
        fc=nn.Linear(16, 3),
    )
    x = torch.randn(2, 3, 6, 6)
    traced = frontend.trace(torch.export.export(model, (x,)).run_decompositions(), x)
    program = Program(traced.graph)
    assert program.host_ops == ()
    assert_same(model, traced.wrap(program), x)
