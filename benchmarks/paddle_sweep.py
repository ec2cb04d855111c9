"""Quantize one model of every paddle.vision.models family, as a Layer and as a saved program.

    python benchmarks/paddle_sweep.py                    # all of them
    python benchmarks/paddle_sweep.py --small resnet18 LeNet

Weights are seeded, not trained, and a deep untrained network amplifies any noise. The first column
shows how much: it is the float model with nothing but its input rounded to 8 bits. The exit status
is 1 if a model fails, has a host op, has under 90% of its multiply-adds in integers or climbed to
float, or has under 20 dB.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle.vision import models

import graphq

MODELS = """
    LeNet alexnet vgg11 resnet18 resnext50_32x4d wide_resnet50_2 mobilenet_v1 mobilenet_v2
    mobilenet_v3_small shufflenet_v2_x0_5 squeezenet1_1 densenet121 googlenet inception_v3
"""
FIXED_SHAPES = {"LeNet": (1, 28, 28), "alexnet": (3, 224, 224), "googlenet": (3, 224, 224)}
BATCHES = 8
LEAST_DB = 20


def settled(name, images):
    """The model, with batch norms that have seen ``images``."""
    model = getattr(models, name)()
    for layer in model.sublayers():
        if hasattr(layer, "_momentum"):
            layer._momentum = 0.0
    with paddle.no_grad():
        model(paddle.to_tensor(images))
    model.eval()
    return model


def first(result):
    return np.asarray(paddle.utils.flatten(result)[0])


def sqnr(near, exact):
    return 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(first(near) - exact))


def measure(name, small):
    """The model's row, and whether it meets the targets."""
    paddle.seed(0)
    side = 96 if small else 224
    shape = FIXED_SHAPES.get(name, (3, side, side))
    images = np.random.default_rng(0).standard_normal((BATCHES + 1, *shape), np.float32)
    unseen, calibration = paddle.to_tensor(images[:1]), [image[None] for image in images[1:]]
    model = settled(name, images)
    exact, step = first(model(unseen)), unseen.abs().max() / 127
    rounded = sqnr(model((unseen / step).round() * step), exact)
    cells, met = [f"{rounded:.1f} dB"], True
    with tempfile.TemporaryDirectory() as folder:
        prefix = str(Path(folder, "model"))
        paddle.jit.save(model, prefix, [paddle.static.InputSpec([None, *shape])])
        for form in (model, prefix):
            quantized = graphq.quantize(form, calibration[0], calibration=calibration)
            report = graphq.report(quantized)
            hosts = ", ".join(sorted(set(report.host_ops))) or "none"
            ratio = sqnr(quantized(unseen), exact)
            met &= ratio >= LEAST_DB
            cells.append(f"{ratio:.1f} dB | {report.int8_fraction:.1%} | {hosts}")
            layers = report.layers
            climbed = sum(x.multiply_adds for x in layers if x.reason.startswith("needed in float"))
            met &= report.int8_fraction + climbed / sum(x.multiply_adds for x in layers) >= 0.9
            met &= not report.host_ops
    return " | ".join(cells), met


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help="names in paddle.vision.models; default: all")
    parser.add_argument("--small", action="store_true", help="96-pixel images where they fit")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if options.threads:
        graphq.set_num_threads(options.threads)
    print("| Model | 8-bit input | Layer | In int8 | Host ops | Program | In int8 | Host ops |")
    print("|---" * 8 + "|")
    missed = []
    for name in options.models or MODELS.split():
        try:
            row, met = measure(name, options.small)
        except Exception as error:
            row, met = f"failed: {error!r}", False
        print(f"| {name} | {row} |", flush=True)
        missed += [] if met else [name]
    return f"Missed: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
