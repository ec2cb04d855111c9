"""Small models against float, and how time and memory follow the size of the input.

python benchmarks/scaling.py
"""

import itertools
import pickle
import statistics
import time
import timeit
import tracemalloc

import torch
import torchvision
import transformers
from torch import nn

import graphq


def seconds(model, x, repeat=30):
    model(x)
    return statistics.median(timeit.repeat(lambda: model(x), number=1, repeat=repeat))


def peak_bytes(action, *arguments):
    """The most that NumPy and Python allocate during ``action``."""
    tracemalloc.start()
    action(*arguments)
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


def larger_inputs(q, x):
    def costs(x):
        unused = pickle.loads(pickle.dumps(q))
        return seconds(q, x, 9), peak_bytes(unused, x)

    base = costs(x)
    for name, shape in (("batch", (10, 3, 224, 224)), ("pixels", (1, 3, 448, 1120))):
        slower, larger = (a / b for a, b in zip(costs(torch.randn(shape)), base, strict=True))
        print(f"ten times the {name}: {slower:.1f} times the time, {larger:.1f} times the memory")


def new_sizes(name, q, inputs):
    """``inputs`` are of 1,000 different sizes."""
    extra = [timeit.timeit(lambda x=x: q(x), number=1) - seconds(q, x, 1) for x in inputs[:40]]
    print(f"{name}, planning for a new size: {statistics.median(extra) * 1e3:.1f} ms")
    q(inputs[-1])
    for count in (250, 1000):
        used = peak_bytes(lambda some: all(q(x) is not None for x in some), inputs[:count])
        print(f"{name}, {count} different sizes: {used / 1e6:.1f} MB more")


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
        used = peak_bytes(lambda data: graphq.quantize(model, x, calibration=data), batches)
        print(f"ResNet-50, calibrating on {count} batches: {used / 1e6:.0f} MB")

    q = graphq.quantize(model, x)
    larger_inputs(q, x)
    sides = itertools.product(range(32, 72), range(32, 57))
    new_sizes("ResNet-50", q, [torch.randn(1, 3, *size) for size in sides])

    model = transformers.DistilBertModel(transformers.DistilBertConfig()).eval()
    shapes = itertools.product(range(1, 21), range(2, 52))
    texts = [torch.randint(1000, shape) for shape in shapes]
    new_sizes("DistilBERT", graphq.quantize(model, texts[20]), texts)

    time.sleep(0.5)
    start = time.process_time()
    time.sleep(2)
    print(f"idle for 2 s: {(time.process_time() - start) * 1e3:.1f} ms of CPU")


if __name__ == "__main__":
    main()
