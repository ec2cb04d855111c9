import json
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch

from graphq.cli import main
from tests.store.samples import floats
from tests.store.test_frameworks import paddle_model, torch_model


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. With --json, gives what it printed, parsed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=None):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        if fails:
            assert (stop.value.code > 0, out, err.count("\n")) == (True, "", 1), err
            assert err.startswith("graphq: error: ")
            assert fails in err
            return None
        assert stop.value.code == 0, err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out

    return run


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """One network as a Paddle program and as a .pt2, each with its answers on `data`."""
    folder, x = tmp_path_factory.mktemp("saved"), floats(40, 3, 8, 8)
    np.save(folder / "data.npy", x)
    layer, _ = paddle_model()
    spec = paddle.static.InputSpec([None, 3, None, None], "float32", "image")
    paddle.jit.save(layer, str(folder / "program" / "inference"), [spec])
    module, example = torch_model()
    program = torch.export.export(module, (example,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    torch.export.save(program, folder / "model.pt2")
    return SimpleNamespace(
        data=folder / "data.npy",
        x=x,
        paths={"paddle": folder / "program", "torch": folder / "model.pt2"},
        answers={
            "paddle": layer(paddle.to_tensor(x)).numpy(),
            "torch": module(torch.from_numpy(x)).detach().numpy(),
        },
    )
