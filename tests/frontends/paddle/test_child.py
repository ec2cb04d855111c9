"""Paddle may crash, and is talkative. The user's process sees neither."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import paddle
import pytest
from paddle import nn

import graphq
from graphq.frontends.paddle.child import Failure, apart
from tests.support.legacy_programs import op, write
from tests.support.paddle_models import answers, randn, saved, settle


def test_a_crash_is_an_error_and_the_next_job_runs():
    with pytest.raises(Failure, match=r"crashes \(Segmentation fault"):
        apart(signal.raise_signal, signal.SIGSEGV)
    assert apart(os.getpid) != os.getpid()


def test_a_job_that_never_ends_is_stopped():
    with pytest.raises(Failure, match="over 1 seconds"):
        apart(time.sleep, 60, seconds=1)


def test_a_process_that_has_ended_is_started_again():
    group = apart(os.getpgrp)
    with pytest.raises(Failure, match="crashes"):
        apart(os.abort)
    os.killpg(group, signal.SIGKILL)
    assert apart(abs, -1) == 1


class Tagger(nn.Layer):
    """Its last op declares no result's type rightly, and crashes on lengths of zero."""

    def __init__(self):
        super().__init__()
        self.linear, self.moves = nn.Linear(8, 5), self.create_parameter([5, 5])

    def forward(self, x, lengths):
        return paddle.text.viterbi_decode(self.linear(x), self.moves, lengths, False)[1]


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    specs = [paddle.static.InputSpec([None, None, 8]), paddle.static.InputSpec([None], "int64")]
    paddle.jit.save(settle(Tagger()), str(prefix := tmp_path_factory.mktemp("tagger") / "m"), specs)
    return prefix


def test_a_host_op_has_the_types_that_it_really_gives(tagger):
    example = randn(2, 6, 8), np.array([6, 4])
    (expected,) = answers(settle(Tagger()), *example)
    for model, inputs in ((tagger, example), (settle(Tagger()), map(paddle.to_tensor, example))):
        quantized = graphq.quantize(model, inputs := tuple(inputs))
        assert (np.asarray(quantized(*inputs)) == expected).mean() > 0.8
        assert graphq.report(quantized).host_ops == ("viterbi_decode",)


def test_made_up_inputs_kill_nothing_and_paddle_logs_nothing(tagger, tmp_path):
    old = write(tmp_path / "old.pdmodel", randn(2, 3), [op("tan", X="x")])
    new = saved(nn.Sequential(nn.Linear(3, 3), nn.ThresholdedReLU()), tmp_path / "new", [2, 3])
    code = f"""
from graphq.cli import main
for arguments in (
    ["bench", "{old}"],
    ["bench", "{new}"],
    ["optimize", "{tagger}", "-o", "{tmp_path / "out.json"}"],
    ["inspect", "{tagger}"],
    ["bench", "{tagger}"],
):
    try:
        main(arguments)
    except SystemExit as end:
        print("status", end.code)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)

    assert [x[-1] for x in done.stdout.splitlines() if x.startswith("status")] == [*"00001"]
    (line,) = done.stderr.splitlines()
    assert line.startswith("graphq: error:")
    assert "viterbi_decode" in line


def test_paddles_own_words_arrive_whole(tmp_path):
    path = write(tmp_path / "m.pdmodel", x := randn(4, 4), [op("inverse", "Output=y", Input="x")])
    with pytest.raises(
        graphq.GraphqError, match=r"are expected to be equal.*\[Hint: .*\]"
    ) as error:
        graphq.fuse(path, x)(randn(4, 3))
    assert "Traceback" not in str(error.value)
