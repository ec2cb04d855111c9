"""Many threads calling one loaded model: are the answers right, and does memory stay flat?

python benchmarks/serving.py model.graphq --shape 1,3,32,32 --shape 2,3,17,40
"""

import argparse
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import graphq

ROUNDS = 10


def peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .graphq file with one float input and one output")
    parser.add_argument("--shape", action="append", required=True)
    parser.add_argument("--threads", type=int, default=8)
    parser.add_argument("--calls", type=int, default=100_000, help="by each thread")
    options = parser.parse_args()

    model, rng = graphq.load(options.model), np.random.default_rng(0)
    shapes = [tuple(map(int, shape.split(","))) for shape in options.shape]
    inputs = [rng.standard_normal(shape, np.float32) for shape in shapes * 4]
    answers = [model(x).tobytes() for x in inputs]

    def wrong_answers(seed: int) -> int:
        picks = np.random.default_rng(seed).integers(len(inputs), size=options.calls // ROUNDS)
        return sum(model(inputs[pick]).tobytes() != answers[pick] for pick in picks)

    wrong, start = 0, time.perf_counter()
    with ThreadPoolExecutor(options.threads) as pool:
        for done in range(1, ROUNDS + 1):
            seeds = range(done * options.threads, (done + 1) * options.threads)
            wrong += sum(pool.map(wrong_answers, seeds))
            calls = options.calls // ROUNDS * options.threads * done
            print(
                f"{calls:9,} calls  {wrong} wrong  peak memory {peak_megabytes():.1f} MB  "
                f"{time.perf_counter() - start:.0f} s",
                flush=True,
            )
    sys.exit(wrong > 0)


if __name__ == "__main__":
    main()
