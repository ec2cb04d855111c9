"""Each op: traced at one size, it is right at another, also when emitted and exported."""

import paddle
import pytest
from paddle import nn
from paddle.nn import functional as F

from graphq.export.paddle.writer import export_program
from graphq.frontend import trace
from graphq.ir import reference
from tests.support.paddle_models import Net, answers, assert_same, predict, predictor, randn

SIZES = {
    "image": ((1, 4, 8, 12), (3, 4, 8, 12)),
    "odd": ((2, 4, 8, 12), (1, 4, 11, 9)),
    "nhwc": ((1, 8, 12, 4), (3, 11, 9, 4)),
    "signal": ((1, 4, 10), (3, 4, 13)),
    "tokens": ((1, 10, 4), (3, 7, 4)),
    "volume": ((1, 4, 4, 6, 6), (2, 4, 5, 7, 8)),
    "rows": ((1, 4), (5, 4)),
}
NHWC = {"data_format": "NHWC"}

LAYERS = {
    "odd": [
        "nn.Conv2D(4, 6, 3, stride=2, padding=1, groups=2)",
        "nn.Conv2D(4, 8, 3, groups=4, bias_attr=False)",
        "nn.Conv2D(4, 6, (2, 4), padding='same')",
        "nn.Conv2D(4, 6, 3, stride=2, padding='same')",
        "nn.Conv2D(4, 6, 3, dilation=2, padding='same')",
        "nn.Conv2D(4, 6, 3, dilation=2, padding='valid')",
        "nn.Conv2D(4, 6, 3, padding=[0, 1, 2, 3])",
        "nn.Conv2D(4, 6, 3, padding=2, padding_mode='reflect')",
        "nn.Conv2D(4, 6, 3, padding=1, padding_mode='replicate')",
        "nn.Conv2D(4, 6, 3, padding=1, padding_mode='circular')",
        "nn.Conv2DTranspose(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2)",
        "nn.Conv2DTranspose(4, 4, 2, stride=2, groups=4)",
        "nn.Conv2DTranspose(4, 6, 3, stride=2, padding='same')",
        "nn.Conv2DTranspose(4, 6, 3, dilation=2, padding=[0, 1, 2, 1])",
        "nn.BatchNorm2D(4)",
        "nn.BatchNorm(4, act='relu')",
        "nn.BatchNorm2D(4, weight_attr=False, bias_attr=False)",
        "nn.GroupNorm(2, 4)",
        "nn.InstanceNorm2D(4)",
        "nn.PReLU(4)",
        "nn.PReLU()",
        "nn.MaxPool2D(3, 2, 1)",
        "nn.MaxPool2D(3, 2, ceil_mode=True)",
        "nn.MaxPool2D(2, 2, ceil_mode=True)",
        "nn.MaxPool2D(3, 2, 'same')",
        "nn.AvgPool2D(3, 2, 1)",
        "nn.AvgPool2D(3, 2, 'same')",
        "nn.AvgPool2D(3, 2, 1, exclusive=False, ceil_mode=True)",
        "nn.AvgPool2D(2, 2, ceil_mode=True)",
        "nn.AdaptiveAvgPool2D(1)",
        "nn.AdaptiveAvgPool2D((3, 5))",
        "nn.AdaptiveMaxPool2D((3, 5))",
        "nn.AdaptiveMaxPool2D(1)",
        "nn.Upsample(scale_factor=2)",
        "nn.Upsample(scale_factor=1.5)",
        "nn.Upsample(size=(5, 17))",
        "nn.Upsample(scale_factor=2, mode='bilinear')",
        "nn.Upsample(scale_factor=0.5, mode='bilinear')",
        "nn.Upsample(size=(5, 17), mode='bilinear', align_mode=1)",
        "nn.Upsample(scale_factor=2, mode='bilinear', align_corners=True)",
        "nn.Upsample(size=(5, 17), mode='bicubic')",
        "nn.Pad2D([1, 2, 3, 0], value=0.5)",
        "nn.PixelShuffle(2)",
        "nn.ChannelShuffle(2)",
        "nn.Dropout(0.3, mode='downscale_in_infer')",
        "nn.Dropout2D(0.3)",
    ],
    "image": ["nn.PixelUnshuffle(2)"],
    "nhwc": [
        "nn.Sequential(nn.Conv2D(4, 6, 3, padding=1, **NHWC), nn.BatchNorm2D(6, **NHWC))",
        "nn.Conv2D(4, 4, 3, padding=1, padding_mode='reflect', groups=4, **NHWC)",
        "nn.Conv2DTranspose(4, 6, 3, stride=2, **NHWC)",
        "nn.Sequential(nn.Linear(4, 4), nn.AvgPool2D(2, **NHWC), nn.PReLU(4, **NHWC))",
        "nn.Sequential(nn.GroupNorm(2, 4, **NHWC), nn.Upsample(scale_factor=2, **NHWC))",
    ],
    "signal": [
        "nn.Sequential(nn.Conv1D(4, 6, 3, padding=1), nn.BatchNorm1D(6), nn.MaxPool1D(2))",
        "nn.Conv1D(4, 6, 4, padding='same')",
        "nn.Conv1D(4, 4, 3, padding=2, padding_mode='reflect', groups=4)",
        "nn.Conv1DTranspose(4, 6, 3, stride=2)",
        "nn.Sequential(nn.AvgPool1D(3, 2, 1), nn.AdaptiveAvgPool1D(3), nn.AdaptiveMaxPool1D(2))",
        "nn.Upsample(scale_factor=2, mode='linear', data_format='NCW')",
    ],
    "volume": [
        "nn.Sequential(nn.Conv3D(4, 6, 3, padding=1), nn.BatchNorm3D(6), nn.MaxPool3D(2))",
        "nn.Conv3DTranspose(4, 6, 2, stride=2)",
        "nn.Sequential(nn.AvgPool3D(2, 1), nn.AdaptiveAvgPool3D(2))",
        "nn.Upsample(scale_factor=2, mode='trilinear', data_format='NCDHW')",
    ],
    "tokens": [
        "nn.Conv1D(4, 6, 3, data_format='NLC')",
        "nn.LayerNorm(4)",
        "nn.TransformerEncoderLayer(4, 2, 8, activation='gelu')",
    ],
    "rows": ["nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1D(7))"],
}

EXPRESSIONS = {
    "odd": [
        "[f(x) for f in (F.relu, F.relu6, F.hardswish, F.hardsigmoid, F.swish, F.mish)]",
        "[f(x) for f in (F.sigmoid, F.tanh, F.gelu, F.elu, F.selu, F.celu, F.leaky_relu)]",
        "[f(x) for f in (F.softplus, F.softsign, F.hardtanh, F.log_sigmoid, F.tanhshrink)]",
        "[f(x) for f in (F.softshrink, F.hardshrink, F.softmax, F.log_softmax, F.normalize)]",
        "[F.gelu(x, True), F.softplus(x, 2, 1), x.clip(-1, 0.5), x.clip(min=0), F.glu(x, 1)]",
        "[f(x) for f in (paddle.abs, paddle.sin, paddle.cos, paddle.erf, paddle.sign)]",
        "[f(x * x + 1) for f in (paddle.log, paddle.log2, paddle.log10, paddle.log1p)]",
        "[x.abs().sqrt(), (x * x + 1).rsqrt(), x.exp(), x.expm1(), x.square(), x.reciprocal()]",
        "[x.floor(), x.ceil(), ((x * 4).floor() / 2).round(), x**3, 1 / (x * x + 1), 1 - x]",
        "[paddle.maximum(x, -x), paddle.minimum(x, x[:1]), paddle.add_n([x, x]), x / x.exp()]",
        "[x > 0, x >= x, x != 0, ~(x < 0) & (x <= 1), (x > 1) | (x == 0), (x > 2).any(1)]",
        "[paddle.where(x > 0, x, 2 * x), x.masked_fill(x > 0, 3.0), (x * 3).cast('int32')]",
        "[x.mean(), x.mean([2, 3]), x.sum(-1, keepdim=True), x.max(1), x.amin([0, 2]), x.var(1)]",
        "[x.argmax(1), x.argmin(-1, keepdim=True), x.cumsum(2), (x > 0).sum(1)]",
        "[x.flatten(1), x.reshape([0, 2, -1]), x.unsqueeze([0, -1]).squeeze(0), x.T]",
        "[x[:, 1], x[:, -1], x[..., 1:-1], x[:, :, ::2], x[:, :, -3:, None], x[..., ::-1]]",
        "[*x.split(2, 1), *x.split([1, -1], 3), *x.unbind(1), *paddle.unstack(-x, 1)]",
        "[paddle.concat([x, -x], -1), paddle.stack([x, -x], 2), x.tile([1, 2, 1, 3])]",
        "[x.flip([1, 3]), x.roll([2, -1], [2, 3]), x.repeat_interleave(2, 2)]",
        "[x[:, :1].expand([-1, 3, -1, -1]), x[:, :1].expand_as(x), paddle.ones_like(x)]",
        "[x.tril(1), x.triu(-1), F.pad(x, [0, 0, 1, 0, 1, 1, 2, 2])]",
        "[x.index_select(paddle.to_tensor([2, 0]), 1), x.gather(paddle.to_tensor([3, 3]), 2)]",
        "F.interpolate(F.avg_pool2d(x, 2), x.shape[2:], mode='bilinear') + x",
        "F.interpolate(x, paddle.shape(x)[2:] * 2)",
        "x + paddle.arange(x.shape[3]).cast('float32') + paddle.ones([x.shape[2], 1])",
        "x.reshape([x.shape[0], 2, x.shape[1] // 2 * x.shape[2], x.shape[3]]) / x.shape[3]",
        "F.pad(x, [0, -x.shape[3] % 4, 0, -x.shape[2] % 4])",
        "x[:, :, : x.shape[2] // 2]",
    ],
    "tokens": [
        "[x @ x.transpose([0, 2, 1]), paddle.matmul(x, x, True), x @ paddle.ones([4])]",
        "[paddle.einsum('bik,bjk->bji', x, -x), paddle.bmm(x.mT, x)]",
        "[paddle.einsum('...ik,...jk', x, -x), paddle.einsum('bik->kb', x)]",
        "paddle.einsum('bik,bjk->bij', x, x[:, :, :1])",
        "F.scaled_dot_product_attention(*[x.reshape([0, 0, 2, 2])] * 3, is_causal=True)",
        "F.embedding((x > 0).cast('int64'), paddle.to_tensor([[1.0, 2], [3, 4]]), padding_idx=0)",
    ],
}
CASES = [
    pytest.param(kind, text, table is LAYERS, id=text)
    for table in (LAYERS, EXPRESSIONS)
    for kind, texts in table.items()
    for text in texts
]


def build(text, is_layer):
    names = {"nn": nn, "F": F, "paddle": paddle, "NHWC": NHWC}
    if is_layer:
        return Net(lambda m, x: m.layer(x), layer=eval(text, names))
    return Net(eval(f"lambda m, x: {text}", names))


@pytest.mark.parametrize(("kind", "text", "is_layer"), CASES)
def test_op_is_right_at_another_size(kind, text, is_layer, tmp_path):
    model = build(text, is_layer)
    example, other = (randn(*shape) for shape in SIZES[kind])
    traced = trace(model, example)
    expected = answers(model, other)

    assert [node for node in traced.graph.nodes if node.op.name == "host"] == []
    assert_same(reference.run(traced.graph, [other]), expected)
    assert_same(answers(traced.emit(traced.graph), other), expected)
    for path in (tmp_path / "pir.json", tmp_path / "legacy.pdmodel"):
        names = [f"y{index}" for index in range(len(expected))]
        for file, data in export_program(traced.graph, path, names).items():
            file.write_bytes(data)
        assert_same(predict(predictor(path), other), expected)
        assert_same(reference.run(trace(path, example).graph, [other]), expected)
