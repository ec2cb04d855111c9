import numpy as np
import torch

import graphq
from graphq.ir import ops


def batches(*shape, count=8, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(*shape, generator=generator) for _ in range(count)]


def in_one_step(model, data, **options):
    return graphq.quantize(model, data[0], calibration=data, **options)


def in_two_steps(model, data, **options):
    prepared = graphq.prepare(model, data[0], **options)
    for batch in data:
        prepared(batch)
    return graphq.convert(prepared)


def int8_layers(quantized):
    return [layer.name for layer in graphq.report(quantized).layers if layer.precision == "int8"]


def scales(quantized):
    return {layer.name: layer.scales for layer in graphq.report(quantized).layers}


def nodes(quantized, op):
    return [node for node in quantized._runner.graph.nodes if node.op is op]


def fixed_scales(quantized):
    """The scale and zero point of each activation that is quantized by constants."""
    found = [node.inputs[1:] for node in nodes(quantized, ops.quantize)]
    return [(scale.value, zero.value) for scale, zero in found if scale.is_const]


def sqnr(model, quantized, *inputs):
    with torch.no_grad():
        exact, near = (np.asarray(each(*inputs), np.float64) for each in (model, quantized))
    return 10 * np.log10((exact**2).sum() / max(((exact - near) ** 2).sum(), 1e-30))
