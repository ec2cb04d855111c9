"""Quantize a saved Paddle inference program, and write it back for Paddle's own predictor.

The program here is a small one with random weights, saved on the spot. For your own, give its
file, prefix or folder, and calibrate on about 100 inputs like those it will see.
"""

import tempfile
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, nn

import graphq

paddle.seed(0)
rng = np.random.default_rng(0)
calibration = list(rng.standard_normal((100, 1, 3, 32, 32), np.float32))
wider = rng.standard_normal((2, 3, 32, 80), np.float32)


def run_in_paddle(program, x, int8=False):
    config = inference.Config(str(program), str(program.with_suffix(".pdiparams")))
    config.disable_glog_info()
    if int8:
        config.enable_onednn()
        config.enable_onednn_int8()
    else:
        config.disable_onednn()
    predictor = inference.create_predictor(config)
    predictor.get_input_handle("image").copy_from_cpu(x)
    predictor.run()
    return predictor.get_output_handle(predictor.get_output_names()[0]).copy_to_cpu()


with tempfile.TemporaryDirectory() as folder:
    source, exported = Path(folder, "float.json"), Path(folder, "int8.pdmodel")
    layers = nn.Conv2D(3, 64, 3), nn.BatchNorm2D(64), nn.ReLU(), nn.Conv2D(64, 128, 3)
    spec = paddle.static.InputSpec([None, 3, None, None], name="image")
    paddle.jit.save(nn.Sequential(*layers), str(source.with_suffix("")), [spec])

    # On graphq's kernels: NumPy in, NumPy out, at any batch size, height and width.
    quantized = graphq.quantize(source, calibration[0], calibration=calibration)

    # On Paddle's int8 kernels, which take one scale for each activation.
    config = graphq.QConfig.portable()
    portable = graphq.quantize(source, calibration[0], calibration=calibration, qconfig=config)
    graphq.export(portable, exported)

    exact = run_in_paddle(source, wider)
    answers = {"graphq": quantized(wider), "Paddle": run_in_paddle(exported, wider, int8=True)}
    for name, y in answers.items():
        sqnr = 20 * np.log10(np.linalg.norm(exact) / np.linalg.norm(y - exact))
        print(f"int8 in {name}: {sqnr:.1f} dB against float")
    before, after = (path.with_suffix(".pdiparams").stat().st_size for path in (source, exported))
    print(f"parameters: {before:,} bytes in float, {after:,} in int8")
