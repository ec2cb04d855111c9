"""Loading from the cache of executables."""

import mmap
import pickle
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import graphq
from graphq.ir import FLOAT, Graph, ops
from graphq.lowering import cache, compilation, fingerprint
from graphq.model import Compiled
from graphq.plain import Plain
from graphq.signature import Record, Signature, Slot
from graphq.store import document
from tests.store.samples import CASES, NOTES, N, floats, given, inputs_for, model_of
from tests.support.processes import run_script

CNN = CASES["cnn"]
(X,) = inputs_for(CNN)
KEPT = Path(__file__).with_name("format_1")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def entries(root, monkeypatch):
    """Lists the models in the cache. Only the kernels' code is left from other tests."""
    monkeypatch.setenv("GRAPHQ_CACHE_DIR", str(root))
    for folder in root.glob("models-*"):
        shutil.rmtree(folder)
    return lambda: list(root.glob("models-*/*"))


@pytest.fixture(scope="module")
def wanted():
    return model_of(CNN)(X)


@pytest.fixture
def path(tmp_path):
    graphq.save(model_of(CNN, NOTES), tmp_path / "m.graphq")
    return tmp_path / "m.graphq"


@pytest.fixture
def compiles(path, wanted):
    """Whether it takes the compiler to load the file and get the right answer."""

    def load():
        with mock.patch.object(compilation, "compile", wraps=compilation.compile) as counted:
            np.testing.assert_array_equal(graphq.load(path)(X), wanted)
        return counted.called

    return load


def warm(path):
    graphq.load(path)
    with mock.patch.object(document, "from_bytes", side_effect=AssertionError("It was parsed.")):
        return graphq.load(path)


def test_a_model_is_compiled_once_wherever_its_file_lies(compiles, path, entries):
    assert (compiles(), compiles()) == (True, False)
    graphq.load(shutil.copy(path, path.with_name("copy.graphq")))
    assert len(entries()) == 1


def test_the_weights_are_mapped_from_the_cache_even_by_the_first_load(path):
    weights = graphq.load(path)._entry.executable.stages[0].constants
    assert weights.ctypes.data % 64 == 0
    while not isinstance(weights, mmap.mmap):
        weights = weights.obj if isinstance(weights, memoryview) else weights.base
    assert memoryview(weights).readonly


@pytest.mark.parametrize(
    "change",
    [
        mock.patch("graphq.version.__version__", "0.0"),
        mock.patch("llvmlite.__version__", "0.0"),
        mock.patch.object(fingerprint, "IMPORTED_SOURCE", "edited"),
        mock.patch.object(fingerprint, "_cpu", return_value="another"),
        mock.patch.dict(fingerprint.__cpu_features__, NEW=True),
    ],
)
def test_a_stale_entry_is_not_used(compiles, change):
    compiles()
    with change:
        assert compiles()


def test_each_target_has_its_own_entry(path, entries, monkeypatch):
    graphq.load(path)
    monkeypatch.setenv("GRAPHQ_TARGET", "generic")
    graphq.load(path)
    assert len(entries()) == 2
    monkeypatch.setenv("GRAPHQ_TARGET", "nonsense")
    with pytest.raises(graphq.GraphqError, match="no such target"):
        graphq.load(path)


def test_an_edit_to_the_source_changes_its_digest(tmp_path, monkeypatch):
    monkeypatch.setattr("graphq.version.__file__", str(tmp_path / "graphq" / "version.py"))
    for folder in ("graphq", "lowering"):
        (tmp_path / folder).mkdir()
    (tmp_path / "graphq" / "lowering").symlink_to(tmp_path / "lowering")
    (tmp_path / "lowering" / "tile.py").write_text("ROWS = 4")
    before = fingerprint.source_digest()
    (tmp_path / "lowering" / "tile.py").write_text("ROWS = 6")
    assert fingerprint.source_digest() != before


def test_nothing_is_kept_once_the_source_has_changed_under_the_process(compiles, entries):
    with mock.patch.object(fingerprint, "source_digest", return_value="edited"):
        assert compiles()
    assert not entries()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: flipped(data, 0),
        lambda data: flipped(data, len(data) // 2),
        lambda data: flipped(data, len(data) - 200),
    ],
)
def test_a_damaged_entry_is_built_again(compiles, entries, damage):
    compiles()
    [entry] = entries()
    entry.chmod(0o600)
    entry.write_bytes(damage(entry.read_bytes()))
    assert (compiles(), compiles()) == (True, False)


def test_another_models_entry_under_this_name_is_not_run(compiles, entries, tmp_path):
    compiles()
    [entry] = entries()
    graphq.save(model_of(CASES["relu"]), tmp_path / "other.graphq")
    graphq.load(tmp_path / "other.graphq")
    [other] = set(entries()) - {entry}
    other.replace(entry)
    assert compiles()


def test_a_file_that_claims_anothers_checksum_neither_hits_nor_fills_its_entry(compiles, path):
    edited = path.with_name("edited.graphq")
    edited.write_bytes(flipped(path.read_bytes(), path.stat().st_size - 1))
    for is_first in (True, False):
        with pytest.raises(graphq.GraphqError, match="checksum does not match"):
            graphq.load(edited)
        assert compiles() == is_first


def test_a_model_outlives_its_file_and_its_entry(path, wanted, entries, tmp_path, monkeypatch):
    model, data, [entry] = warm(path), path.read_bytes(), entries()
    path.write_bytes(b"")
    graphq.save(model_of(CASES["relu"]), path)
    monkeypatch.setitem(cache.MOST_BYTES, "models", entry.stat().st_size)
    graphq.load(path)
    assert not entry.exists()
    entry.write_bytes(bytes(100))
    path.unlink()
    np.testing.assert_array_equal(model(X), wanted)
    assert graphq.report(model).sqnr_db == NOTES.sqnr_db
    graphq.save(model, tmp_path / "again.graphq")
    assert (tmp_path / "again.graphq").read_bytes() == data
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X), wanted)


def test_a_cache_that_cannot_be_written_only_costs_time(compiles, path, monkeypatch):
    monkeypatch.setenv("GRAPHQ_CACHE_DIR", str(path))
    assert compiles()


def test_a_full_disk_leaves_nothing_in_the_cache(compiles, entries):
    with mock.patch.object(Path, "chmod", side_effect=OSError("No space left on device")):
        assert compiles()
    assert not entries()


def test_every_op_gives_the_same_bits_from_the_cache():
    kept = np.load(KEPT / "every_op.npz")
    inputs = {name: kept[f"input {name}"] for name in ("x", "image", "ids", "mask")}
    model = warm(KEPT / "every_op.graphq")
    compiled = document.from_bytes((KEPT / "every_op.graphq").read_bytes())
    np.testing.assert_equal(model(**inputs), Plain.of(compiled)(**inputs))


def test_a_host_op_runs_from_the_cache():
    model = warm(KEPT / "torch_sort.graphq")
    np.testing.assert_array_equal(model(np.float32([[3, 1, 2]])), [[2, 4, 6]])


def test_a_long_chain_on_sizes_alone_is_cached_and_a_constant_result_is_a_copy(tmp_path):
    x, steps = given("x", N), ops.cast(ops.arange(count=N), dtype=FLOAT)
    for _ in range(1500):
        steps = -steps
    graph = Graph((x,), (x + steps, ops.transpose(floats(2, 3, 4), axes=(1, 0, 2))))
    result = Record(framework=Slot(0), dump=Slot(1))
    model = Plain.of(Compiled(graph, Signature(("x",), {"x": Slot(0)}, result)))
    graphq.save(model, tmp_path / "m.graphq")
    loaded, ones = warm(tmp_path / "m.graphq"), np.ones(3, FLOAT)
    loaded(ones).dump[...] = 0
    np.testing.assert_equal(loaded(ones), model(ones))


def test_serving_imports_no_quantizer_and_with_a_warm_cache_no_compiler(path, wanted):
    np.savez(path.with_name("data.npz"), x=X, y=wanted)
    script = f"""
        import os, sys
        sys.modules.update(dict.fromkeys(os.environ["ABSENT"].split()))
        import graphq, numpy
        data = numpy.load({str(path.with_name("data.npz"))!r})
        graphq.set_num_threads(2)
        print(numpy.array_equal(graphq.load({str(path)!r})(data["x"]), data["y"]))
    """
    ours = ["api", "quant", "patterns", "rewrite", "frontends", "pipeline", "report", "export"]
    absent = ["torch paddle onnx click jinja2 PIL tqdm", *(f"graphq.{name}" for name in ours)]
    assert run_script(script, prelude="", ABSENT=" ".join(absent)) == "True"
    absent += ["llvmlite.binding"] * Path("/proc/cpuinfo").exists()
    absent += ["networkx graphq.lowering.plan graphq.lowering.kernels graphq.store.document"]
    assert run_script(script, prelude="", ABSENT=" ".join(absent)) == "True"
