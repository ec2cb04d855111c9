"""RepVGG trains three branches side by side; two rules merge them into one convolution.

The built-in rules first fold each branch's batch norm, and these rules take it from there.
"""

import numpy as np

from graphq.patterns import const, op, require, rule, value

x = value.x
WIDE = op.conv(
    x,
    const.weight.where(shape=(None, None, 3, 3)),
    const.bias,
    padding=((1, 1), (1, 1)),
    dilation=(1, 1),
).named("wide")
NARROW = op.conv(
    x, const.centre.where(shape=(None, None, 1, 1)), const.shift, padding=((0, 0), (0, 0))
).named("narrow")


def with_centre(weight, centre):
    return weight + np.pad(centre, [(0, 0), (0, 0), (1, 1), (1, 1)])


@rule(WIDE + NARROW)
def merge_narrow_branch(x, wide, weight, bias, narrow, centre, shift):
    """A 1x1 convolution beside a 3x3 one joins the centre of its window."""
    require(wide.shape == narrow.shape, "both branches must give one shape")
    for key in ("stride", "groups"):
        require(wide.attrs[key] == narrow.attrs[key], f"both branches must have the same {key}")
    return wide.with_inputs(x, with_centre(weight, centre), bias + shift)


@rule(WIDE + op.batch_norm(x, const.scale, const.shift))
def merge_identity_branch(x, wide, weight, bias, scale, shift):
    """A batch norm of the input is a 1x1 convolution with a diagonal weight."""
    require(wide.shape == x.shape, "the convolution must keep its input's shape")
    channels, per_group = weight.shape[:2]
    diagonal = np.eye(per_group)[np.arange(channels) % per_group] * scale[:, None]
    return wide.with_inputs(x, with_centre(weight, diagonal[..., None, None]), bias + shift)


def repvgg(channels=(16, 16, 32, 32), groups=1):
    import torch
    from torch import nn

    def norm(width):
        layer = nn.BatchNorm2d(width)
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            nn.init.uniform_(tensor, 0.5, 1.5)
        return layer

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            options = {"stride": 1 if inputs == outputs else 2, "groups": groups, "bias": False}
            self.wide = nn.Sequential(
                nn.Conv2d(inputs, outputs, 3, padding=1, **options), norm(outputs)
            )
            self.narrow = nn.Sequential(nn.Conv2d(inputs, outputs, 1, **options), norm(outputs))
            self.identity = norm(outputs) if inputs == outputs else None

        def forward(self, x):
            y = self.wide(x) + self.narrow(x)
            return torch.relu(y if self.identity is None else y + self.identity(x))

    return nn.Sequential(*map(Block, channels, channels[1:])).eval()


def main():
    import torch

    import graphq
    from graphq.patterns import check

    model, image = repvgg(), torch.randn(1, 16, 32, 32)
    rules = [merge_narrow_branch, merge_identity_branch]
    print(check(rules, model, image).graph)
    print(graphq.report(graphq.quantize(model, image, rules=rules)))


if __name__ == "__main__":
    main()
