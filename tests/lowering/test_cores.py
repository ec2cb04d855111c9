import ctypes.util
import os
from pathlib import Path

import pytest

from graphq.lowering.runtime import cores
from tests.support.processes import run_script


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


QUOTAS = {
    "none": ("0::/a\n", {"a/cpu.max": "max 100000\n"}, 64),
    "no cgroups": ("", {}, 64),
    "a container's root": ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
    "rounded up": ("0::/a/b\n", {"a/b/cpu.max": "250000 100000\n"}, 3),
    "more than the machine": ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
    "a tighter parent": ("0::/a/b\n", {"a/cpu.max": "4 1", "a/b/cpu.max": "8 1"}, 4),
    "a tighter child": ("0::/a/b\n", {"cpu.max": "8 1", "a/b/cpu.max": "2 1"}, 2),
    "a sibling's": ("0::/a/b\n", {"a/c/cpu.max": "1 1", "a/b/cpu.max": "max 1"}, 64),
    "a colon in the name": ("0::/a:b\n", {"a:b/cpu.max": "5 1"}, 5),
    "version 1": ("5:memory:/m\n4:cpu,cpuacct:/a/b\n0::/c\n", v1("cpu/a/b", 200000), 2),
    "version 1, above": ("4:cpu:/a/b\n", v1("cpu/a", 300000) | v1("cpu/a/b", -1), 3),
    "version 1, mounted at its own": ("4:cpu,cpuacct:/docker/f00\n", v1("cpu", 200000), 2),
    "version 1, mounted at its parent": ("4:cpu:/docker/f00/job\n", v1("cpu/job", 600000), 6),
}


@pytest.mark.parametrize(("own", "files", "expected"), QUOTAS.values(), ids=QUOTAS)
def test_the_tightest_quota_above_the_process_counts(tmp_path, monkeypatch, own, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    read = cores._text
    monkeypatch.setattr(cores, "_text", lambda f: own if f.name == "cgroup" else read(f))
    monkeypatch.setattr(cores, "allowed_cpus", lambda: set(range(64)))
    assert cores.usable_cores(tmp_path) == expected


@pytest.fixture
def openmp():
    """A line of Python that loads GNU's OpenMP, as importing either framework does."""
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs Linux and two cores")
    import torch

    bundled = Path(torch.__file__).with_name("lib").glob("libgomp*")
    return f"import ctypes; ctypes.CDLL({str(next(bundled, ctypes.util.find_library('gomp')))!r})\n"


def test_workers_run_on_every_core_though_openmp_binds_the_main_thread(openmp):
    script = """
        import os, threading
        from graphq.lowering.runtime import cores
        from graphq.lowering.runtime.threads import POOL
        graphq.set_num_threads(2)
        Program(linear())(ones(4096))
        [worker] = [thread for thread in threading.enumerate() if thread.name == "graphq"]
        while not POOL.workers._alarms:
            os.sched_yield()
        seen = os.sched_getaffinity(0), os.sched_getaffinity(worker.native_id), cores.allowed_cpus()
        print(*map(len, seen))
    """
    count = len(os.sched_getaffinity(0))
    assert run_script(script, before=openmp, OMP_PROC_BIND="close") == f"1 {count} {count}"


def test_an_affinity_that_the_user_set_is_kept_under_openmp_binding(openmp):
    pinned = "import os; os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])\n"
    script = "from graphq.lowering.runtime.threads import POOL; print(POOL.size)"
    assert run_script(script, before=pinned + openmp, OMP_PROC_BIND="close") == "1"
