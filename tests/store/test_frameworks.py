"""Round trips of real models, from each framework and back."""

import copy
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch
import transformers

import graphq
from tests.export.test_onnx import decibels, run, session
from tests.store.samples import floats

X = floats(4, 3, 8, 8)


def network(nn, conv, norm):
    return nn.Sequential(conv(3, 8, 3), norm(8), nn.ReLU(), conv(8, 4, 1))


def torch_model(seed=0):
    torch.manual_seed(seed)
    model, x = network(torch.nn, torch.nn.Conv2d, torch.nn.BatchNorm2d), torch.from_numpy(X)
    model(x * 3 + 1)
    return model.eval(), x


def paddle_model(seed=0):
    paddle.seed(seed)
    model, x = network(paddle.nn, paddle.nn.Conv2D, paddle.nn.BatchNorm2D), paddle.to_tensor(X)
    model(x * 3 + 1)
    model.eval()
    return model, x


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("make", [torch_model, paddle_model])
def test_copies_and_files_give_the_same_bits(make, tmp_path):
    model, x = make()
    quantized = graphq.quantize(model, x)
    graphq.save(quantized, tmp_path / "m.graphq")
    loaded = graphq.load(tmp_path / "m.graphq")
    for clone in (copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)), loaded):
        assert type(clone(x)) is type(x)
        np.testing.assert_array_equal(clone(x).numpy(), quantized(x).numpy())
    np.testing.assert_array_equal(loaded(X), quantized(x).numpy(), strict=True)


@pytest.mark.parametrize(("make", "library"), [(torch_model, torch), (paddle_model, paddle)])
def test_a_state_dict_carries_the_whole_model(make, library, tmp_path):
    (model, x), path = make(), str(tmp_path / "state")
    quantized, other = graphq.quantize(model, x), graphq.quantize(*make(seed=1))
    assert not np.array_equal(other(x).numpy(), quantized(x).numpy())
    library.save(quantized.state_dict(), path)
    (other.load_state_dict if library is torch else other.set_state_dict)(library.load(path))
    np.testing.assert_array_equal(other(x).numpy(), quantized(x).numpy())


def test_pickles_give_the_same_bits_in_a_new_process(tmp_path):
    models = [graphq.quantize(*make()) for make in (torch_model, paddle_model)]
    torch.save(models[0], tmp_path / "m.pt")
    (tmp_path / "m.pickle").write_bytes(pickle.dumps(models[1]))
    np.save(tmp_path / "x.npy", X)
    script = """
import os, pickle, sys, numpy, torch
os.chdir(sys.argv[1])
models = torch.load("m.pt", weights_only=False), pickle.load(open("m.pickle", "rb"))
numpy.save("y.npy", [model(numpy.load("x.npy")) for model in models])
"""
    done = python(f"import graphq{script}", tmp_path)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), [model(X) for model in models])


@pytest.mark.parametrize("make", [torch_model, paddle_model])
def test_portable_and_fused_models_export_to_onnx(make, tmp_path):
    model, x = make()
    portable = graphq.quantize(model, x, calibration=[x], qconfig=graphq.QConfig.portable())
    for made, least in ((portable, 30), (graphq.fuse(model, x), 100)):
        graphq.export(made, tmp_path / "m.onnx")
        (got,) = run(session(tmp_path / "m.onnx"), [X[:3, :, 1:]])
        assert decibels(made(x[:3, :, 1:]).detach().numpy(), got) > least


def test_a_fused_model_is_saved_with_the_weights_that_it_has_now(tmp_path):
    model, x = torch_model()
    fused = graphq.fuse(model, x).requires_grad_(False)
    next(fused.parameters()).mul_(2)
    graphq.save(fused, tmp_path / "m.graphq")
    np.testing.assert_allclose(graphq.load(tmp_path / "m.graphq")(x), fused(x), atol=1e-4)


def test_a_loaded_transformer_is_called_and_read_like_the_original(tmp_path):
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=16, n_layers=1, n_heads=2, hidden_dim=32
    )
    example = {"input_ids": torch.randint(30, (2, 6)), "attention_mask": torch.ones(2, 6).long()}
    quantized = graphq.quantize(transformers.DistilBertForSequenceClassification(config), example)
    graphq.save(quantized, tmp_path / "m.graphq")
    loaded, wanted = graphq.load(tmp_path / "m.graphq"), quantized(**example).logits.numpy()
    ids, mask = (tensor.numpy() for tensor in example.values())
    np.testing.assert_array_equal(loaded(attention_mask=mask, input_ids=ids).logits, wanted)
    np.testing.assert_array_equal(loaded(ids, mask)[0], wanted)
    names = [{layer.name for layer in graphq.report(m).layers} for m in (quantized, loaded)]
    assert names[0] == names[1]
    assert {f"distilbert.transformer.layer.0.attention.{x}_lin" for x in "qkv"} <= names[0]


class RunningMax(torch.nn.Linear):
    def forward(self, x):
        return torch.cummax(super().forward(x), 1).values


def test_a_host_op_is_saved_and_names_the_framework_that_it_needs(tmp_path):
    x = torch.from_numpy(floats(3, 4))
    quantized = graphq.quantize(RunningMax(4, 5), x)
    graphq.save(quantized, tmp_path / "m.graphq")
    loaded = graphq.load(tmp_path / "m.graphq")
    assert graphq.report(loaded).host_ops == graphq.report(quantized).host_ops != ()
    assert torch.equal(loaded(x), quantized(x))
    script = "import sys; sys.modules['torch'] = None; import graphq; graphq.load(sys.argv[1])"
    assert "needs torch" in python(script, tmp_path / "m.graphq").stderr.splitlines()[-1]


def test_ctrl_c_stops_calibration_within_a_batch():
    (model, x), seen = torch_model(), []

    def endless():
        while len(seen) < 100:
            seen.append(x)
            if len(seen) == 3:
                os.kill(os.getpid(), signal.SIGINT)
            yield x

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            graphq.quantize(model, x, calibration=endless())
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(seen) <= 4
