"""Where a model's time goes: each kernel, with its share of this CPU's int8 peak.

    python benchmarks/by_kernel.py resnet50                   # a torchvision model, seeded weights
    python benchmarks/by_kernel.py model.graphq --inputs x.npz

The peak is measured here, on one core, as a loop of the target's dot product alone. A kernel that
needs fewer multiplications than its layer's nominal count can pass 100%.
"""

import argparse
import ctypes
import timeit

import numpy as np

import graphq
from graphq.ir import ACTIVATION, INT32, WEIGHT
from graphq.lowering import Program
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.memory import at_address
from graphq.lowering.microkernels import MatrixBytes, microkernel_for


def peak(target):
    """Multiply-adds per second."""
    rounds, f = 500_000, Function(1)
    microkernel = microkernel_for(target, (ACTIVATION, WEIGHT))
    is_matrix = isinstance(microkernel, MatrixBytes)
    dot, products = (microkernel.multiply, 8) if is_matrix else (microkernel.dot, 4)
    words = at_address(f.parameters[0], INT32)
    sums = [f.variable((words + i).load(target.lanes)) for i in range(target.registers * 3 // 4)]
    weights = words.load(target.lanes)
    with f.loop(0, rounds):
        # Each sum is also another's data, so that no product can be lifted out of the loop.
        for i, total in enumerate(sums):
            total.set(dot(total.get(), sums[(i + 1) % len(sums)].get(), weights))
    for i, total in enumerate(sums):
        (words + i).store(total.get())
    library, memory = Library([f.source()], target), np.ones(256, INT32)
    loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.addresses[0])
    seconds = min(timeit.repeat(lambda: loop(memory.ctypes.data), number=1, repeat=20))
    return rounds * len(sums) * target.lanes * products / seconds


def quantized(name):
    import torch
    import torchvision

    torch.manual_seed(0)
    images = torch.randn(8, 1, 3, 224, 224)
    model = torchvision.models.get_model(name).eval()
    return graphq.quantize(model, images[0], calibration=images), [images[0].numpy()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--inputs", help="for a .graphq file: an .npz of its inputs, in order")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    graphq.set_num_threads(args.threads)
    if args.inputs:
        model, arrays = graphq.load(args.model), list(np.load(args.inputs).values())
    else:
        model, arrays = quantized(args.model)
    program = Program(model._compiled.graph)
    runs = [program.profile(arrays) for _ in range(30)]
    seconds = np.median([[timing.seconds for timing in run] for run in runs], 0)
    most = peak(program.target) * args.threads
    print(f"{'kernel':16}{'us':>9}{'of time':>9}{'of peak':>9}  layers")
    for timing, time in zip(runs[0], seconds, strict=True):
        layers = ", ".join(dict.fromkeys(node.layer for node in timing.kernel.nodes if node.layer))
        shares = f"{time / seconds.sum():9.1%}{timing.multiply_adds / time / most:9.0%}"
        print(f"{timing.kernel.name:16}{time * 1e6:9.0f}{shares}  {layers[:60]}")
    share = sum(timing.multiply_adds for timing in runs[0]) / seconds.sum() / most
    total = f"{seconds.sum() * 1e3:.2f} ms on {program.target.name}"
    print(f"{total}: {share:.0%} of a peak of {most / 1e9:.0f} GMAC/s")


if __name__ == "__main__":
    main()
