"""Small ONNX models in ONNX's own text form, and their answers in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import graphq
from graphq.ir import ops, reference
from graphq.patterns import DEFAULT, rewrite


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def model_of(inputs, nodes, outputs="y", opset=17, functions="", **constants):
    """``inputs`` and ``nodes`` are text. Outputs have no type; plain floats are float32."""
    domains = f'"" : {opset}, "com.microsoft" : 1' + (', "own" : 1' if functions else "")
    text = f"<ir_version: 10, opset_import: [{domains}]> m ({inputs}) => ({outputs}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f"{text} {functions}")
    for name, value in constants.items():
        array = np.asarray(value)
        if array.dtype == np.float64 and not isinstance(value, np.ndarray):
            array = array.astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def one_op(op, inputs, *operands, opset=17, outputs=1, **attrs):
    """After the ``inputs``, each operand is a constant, the name of an input, or None."""
    names = [
        x if isinstance(x, str) else "" if x is None else f"c{i}" for i, x in enumerate(operands)
    ]
    constants = {name: x for name, x in zip(names, operands, strict=True) if name[:1] == "c"}
    results = ["y", *(f"y{i}" for i in range(1, outputs))]
    model = model_of(inputs, "", ", ".join(results), opset, **constants)
    domain, _, op = op.rpartition(".")
    model.graph.node.append(helper.make_node(op, names, results, domain=domain, **attrs))
    return model


def in_runtime(model, *arrays):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays, strict=True)})


def host_ops(graph):
    return [node.op_name for node in graph.nodes if node.op is ops.host]


def assert_same(found, expected, tolerance=1e-4, message=""):
    found = found if isinstance(found, list | tuple) else [found]
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=message, strict=True)


def agreeing(model, *examples, hosts=(), tolerance=1e-4):
    """The rewritten graph, which like the traced one gives onnxruntime's answers.

    It is traced on the first example. No check comes between, which would mend a fault.
    """
    examples = [x if isinstance(x, tuple) else (x,) for x in examples]
    traced = graphq.trace(model, examples[0])
    text = onnx.printer.to_text(model.graph)
    assert hosts is None or host_ops(traced) == list(hosts), text
    rewritten = rewrite(traced, DEFAULT).graph
    for arrays in examples:
        expected = in_runtime(model, *arrays)
        for graph in (traced, rewritten):
            assert_same(reference.run(graph, arrays), expected, tolerance, text)
    return rewritten


def op_names(graph):
    return [node.op.name for node in graph.nodes if node.op.name not in ("input", "const")]


def decibels(exact, near):
    return 20 * np.log10(np.linalg.norm(exact) / (np.linalg.norm(near - exact) + 1e-20))


def network(middle="r = Relu(n)"):
    """Two convolutions and a classifier, with names as torch's older exporter gives them."""
    nodes = f"""
        ["/stem/Conv"] c = Conv <pads = [1, 1, 1, 1]> (x, w0, b0)
        ["/norm/BatchNormalization"] n = BatchNormalization(c, gain, b0, b0, gain)
        {middle}
        ["/blocks/blocks.0/conv/Conv"] d = Conv(r, w1)
        p = GlobalAveragePool(d)
        f = Flatten(p)
        ["/Gemm"] y = Gemm <transB = 1> (f, "head.weight")
    """
    weights = {"w0": floats(16, 3, 3, 3), "w1": floats(16, 16, 3, 3) / 8, "b0": floats(16)}
    weights |= {"gain": floats(16) ** 2 + 0.5, "head.weight": floats(8, 16)}
    return model_of("float[batch, 3, height, width] x", nodes, "float[batch, 8] y", **weights)
