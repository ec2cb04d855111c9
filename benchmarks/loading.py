"""From a new process's first import to its first answer, beside onnxruntime.

python benchmarks/loading.py model.graphq inputs.npz [--onnx model.onnx]

graphq runs once with an empty cache, and then in turn with onnxruntime. The memory is the peak
resident size, which counts mapped weights in full.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile

PROCESS = """
import resource, sys, time
start, used = time.perf_counter(), time.process_time()
import numpy as np
path, arrays, threads = sys.argv[1], list(np.load(sys.argv[2]).values()), int(sys.argv[3])
if path.endswith(".onnx"):
    import onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, {x.name: array for x, array in zip(session.get_inputs(), arrays)})
else:
    import graphq
    graphq.set_num_threads(threads)
    graphq.load(path)(*arrays)
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
print([time.perf_counter() - start, time.process_time() - used, peak / 1e6])
"""


def show(title: str, runs: list[list[float]]) -> None:
    seconds, cpu, megabytes = map(statistics.median, zip(*runs, strict=True))
    print(f"{title:14}{seconds:7.3f} s{cpu:8.3f} s of CPU{megabytes:6.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("inputs", help="an .npz of the model's inputs, in order")
    parser.add_argument("--onnx", help="the same model for onnxruntime")
    parser.add_argument("--threads", default="2")
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "GRAPHQ_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"}

        def run(path: str) -> list[float]:
            command = [sys.executable, "-c", PROCESS, path, options.inputs, options.threads]
            return json.loads(subprocess.check_output(command, env=environment))

        show("graphq, cold", [run(options.model)])
        paths = [options.model, *([options.onnx] if options.onnx else [])]
        rounds = [list(map(run, paths)) for _ in range(options.runs)]
    for title, *runs in zip(("graphq, warm", "onnxruntime"), *rounds, strict=False):
        show(title, runs)


if __name__ == "__main__":
    main()
