"""What the training tests of both frameworks share."""

import graphq
from graphq.ir import ops


def precisions(model):
    return {layer.name: layer.precision for layer in graphq.report(model).layers}


def placement(model):
    """Every op of a quantized model, with which of its operands come from 8 bits."""
    return [
        (node.op.name, [x.op is ops.dequantize for x in node.inputs])
        for node in model._engine.graph.nodes
        if not node.is_const and node.op is not ops.dequantize
    ]


def weight_scales(model):
    graph = model._engine.graph
    return [node.inputs[1].inputs[1].value for node in graph.nodes if node.op in ops.WEIGHT_OPS]
