"""Time saved Paddle programs in int8 beside stock Paddle's default predictor.

    python benchmarks/paddle_programs.py ocr_cls --shape 1,3,48,192
    python benchmarks/paddle_programs.py model_dir --inputs batches.npy --threads 2

Without --inputs, the program is calibrated and timed on seeded noise, which says little of its
accuracy. The two take turns, and each figure is the median of the turns' best calls. The exit
status is 1 if a program has a host op, or is under --least times as fast.
"""

import argparse
import statistics
import sys
import time

import numpy as np
from paddle import inference

import graphq
from graphq.frontends.paddle.saved.source import source_files

TURNS, CALLS, BATCHES = 30, 10, 32


def stock_predictor(path, threads):
    files = source_files(path)
    config = inference.Config(*map(str, files if files[1:] else [files[0].parent]))
    config.disable_glog_info()
    config.set_cpu_math_library_num_threads(threads)
    predictor = inference.create_predictor(config)

    def run(x):
        predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
        predictor.run()
        return [predictor.get_output_handle(y).copy_to_cpu() for y in predictor.get_output_names()]

    return run


def best(model, x):
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        model(x)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def measure(path, batches, threads):
    """Paddle's milliseconds, graphq's, and graphq's report."""
    quantized = graphq.quantize(path, batches[0], calibration=list(batches[1:]))
    models = stock_predictor(path, threads), quantized
    turns = [[best(model, batches[0]) for model in models] for _ in range(TURNS)]
    return *map(statistics.median, zip(*turns, strict=True)), graphq.report(quantized)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("programs", nargs="+", help="files, prefixes or folders; one input each")
    parser.add_argument("--shape", default="1,3,48,192")
    parser.add_argument("--inputs", help="a .npy file with batches along its first axis")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--least", type=float, default=3)
    options = parser.parse_args()
    graphq.set_num_threads(options.threads)
    shape = BATCHES, *map(int, options.shape.split(","))
    noise = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    batches = np.load(options.inputs) if options.inputs else noise
    print("| Program | Paddle, ms | graphq, ms | Speed-up | In int8 | Host ops |")
    print("|---" * 6 + "|")
    missed = []
    for path in options.programs:
        stock, own, report = measure(path, batches, options.threads)
        hosts = ", ".join(sorted(set(report.host_ops))) or "none"
        figures = f"{stock:.2f} | {own:.2f} | {stock / own:.1f}x | {report.int8_fraction:.0%}"
        print(f"| {path} | {figures} | {hosts} |", flush=True)
        missed += [path] if report.host_ops or stock < options.least * own else []
    return f"Missed: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
