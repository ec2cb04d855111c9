"""Quantize an ONNX file, with neither torch nor Paddle, and write it back for onnxruntime.

The model here is a small one with random weights, saved on the spot. For your own, give its path,
and calibrate on about 100 inputs like those it will see.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import graphq

rng = np.random.default_rng(0)
calibration = list(rng.standard_normal((100, 1, 3, 32, 32), np.float32))
wider = rng.standard_normal((2, 3, 32, 80), np.float32)

model = onnx.parser.parse_model("""
    <ir_version: 9, opset_import: ["" : 17]>
    net (float[batch, 3, height, width] image) => (float[batch, 128, ?, ?] features) {
        first = Conv(image, "stem.weight")
        positive = Relu(first)
        features = Conv(positive, "head.weight")
    }
""")
for name, shape in {"stem.weight": (64, 3, 3, 3), "head.weight": (128, 64, 3, 3)}.items():
    weight = rng.standard_normal(shape, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))


def run_in_onnxruntime(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"image": x})[0]


with tempfile.TemporaryDirectory() as folder:
    source, exported = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
    onnx.save(model, source)

    # On graphq's kernels: NumPy in, NumPy out, at any batch size, height and width.
    quantized = graphq.quantize(source, calibration[0], calibration=calibration)
    print(graphq.report(quantized))

    # On onnxruntime's int8 kernels, which take one scale for each activation.
    config = graphq.QConfig.portable()
    portable = graphq.quantize(source, calibration[0], calibration=calibration, qconfig=config)
    graphq.export(portable, exported)

    exact = run_in_onnxruntime(source, wider)
    answers = {"graphq": quantized(wider), "onnxruntime": run_in_onnxruntime(exported, wider)}
    for name, y in answers.items():
        sqnr = 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(y - exact))
        print(f"int8 in {name}: {sqnr:.1f} dB against float")
    print(f"{source.stat().st_size:,} bytes in float, {exported.stat().st_size:,} in int8")
