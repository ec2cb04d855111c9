import errno
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import graphq
from graphq.store import atomic
from tests.store.samples import CASES, model_of

OLD = b"the old model"

# The kernel's limit on file size stops a write part-way, as a full disk does. It sends a signal
# too, which ends the process on the spot unless it is ignored.
SAVE = """
import resource, signal, sys
import graphq
from graphq.store import atomic
from tests.store.samples import CASES, model_of
model = model_of(CASES["cnn"])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
(graphq.export if sys.argv[1].endswith("onnx") else graphq.save)(model, sys.argv[1])
"""


def interrupted_save(path, handler):
    path.write_bytes(OLD)
    command = [sys.executable, "-B", "-c", SAVE, path, handler]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])


def test_a_process_killed_while_writing_leaves_the_old_file(tmp_path):
    assert interrupted_save(tmp_path / "m.graphq", "SIG_DFL").returncode == -signal.SIGXFSZ
    assert (tmp_path / "m.graphq").read_bytes() == OLD
    assert [draft.stat().st_size for draft in tmp_path.glob(".*")] == [1000]


@pytest.mark.parametrize("name", ["m.graphq", "m.onnx"])
def test_running_out_of_room_leaves_the_old_file_and_nothing_else(name, tmp_path):
    assert "GraphqError: Cannot write" in interrupted_save(tmp_path / name, "SIG_IGN").stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [OLD]


def test_saving_through_a_link_keeps_the_link_and_the_permissions(tmp_path):
    target, link = tmp_path / "v1.graphq", tmp_path / "latest.graphq"
    target.write_bytes(OLD)
    target.chmod(0o640)
    link.symlink_to(target)
    graphq.save(model_of(CASES["relu"]), link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert graphq.load(target)._compiled.graph.outputs[0].op.name == "relu"


def test_a_pipe_is_neither_replaced_nor_waited_on(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(graphq.GraphqError, match="not a regular file"):
        graphq.save(model_of(CASES["relu"]), tmp_path / "pipe")
    with pytest.raises(graphq.GraphqError, match="not a regular file"):
        graphq.load(tmp_path / "pipe")


def test_a_failure_in_the_second_of_two_files_leaves_both(tmp_path):
    def no_room():
        yield b"new"
        raise OSError(errno.ENOSPC, "No space left on device")

    pair = tmp_path / "m.pdiparams", tmp_path / "m.pdmodel"
    for path in pair:
        path.write_bytes(OLD)
    with pytest.raises(graphq.GraphqError, match=r"m\.pdmodel: No space"):
        atomic.write({pair[0]: [b"new"], pair[1]: no_room()})
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [OLD, OLD]
