import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import graphq
from tests.export.test_onnx import decibels, run, session
from tests.store.samples import CASES, NOTES, model_of

BOTH = pytest.mark.parametrize("kind", ["paddle", "torch"])


@pytest.fixture
def program(saved, tmp_path):
    return shutil.copytree(saved.paths["paddle"], tmp_path / "program")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@BOTH
def test_inspect_describes_a_float_model(kind, cli, saved):
    found = cli("inspect", saved.paths[kind], "--json", "--graph")
    assert [(x["dtype"], x["shape"][1]) for x in found["inputs"]] == [("float32", 3)]
    assert (found["ops"]["conv"], found["ops"]["batch_norm"], found["host_ops"]) == (2, 1, [])
    assert "batch_norm(" in found["graph"]


def test_inspect_and_bench_read_a_graphq_file(cli):
    graphq.save(model_of(CASES["cnn"], NOTES), "m.graphq")
    text = cli("inspect", "m.graphq", "--report", "r.html")
    assert text.startswith("Input image: float32[n, 3, h, w]\nOutput logits: float32[n, 4]\n")
    assert "block.depthwise" in text
    assert "block.depthwise" in Path("r.html").read_text()
    assert cli("inspect", "m.graphq", "--json")["int8_fraction"] == 1
    found = cli("bench", "m.graphq", "--json", "--runs", 3)
    assert found["shapes"] == [[2, 3, 9, 11]]
    assert 0 < found["min_ms"] <= found["median_ms"] <= found["p90_ms"]
    assert "on 1x3x5x7." in cli("bench", "m.graphq", "--shape", "1,3,5,7", "--runs", 1)
    cli("bench", "m.graphq", "--shape", "1,4,5,7", fails="--shape")


@BOTH
def test_bench_runs_a_float_model(kind, cli, saved):
    assert cli("bench", saved.paths[kind], "--runs", 1, "--json")["shapes"][0][:2] == [1, 3]


@BOTH
def test_optimize_removes_ops_and_keeps_the_answers(kind, cli, saved):
    found = cli("optimize", saved.paths[kind], "-o", "m.graphq", "--check", "--json")
    assert found["ops_after"] == 3 < found["ops_before"]
    np.testing.assert_allclose(graphq.load("m.graphq")(saved.x), saved.answers[kind], atol=1e-4)


def test_optimize_runs_only_the_named_passes(cli, program):
    cli("optimize", program, "-o", "a.graphq", "--passes", "drop_dead_ops,fold_constants")
    cli("optimize", program, "-o", "out/b.json", "--passes", "fold_batch_norm")
    assert "batch_norm" in cli("inspect", "a.graphq", "--json")["ops"]
    assert "batch_norm" not in cli("inspect", "out", "--json")["ops"]


def test_a_rules_file_is_run_and_a_wrong_rule_is_named(cli, program):
    Path("mine.py").write_text(
        "from graphq.patterns import op, rule, value\n"
        "@rule(op.relu(value.x))\n"
        "def drop_relu(x):\n"
        "    return x\n"
    )
    arguments = ("optimize", program, "-o", "m.graphq", "--rules", "mine.py")
    cli(*arguments, "--check", fails="drop_relu")
    cli(*arguments, fails="drop_relu")
    assert not Path("m.graphq").exists()


@BOTH
def test_quantize_writes_a_file_close_to_float_and_a_report(kind, cli, saved):
    arguments = ("--calibration", saved.data, "-o", "m.graphq", "--report", "r.html", "--json")
    found = cli("quantize", saved.paths[kind], *arguments)
    assert (found["int8_fraction"], found["file_bytes"]) == (1, Path("m.graphq").stat().st_size)
    assert decibels(saved.answers[kind], graphq.load("m.graphq")(saved.x)) > 30
    assert "Error by layer" in Path("r.html").read_text()


@BOTH
def test_quantize_takes_portable_scales_for_onnx(kind, cli, saved):
    cli("quantize", saved.paths[kind], "--calibration", saved.data, "-o", "m.onnx")
    assert decibels(saved.answers[kind], run(session("m.onnx"), [saved.x])[0]) > 27


def test_quantize_writes_a_paddle_program(cli, saved, program):
    cli("quantize", program, "--calibration", saved.data, "-o", "out/int8.pdmodel")
    assert cli("inspect", "out", "--json")["int8_fraction"] == 1


def test_min_sqnr_moves_the_floor(cli, saved):
    arguments = ("--calibration", saved.data, "--min-sqnr", "60", "-o", "m.graphq")
    cli("quantize", saved.paths["torch"], *arguments)
    assert decibels(saved.answers["torch"], graphq.load("m.graphq")(saved.x)) > 57


def test_four_bit_weights_can_be_asked_for(cli):
    np.save("rows.npy", rows := np.random.default_rng(0).standard_normal((40, 64), np.float32))
    program = torch.export.export(torch.nn.Linear(64, 8), (torch.from_numpy(rows[:1]),))
    torch.export.save(program, "m.pt2")
    arguments = ("--calibration", "rows.npy", "--weight-bits", 4, "-o", "m.graphq")
    cli("quantize", "m.pt2", *arguments)
    assert graphq.report(graphq.load("m.graphq")).layers[0].weight_bits == 4


def test_a_toml_file_and_skip_choose_the_layers(cli, saved):
    Path("q.toml").write_text('"" = true\n"3" = false\n')
    arguments = ("quantize", saved.paths["torch"], "--calibration", saved.data, "--json")
    for more in (("--qconfig", "q.toml", "-o", "m.onnx"), ("--skip", "3", "-o", "m.graphq")):
        layers = cli(*arguments, *more)["layers"]
        assert [(x["name"], x["precision"]) for x in layers] == [("0", "int8"), ("3", "float")]


@pytest.mark.parametrize("name", ["inference.json", "inference.pdmodel", "../link/inference.json"])
def test_the_source_is_not_replaced_unless_asked(name, cli, program):
    before = contents(program)
    Path("link").symlink_to(program)
    cli("optimize", program, "-o", program / name, fails="--overwrite")
    assert contents(program) == before


def test_overwrite_replaces_the_source(cli, program):
    cli("optimize", program, "-o", program / "inference.json", "--overwrite")
    assert "batch_norm" not in cli("inspect", program, "--json")["ops"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("inspect absent", "no Paddle program at absent"),
        ("inspect absent.pt2", "no file absent.pt2"),
        ("inspect absent.graphq", "No such file"),
        ("inspect junk.pt2", "not a .pt2 file"),
        ("inspect zip.pt2", "torch cannot read zip.pt2"),
        ("inspect junk.graphq", "not a .graphq file"),
        ("inspect weights.pth", "torch.export.save"),
        ("optimize program", "Missing option '-o'"),
        ("optimize program -o m.txt", "end it with .graphq"),
        ("optimize program -o m.graphq --passes fold", "no pass 'fold'"),
        ("optimize program -o m.graphq --rules absent.py", "absent.py"),
        ("optimize program -o m.graphq --report program/inference.json", "end with .html"),
        ("optimize junk.graphq -o m.graphq", "already compiled"),
        ("quantize program -o m.graphq --calibration absent", "absent does not exist"),
        ("quantize program -o m.graphq --calibration . --qconfig junk.pt2", "Cannot read junk"),
        ("bench program --shape big", "not a list of numbers"),
        ("shrink program", "No such command"),
    ],
)
def test_a_failure_is_one_line_and_writes_nothing(arguments, message, cli, program):
    for name in ("junk.pt2", "junk.graphq"):
        Path(name).write_text("not a model")
    Path(shutil.make_archive("zip", "zip", program)).rename("zip.pt2")
    before = sorted(Path().rglob("*"))
    cli(*arguments.split(), fails=message)
    assert sorted(Path().rglob("*")) == before


def test_the_real_process_prints_one_line_despite_paddles_own_warnings(program):
    (program / "inference.pdiparams").write_bytes(b"")
    command = [sys.executable, "-m", "graphq", "inspect", program]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    assert "inference.pdiparams" in done.stderr
