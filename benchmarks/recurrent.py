"""A two-layer bidirectional LSTM, beside float and the dynamic int8 of torch and onnxruntime.

    python benchmarks/recurrent.py --batches 1 16 --threads 1

Weights and inputs are seeded. The contestants take turns, and each time is the median of its calls.
"""

import argparse
import importlib.util
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn

import graphq


class Encoder(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.layers = getattr(nn, kind)(width, width, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layers(x)[0]


def saved_by_torch(model, folder):
    torch.save(model.state_dict(), path := folder / "model.pt")
    return model, path.stat().st_size


def with_torch(model, example, threads, folder):
    return saved_by_torch(model, folder)


def with_dynamic_torch(model, example, threads, folder):
    return saved_by_torch(torch.ao.quantization.quantize_dynamic(model, {nn.LSTM, nn.GRU}), folder)


def with_onnxruntime(model, example, threads, folder):
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    before, after = folder / "float.onnx", folder / "int8.onnx"
    free = {"x": {0: "batch", 1: "length"}}
    torch.onnx.export(model, example, before, input_names=["x"], dynamic_axes=free, dynamo=False)
    quantize_dynamic(before, after, per_channel=True)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    # Otherwise its idle threads would take the cores from the next contestant.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(after, settings)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), after.stat().st_size


def with_graphq(model, example, threads, folder):
    graphq.set_num_threads(threads)
    quantized = graphq.quantize(model, example, calibration=[torch.randn(16, *example.shape[1:])])
    graphq.save(quantized, path := folder / "model.graphq")
    return quantized, path.stat().st_size


CONTESTANTS = {
    "torch float": (with_torch, "torch"),
    "torch dynamic int8": (with_dynamic_torch, "torch.ao.quantization"),
    "onnxruntime dynamic int8": (with_onnxruntime, "onnxruntime"),
    "graphq": (with_graphq, "graphq"),
}


def median_seconds(models, x, clock, rounds, calls=5):
    """The first call of each turn finds the caches cold, and is not counted."""
    times = {name: [] for name in models}
    for _ in range(rounds):
        for name, model in models.items():
            model(x)
            for _ in range(calls):
                start = clock()
                model(x)
                times[name].append(clock() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kind", choices=["LSTM", "GRU"], default="LSTM")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    torch.set_grad_enabled(False)
    model, example = Encoder(args.kind, args.width).eval(), torch.randn(1, args.steps, args.width)
    models, sizes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, (build, module) in CONTESTANTS.items():
            if importlib.util.find_spec(module):
                models[name], sizes[name] = build(model, example, args.threads, Path(folder))
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(f"{'batch':7}{'contestant':26}{'ms':>8}{'speed-up':>10}{'dB':>7}{'file':>7}")
    for batch in args.batches:
        x = torch.randn(batch, args.steps, args.width)
        seconds, exact = median_seconds(models, x, clock, args.rounds), model(x)
        for name, run in models.items():
            decibels = 20 * (exact.norm() / (run(x) - exact).norm()).log10()
            speed, size = seconds["torch float"] / seconds[name], sizes[name] / sizes["torch float"]
            figures = f"{1e3 * seconds[name]:8.2f}{speed:10.2f}{decibels:7.1f}{size:7.0%}"
            print(f"{batch:<7}{name:26}{figures}")


if __name__ == "__main__":
    main()
