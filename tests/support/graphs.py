"""Small graphs written by hand, and holding a rewrite of one to the NumPy reference."""

import zlib

import numpy as np

from graphq.ir import FLOAT, Graph, TensorType, ancestors, ops, reference, symbol
from graphq.ir.size import evaluate, symbols
from graphq.patterns import DEFAULT, RuleSet, rewrite

_RANDOM = np.random.default_rng(0)


def given(*shape, name="x", dtype=FLOAT):
    """An input. A string in ``shape`` is a run-time size."""
    sizes = tuple(symbol(size) if isinstance(size, str) else size for size in shape)
    return ops.input_(name=name, type=TensorType(np.dtype(dtype), sizes))


def reseed(seed):
    """Makes what follows independent of the tests that ran before."""
    _RANDOM.bit_generator.state = np.random.PCG64(seed).state


def normal(*shape):
    return np.asarray(_RANDOM.standard_normal(shape, FLOAT))


def conv(x, outputs=4, window=3, padding=1, groups=1, stride=1, layer="conv"):
    rank = x.rank - 2
    weight = normal(outputs, x.shape[1] // groups, *[window] * rank)
    geometry = {"stride": (stride,) * rank, "padding": ((padding, padding),) * rank}
    y = ops.conv(x, weight, normal(outputs), dilation=(1,) * rank, groups=groups, **geometry)
    return y.named(layer)


def conv_transpose(x, outputs=4, groups=1, layer="up"):
    weight = normal(x.shape[1], outputs // groups, 3, 3)
    geometry = {"stride": (2, 2), "padding": ((1, 1), (0, 0)), "output_padding": (1, 0)}
    y = ops.conv_transpose(x, weight, normal(outputs), dilation=(1, 1), groups=groups, **geometry)
    return y.named(layer)


def linear(x, outputs=4, layer="fc"):
    return ops.linear(x, normal(outputs, x.shape[-1]), normal(outputs)).named(layer)


def batch_norm(x, layer="bn"):
    return ops.batch_norm(x, normal(x.shape[1]), normal(x.shape[1])).named(layer)


def graph_of(*outputs):
    inputs = [node for node in ancestors(outputs) if node.op is ops.input_]
    return Graph(tuple(sorted(inputs, key=lambda node: node.attrs["name"])), outputs)


def arrays_for(graph, **sizes):
    """Random inputs. A run-time size that is not given is between 5 and 7."""
    for name in {name for x in graph.inputs for size in x.shape for name in symbols(size)}:
        sizes.setdefault(name, 5 + zlib.crc32(name.encode()) % 3)
    arrays = [normal(*(evaluate(size, sizes) for size in x.shape)) for x in graph.inputs]
    pairs = zip(graph.inputs, arrays, strict=True)
    return [array if x.dtype == FLOAT else (array > 0).astype(x.dtype) for x, array in pairs]


def op_names(graph):
    return [node.op.name for node in graph.nodes if node.op.name not in ("const", "input")]


def rewritten(*outputs, rules=DEFAULT, **sizes):
    """The graph of ``outputs`` after ``rules``, once it is seen to give the same answers."""
    graph = graph_of(*outputs)
    arrays = arrays_for(graph, **sizes)
    result = rewrite(graph, RuleSet(rules)).graph
    answers = zip(reference.run(result, arrays), reference.run(graph, arrays), strict=True)
    for found, expected in answers:
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        largest = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4 * largest)
    return result


def ops_after(*outputs, **options):
    return op_names(rewritten(*outputs, **options))


class FakeHost:
    """A host op that NumPy runs."""

    framework = "torch"

    def __init__(self, name, function, **attrs):
        self.name, self.function, self.attrs = name, function, attrs

    def __call__(self, arrays):
        results = self.function(*arrays, **self.attrs)
        return list(results) if isinstance(results, tuple) else [results]
