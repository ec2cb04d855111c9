"""Small models against float, and how time and memory follow the size of the input.

python benchmarks/scaling.py
"""

import itertools
import statistics
import time
import timeit
import tracemalloc

import torch
import torchvision
from torch import nn

import graphq


def seconds(model, x, repeat=30):
    model(x)
    return statistics.median(timeit.repeat(lambda: model(x), number=1, repeat=repeat))


def peak_bytes(action):
    """The most that NumPy and Python allocate during ``action``."""
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def small_models():
    """The kinds of network on which int8 is often slower than float."""
    strided = [nn.Sequential(nn.Conv2d(n, 16, 3, 2, 1), nn.ReLU()) for n in (3, 16, 16, 16, 16)]
    mobile = nn.Sequential(
        nn.Conv2d(32, 32, 3, padding=1, groups=32),
        nn.Hardswish(),
        torchvision.ops.SqueezeExcitation(32, 8, scale_activation=nn.Hardsigmoid),
        nn.Conv2d(32, 32, 1),
    )
    layers = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)]
    yield "five strided convolutions", nn.Sequential(*strided), torch.randn(1, 3, 224, 224)
    yield "depthwise with squeeze-excite", mobile, torch.randn(1, 32, 56, 56)
    yield "three-layer MLP of width 64", nn.Sequential(*layers), torch.randn(1, 64)


def main():
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, model, x in small_models():
        q = graphq.quantize(model.eval(), x, calibration=[torch.randn_like(x) for _ in range(64)])
        after, before = seconds(q, x, 500), seconds(model, x, 500)
        print(f"{name}: {before * 1e6:.0f} us in float, {after * 1e6:.0f} us in int8")

    model, x = torchvision.models.resnet50().eval(), torch.randn(1, 3, 224, 224)
    for count in (4, 40):
        batches = (torch.randn_like(x) for _ in range(count))
        used = peak_bytes(lambda b=batches: graphq.quantize(model, x, calibration=b))
        print(f"ResNet-50, calibrating on {count} batches: {used / 1e6:.0f} MB")

    q = graphq.quantize(model, x)
    base = seconds(q, x)
    for name, large in (("batch", (10, 3, 224, 224)), ("pixels", (1, 3, 448, 1120))):
        ratio = seconds(q, torch.randn(large), 5) / base
        print(f"ten times the {name}: {ratio:.1f} times the time")

    sizes = [torch.randn(1, 3, *size) for size in itertools.product(range(32, 72), range(32, 57))]
    extra = [timeit.timeit(lambda x=x: q(x), number=1) - seconds(q, x, 1) for x in sizes[:40]]
    print(f"planning for a new size: {statistics.median(extra) * 1e3:.1f} ms")
    for count in (250, 1000):
        used = peak_bytes(lambda count=count: all(q(x) is not None for x in sizes[:count]))
        print(f"{count} different sizes: {used / 1e6:.1f} MB more")

    time.sleep(0.5)
    start = time.process_time()
    time.sleep(2)
    print(f"idle for 2 s: {(time.process_time() - start) * 1e3:.1f} ms of CPU")


if __name__ == "__main__":
    main()
