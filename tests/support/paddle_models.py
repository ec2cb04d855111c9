"""Helpers for tests that build, save and run Paddle models."""

import contextlib

import numpy as np
import paddle
from paddle import inference, nn
from paddle.base.proto.framework_pb2 import ProgramDesc

import graphq


class Net(nn.Layer):
    """``Net(lambda m, x: m.conv(x), conv=...)``: a forward function and the layers it uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        settle(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def settle(model):
    """Seeded weights, and biases and norms that are far from the identity, in eval mode."""
    rng = np.random.default_rng(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            values = rng.normal(0, (np.prod(tensor.shape) / tensor.shape[0]) ** -0.5, tensor.shape)
        elif name.endswith(("_variance", "weight", "scale")):
            values = rng.uniform(0.5, 1.5, tensor.shape)
        else:
            values = rng.normal(0, 0.3, tensor.shape)
        tensor.set_value(values.astype(tensor.numpy().dtype))
    model.eval()
    return model


def randn(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def answers(model, *arrays):
    """A Layer's outputs, as a flat list of arrays."""
    with paddle.no_grad():
        result = model(*map(paddle.to_tensor, arrays))
    return [tensor.numpy() for tensor in paddle.utils.flatten(result)]


def sqnr(found, expected):
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    assert found.shape == expected.shape
    return 10 * np.log10((expected**2).sum() / max(((found - expected) ** 2).sum(), 1e-300))


def assert_same(found, expected, tolerance=1e-4):
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def predictor(path, int8=False):
    """Stock Paddle's default predictor, which uses oneDNN, for a .json or .pdmodel file."""
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    if int8:
        config.enable_onednn()
        config.enable_onednn_int8()
        config.enable_save_optim_model(True)
    return inference.create_predictor(config)


def int8_ops(path):
    """The ops that the last int8 predictor for ``path`` runs on int8 kernels."""
    (optimized,) = path.parent.glob("_optimized.pdmodel")
    ops = ProgramDesc.FromString(optimized.read_bytes()).blocks[0].ops
    return [op.type for op in ops if any(attr.s == "int8" for attr in op.attrs)]


def predict(runner, *arrays):
    for name, array in zip(runner.get_input_names(), arrays, strict=True):
        runner.get_input_handle(name).copy_from_cpu(array)
    runner.run()
    return [runner.get_output_handle(name).copy_to_cpu() for name in runner.get_output_names()]


def small_cnn():
    return settle(
        nn.Sequential(
            *(nn.Conv2D(3, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU()),
            *(nn.Conv2D(16, 16, 3, stride=2, groups=16), nn.BatchNorm2D(16), nn.ReLU()),
            nn.Conv2D(16, 8, 1),
        )
    )


def saved(model, prefix, shape, legacy=False):
    """The program file that Paddle itself writes for ``model``."""
    spec = [paddle.static.InputSpec(shape, "float32", "image")]
    form = paddle.pir_utils.OldIrGuard() if legacy else contextlib.nullcontext()
    with form, paddle.base.dygraph.guard():
        paddle.jit.save(model, str(prefix), spec)
    return prefix.with_suffix(".pdmodel" if legacy else ".json")


def op_names(graph):
    return [node.op.name for node in graph.nodes if node.inputs]


def precisions(quantized):
    return {layer.name: layer.precision for layer in graphq.report(quantized).layers}
