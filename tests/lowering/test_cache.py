import os
from unittest import mock

import numpy as np
import pytest

from graphq.ir import ops
from graphq.lowering import Program, cache
from graphq.lowering.cache import Cache
from graphq.lowering.jit import compiler, targets


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHQ_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compiles(graph, arrays):
    """How many functions it took to get the right answer."""
    with mock.patch.object(compiler, "optimised", wraps=compiler.optimised) as counted:
        [y] = Program(graph)(arrays)
    np.testing.assert_array_equal(y, np.maximum(arrays[0], 0))
    return counted.call_count


@pytest.fixture
def warm(draft):
    graph = draft.graph(ops.relu(draft.floats(40)))
    assert compiles(graph, draft.arrays) > 0
    return graph, draft.arrays


def test_code_is_compiled_once(warm):
    assert compiles(*warm) == 0


def test_code_for_another_cpu_or_version_is_not_used(warm):
    with mock.patch.object(compiler, "__version__", "0.0"):
        assert compiles(*warm) == 1
    name, features = compiler._cpu(targets.chosen())
    with mock.patch.object(compiler, "_cpu", return_value=(name, f"{features},{features}")):
        assert compiles(*warm) == 1


def test_code_for_another_system_is_not_used(warm):
    with mock.patch.object(compiler, "_triple", return_value=compiler._triple() + "1"):
        assert compiles(*warm) == 1


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:99] + b"?" + b[100:]]
)
def test_a_damaged_file_is_replaced(root, warm, damage):
    for file in root.glob("*/*"):
        file.chmod(0o600)
        file.write_bytes(damage(file.read_bytes()))
    assert (compiles(*warm), compiles(*warm)) == (1, 0)


def test_a_folder_that_others_can_write_is_not_trusted(root, warm):
    [folder] = root.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o777)
    assert compiles(*warm) == 1


def test_another_users_entry_is_not_trusted_in_a_folder_that_passed_the_check():
    code = Cache("code")
    code.put("key", [b"code"])
    assert code.get("key") == [b"code"]
    with mock.patch("os.getuid", return_value=os.getuid() + 1):
        assert code.get("key") is None


def test_a_cache_that_cannot_be_written_is_no_error(root, draft):
    root.write_text("a file where the folder should be")
    assert compiles(draft.graph(ops.relu(draft.floats(40))), draft.arrays) > 0


def test_the_cache_keeps_to_its_size(root, monkeypatch):
    monkeypatch.setitem(cache.MOST_BYTES, "code", 5000)
    code = Cache("code")
    for number in range(20):
        code.put(f"k{number}", [bytes(1000)])
    code.trim()
    assert 0 < sum(file.stat().st_size for file in root.glob("*/*")) <= 5000
