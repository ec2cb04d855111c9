"""What fusing Snake gains: ``python benchmarks/snake.py``."""

import argparse
import runpy
import timeit
from pathlib import Path

import torch

import graphq

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "snake.py"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=30)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    graphq.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)

    x = torch.randn(1, 64, arguments.length)
    custom, plain = (EXAMPLE["vocoder"](custom_op=flag) for flag in (True, False))
    models = {
        "float": custom,
        "int8, custom op, no rule": graphq.quantize(custom, x),
        "int8, custom op, fuse_snake": graphq.quantize(custom, x, rules=EXAMPLE["fuse_snake"]),
        "int8, written out, no rule": graphq.quantize(plain, x),
    }
    times = {name: [] for name in models}
    for _ in range(arguments.repeats):  # in turns, so that a busy spell slows all alike
        for name, model in models.items():
            times[name].append(timeit.timeit(lambda model=model: model(x), number=1))
    for name, model in models.items():
        hosts = "" if model is custom else f"  host ops: {len(graphq.report(model).host_ops)}"
        print(f"{name:30}{1e3 * min(times[name]):8.2f} ms{hosts}")


if __name__ == "__main__":
    main()
