"""One network in both frameworks, in one process."""

import numpy as np
import paddle
import torch

import graphq
from tests.support.paddle_models import answers, randn, settle

TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var"}


def network(nn, base, suffix):
    conv, norm, pool = (getattr(nn, name + suffix) for name in ("Conv", "BatchNorm", "MaxPool"))

    class Network(base):
        def __init__(self):
            super().__init__()
            self.stem, self.stem_bn = conv(3, 16, 3, padding=1), norm(16)
            self.depthwise, self.bn = conv(16, 16, 3, padding=1, groups=16), norm(16)
            self.act, self.pool = nn.Hardswish(), pool(2)
            self.squeeze = getattr(nn, f"AdaptiveAvgPool{suffix}")(1)
            self.norm, self.fc = nn.LayerNorm(16), nn.Linear(16, 10)

        def forward(self, x):
            x = nn.functional.relu(self.stem_bn(self.stem(x)))
            x = self.pool(self.act(self.bn(self.depthwise(x))) + x)
            return self.fc(self.norm(self.squeeze(x).flatten(1)))

    return Network()


def test_both_frameworks_give_the_same_graph_and_the_same_int8_result():
    ours, theirs = (
        settle(network(paddle.nn, paddle.nn.Layer, "2D")),
        network(torch.nn, torch.nn.Module, "2d"),
    )
    for name, tensor in ours.state_dict().items():
        layer, _, key = name.partition(".")
        array = tensor.numpy().T if name == "fc.weight" else tensor.numpy()
        getattr(getattr(theirs, layer), TORCH_NAMES.get(key, key)).data = torch.tensor(array)
    x = randn(4, 3, 12, 12)
    pairs = [(ours, paddle.to_tensor(x)), (theirs.eval(), torch.tensor(x))]

    first, second = (graphq.fuse(*pair)._compiled.graph for pair in pairs)
    in_paddle, in_torch = (graphq.quantize(*pair) for pair in pairs)

    assert str(first) == str(second)
    np.testing.assert_allclose(answers(in_paddle, x)[0], in_torch(pairs[1][1]), atol=1e-5)
