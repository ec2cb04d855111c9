"""A portable model's ONNX export on onnxruntime and OpenVINO: which kernels, and how close?

python benchmarks/onnx_export.py portable.graphq inputs.npz

Without VNNI or AMX both runtimes add pairs of products in 16 bits, which saturate unless the
weights have 7 bits. Every row is measured against graphq's own answer, with 8 bits.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import graphq
from graphq.cli.data import Batches
from graphq.cli.images import Images

INT8_KERNELS = ("QLinearConv", "QLinearMatMul", "MatMulIntegerToFloat", "QGemm")
FLOAT_KERNELS = ("Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulNBits")


def with_onnxruntime(path, exact=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    session = onnxruntime.InferenceSession(path, options)
    kinds = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    names = [value.name for value in session.get_inputs()]
    return (
        lambda batch: session.run(None, dict(zip(names, batch, strict=True)))[0],
        Counter(kind for kind in kinds if kind in INT8_KERNELS + FLOAT_KERNELS),
    )


def with_openvino(path):
    sys.modules["openvino_telemetry"] = None  # or the import reports its use
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    model = openvino.Core().compile_model(path, "CPU", settings)
    facts = [op.get_rt_info() for op in model.get_runtime_model().get_ops()]
    kinds = [
        (fact["layerType"].astype(str), fact["runtimePrecision"].astype(str)) for fact in facts
    ]
    products = ("Convolution", "FullyConnected", "MatMul", "Deconvolution")
    return (
        lambda batch: model(list(batch))[0],
        Counter(f"{kind} {precision}" for kind, precision in kinds if kind in products),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a .graphq file quantized with QConfig.portable()")
    parser.add_argument("inputs", type=Path, help="a .npy or .npz file, or a folder of them")
    options = parser.parse_args()
    model = graphq.load(options.model)
    batches = list(Batches(options.inputs, model._compiled.graph.inputs, Images()))
    runtimes = {
        "onnxruntime": with_onnxruntime,
        "onnxruntime, exact sums": lambda path: with_onnxruntime(path, exact=True),
        "OpenVINO": with_openvino,
    }
    ours = np.concatenate([model._compiled(batch)[0] for batch in batches])
    with tempfile.TemporaryDirectory() as folder:
        for bits in (8, 7):
            graphq.export(model, path := Path(folder, "model.onnx"), weight_bits=bits)
            for name, start in runtimes.items():
                if bits == 7 and "exact" in name:
                    continue
                run, kernels = start(path)
                theirs = np.concatenate([run(batch) for batch in batches])
                ratio = 10 * np.log10(np.sum(ours**2) / np.sum((ours - theirs) ** 2))
                same = np.mean(ours.argmax(-1) == theirs.argmax(-1))
                print(
                    f"{bits} bits, {name:24} {ratio:5.1f} dB  {same:.1%} same top  {dict(kernels)}"
                )


if __name__ == "__main__":
    main()
