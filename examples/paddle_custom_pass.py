"""A custom pass over a saved Paddle program: teach graphq ``stanh``, which it lacks.

From a shell: ``graphq optimize model.json -o out/model.json --rules paddle_custom_pass.py``.
"""

import tempfile
from pathlib import Path

import numpy as np

import graphq
from graphq.patterns import host, host_attrs, op, rule, value


@rule(host("stanh", value.x).named("result"))
def expand_scaled_tanh(x, result):
    """``b * tanh(a * x)``; the built-in rules then fold both factors into the weights."""
    attrs = host_attrs(result)
    return op.tanh(x * attrs["scale_a"]) * attrs["scale_b"]


def save_lenet(prefix):
    """Stands for a program that someone else saved."""
    import paddle
    from paddle import nn

    class ScaledTanh(nn.Layer):
        def forward(self, x):
            return paddle.stanh(x)

    model = nn.Sequential(
        nn.Conv2D(1, 6, 5), ScaledTanh(), nn.Conv2D(6, 16, 5), ScaledTanh(), nn.Conv2D(16, 10, 1)
    )
    model.eval()
    paddle.jit.save(model, str(prefix), [paddle.static.InputSpec([None, 1, 28, 28], name="image")])


def main():
    import paddle

    image = np.random.default_rng(0).standard_normal((2, 1, 28, 28), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "lenet"), Path(folder, "optimized")
        save_lenet(source)
        print(graphq.trace(source, image))

        fused = graphq.fuse(source, image, rules=expand_scaled_tanh)
        graphq.export(fused, result.with_suffix(".json"))
        print(graphq.trace(result, image))

        before, after = (paddle.jit.load(str(p))(paddle.to_tensor(image)) for p in (source, result))
        print(f"Run by stock Paddle, the two differ by {float((before - after).abs().max()):.1e}.")


if __name__ == "__main__":
    main()
