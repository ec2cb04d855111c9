"""Snake, ``x + sin(alpha * x) ** 2 / alpha``, as one op in a convolution's epilogue.

The rule serves torch and Paddle alike. This file also works as ``--rules examples/snake.py``.
"""

from graphq.patterns import const, elementwise, host, op, rule, value


@elementwise
def snake(x, alpha):
    return x + op.sin(alpha * x) ** 2 / alpha


@rule(snake.spelled_out(value.x, const.alpha) | host("vocoder.snake", value.x, const.alpha))
def fuse_snake(x, alpha):
    """Snake, written out or as a vocoder's own operator."""
    return snake(x, alpha)


def vocoder(channels=64, depth=4, custom_op=True):
    """Convolutions, each followed by Snake: a registered operator, or else plain arithmetic."""
    import torch

    def written_out(x: torch.Tensor, alpha: torch.Tensor) -> torch.Tensor:
        return x + torch.sin(alpha * x) ** 2 / alpha

    activation = written_out
    if custom_op:
        activation = torch.library.custom_op("vocoder::snake", written_out, mutates_args=())
        activation.register_fake(lambda x, alpha: torch.empty_like(x))

    class Snake(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.alpha = torch.nn.Parameter(0.5 + torch.rand(channels, 1))

        def forward(self, x):
            return activation(x, self.alpha)

    layers = []
    for _ in range(depth):
        layers += [torch.nn.Conv1d(channels, channels, 3, padding=1), Snake()]
    return torch.nn.Sequential(*layers, torch.nn.Conv1d(channels, 1, 3, padding=1)).eval()


def main():
    import torch

    import graphq

    model, x = vocoder(), torch.randn(1, 64, 512)
    for title, rules in (("Without the rule", ()), ("With it", fuse_snake)):
        quantized = graphq.quantize(model, x, rules=rules)
        error = (quantized(x) - model(x)).norm() / model(x).norm()
        print(f"{title}: host ops {graphq.report(quantized).host_ops}, error {error:.1%}")
    print(graphq.report(quantized))


if __name__ == "__main__":
    main()
