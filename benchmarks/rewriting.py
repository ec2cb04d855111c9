"""How long the whole rule library takes on large graphs: ``python benchmarks/rewriting.py``."""

import argparse
import time

import numpy as np

from graphq.ir import FLOAT, Graph, TensorType, ops, symbol
from graphq.patterns import DEFAULT, rewrite

RANDOM = np.random.default_rng(0)


def weights(*shape):
    return RANDOM.standard_normal(shape, FLOAT) / 4


def residual_block(x):
    def conv_norm(x):
        window = {"stride": (1, 1), "padding": ((1, 1), (1, 1)), "dilation": (1, 1)}
        y = ops.conv(x, weights(8, 8, 3, 3), weights(8), **window)
        return ops.batch_norm(y, weights(8), weights(8))

    return ops.relu(conv_norm(ops.relu(conv_norm(x))) + x)


def transformer_block(x):
    """Attention, norms and GELU are all spelled out, so nearly every op is rewritten."""
    batch, length, _ = x.shape

    def dense(x):
        return ops.matmul(x, weights(8, 8)) + weights(8)

    def norm(x):
        centred = x - ops.mean(x, axes=(2,))
        scaled = centred / ops.sqrt(ops.mean(centred**2, axes=(2,)) + 1e-5)
        return scaled * weights(8) + weights(8)

    def heads(axes):
        return ops.transpose(ops.reshape(dense(x), shape=(batch, length, 2, 4)), axes=axes)

    scores = ops.matmul(heads((0, 2, 1, 3)), heads((0, 2, 3, 1))) / 2
    attended = ops.matmul(ops.softmax(scores, axis=3), heads((0, 2, 1, 3)))
    x = norm(x + dense(ops.reshape(ops.transpose(attended, axes=(0, 2, 1, 3)), shape=x.shape)))
    y = dense(x)
    return norm(x + dense(y * 0.5 * (ops.erf(y / 2**0.5) + 1)))


def scalar_step(x):
    """After a linear op, every one of these folds into it, one at a time."""
    if x.op is ops.input_:
        x = ops.linear(x, weights(8, 8), weights(8))
    return x * 0.999 + 0.001


MODELS = {
    "residual CNN": (residual_block, (symbol("batch"), 8, symbol("height"), symbol("width"))),
    "transformer": (transformer_block, (symbol("batch"), symbol("length"), 8)),
    "scalar chain": (scalar_step, (symbol("batch"), 8)),
}


def op_count(graph):
    return sum(bool(node.inputs) for node in graph.nodes)


def stacked(block, shape, count):
    """Enough blocks for ``count`` ops."""
    x = ops.input_(name="x", type=TensorType(FLOAT, shape))
    y = block(x)
    each = op_count(Graph((x,), (block(y),))) - op_count(Graph((x,), (y,)))
    for _ in range(-(-count // each) - 1):
        y = block(y)
    return Graph((x,), (y,))


def measure(graph, repeats):
    """The least processor time of some runs, and the number of rewrites."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        counts = rewrite(graph, DEFAULT).counts
        times.append(time.process_time() - start)
    return min(times), sum(counts.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ops", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(f"{'graph':14}{'ops':>7}{'rewrites':>10}{'seconds':>9}{'a tenth':>9}{'ratio':>7}")
    for name, model in MODELS.items():
        tenth, _ = measure(stacked(*model, arguments.ops // 10), arguments.repeats)
        graph = stacked(*model, arguments.ops)
        seconds, rewrites = measure(graph, arguments.repeats)
        figures = f"{rewrites:10}{seconds:9.2f}{tenth:9.2f}{seconds / tenth:7.1f}"
        print(f"{name:14}{op_count(graph):7}{figures}")


if __name__ == "__main__":
    main()
