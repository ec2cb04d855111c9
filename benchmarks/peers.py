"""Latency, quantization time and peak memory, beside float and whichever peers are installed.

    python benchmarks/peers.py resnet18 resnet50 --batch 16

Models are torchvision's, with seeded weights. Each contestant gets a new process and, for graphq,
an empty code cache. Peak memory is the whole process's, the framework and quantizing included.
"""

import argparse
import importlib.util
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torchvision

import graphq


def with_torch(model, batches, threads, folder):
    return model


def with_graphq(model, batches, threads, folder):
    os.environ["GRAPHQ_CACHE_DIR"] = str(folder)
    graphq.set_num_threads(threads)
    return graphq.quantize(model, batches[0], calibration=batches)


def with_openvino(model, batches, threads, folder):
    import nncf
    import openvino

    converted = openvino.convert_model(model, example_input=batches[0], input=batches[0].shape)
    small = nncf.quantize(converted, nncf.Dataset(batches), subset_size=len(batches))
    compiled = openvino.compile_model(small, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return lambda x: compiled(x.numpy())


def with_onnxruntime(model, batches, threads, folder):
    import onnxruntime
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    class Batches(CalibrationDataReader):
        left = iter(batches)

        def get_next(self):
            return next(({"x": x.numpy()} for x in self.left), None)

    before, after = folder / "float.onnx", folder / "int8.onnx"
    torch.onnx.export(model, (batches[0],), before, input_names=["x"], verbose=False)
    quantize_static(before, after, Batches(), per_channel=True, activation_type=QuantType.QUInt8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(after, settings)
    return lambda x: session.run(None, {"x": x.numpy()})


CONTESTANTS = {
    "float": (with_torch, ()),
    "graphq": (with_graphq, ()),
    "openvino": (with_openvino, ("openvino", "nncf")),
    "onnxruntime": (with_onnxruntime, ("onnxruntime", "onnxscript")),
}


def measure(name, contestant, args):
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    model = torchvision.models.get_model(name).eval()
    batches = [torch.randn(args.batch, 3, 224, 224) for _ in range(args.calibration)]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        run = CONTESTANTS[contestant][0](model, batches, args.threads, Path(folder))
        run(batches[0])
        ready = time.perf_counter() - start
        latency = statistics.median(timeit.repeat(lambda: run(batches[0]), number=1, repeat=30))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{name:20}{contestant:12}{latency * 1e3:10.2f}{ready:12.1f}{megabytes:9.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=["resnet18", "resnet50"])
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--calibration", type=int, default=1, help="how many batches")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    installed = [c for c in args.only if all(map(importlib.util.find_spec, CONTESTANTS[c][1]))]
    print(f"{'model':20}{'contestant':12}{'ms':>10}{'quantize s':>12}{'peak MB':>9}")
    for name in args.models:
        for contestant in installed:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, name, contestant, args).result(), flush=True)


if __name__ == "__main__":
    main()
