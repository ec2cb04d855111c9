"""The CPUs that this process may use."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
"""By controller, which is also its folder. Version 2 of cgroups names none."""

_BINDING_SETTINGS = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
_OPENMP_LIBRARY = re.compile(r" (/.*/lib[gi]?omp5?[-.][^/\n]*)$", re.MULTILINE)


@functools.cache
def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """How many CPUs the process's affinity, and the quotas above it, allow."""
    return min([len(allowed_cpus()), *_quotas(cgroups)])


def allowed_cpus() -> set[int]:
    """The process's affinity, as it was before OpenMP bound the main thread to its first place."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cpus = os.sched_getaffinity(os.getpid())
    if _BINDING_SETTINGS.isdisjoint(os.environ):
        return cpus
    libraries = set(_OPENMP_LIBRARY.findall(_text(Path("/proc/self/maps"))))
    binding = [places for places in map(_openmp_places, libraries) if places[:1] == [cpus]]
    return cpus.union(*(place for places in binding for place in places))


def run_on(cpus: set[int]) -> None:
    """Sets the affinity of this thread, where the system has such a thing and lets it."""
    with contextlib.suppress(AttributeError, OSError):
        os.sched_setaffinity(0, cpus)


def _openmp_places(path: str) -> list[set[int]]:
    places, before = [], os.sched_getaffinity(0)
    with contextlib.suppress(AttributeError, OSError):
        openmp = ctypes.CDLL(path, os.RTLD_NOLOAD)
        for place in range(openmp.omp_get_num_places()):
            cpus = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cpus)
            places.append(set(cpus))
    run_on(before)  # Intel's and LLVM's libraries bind whichever thread first asks them anything
    return places


def _quotas(cgroups: Path) -> Iterator[int]:
    """In whole CPUs, of the process's own cgroup and of each above it."""
    own = {}
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        own.update(dict.fromkeys(controllers.split(","), path))
    for controller, names in _QUOTA_FILES.items():
        mount, parts = cgroups / controller, PurePosixPath(own.get(controller, "/")).parts[1:]
        # In a container the mount may start part of the way down the path.
        while parts and not os.path.isdir(mount.joinpath(*parts)):
            parts = parts[1:]
        for depth in range(len(parts) + 1):
            folder = mount.joinpath(*parts[:depth])
            match " ".join(_text(folder / name) for name in names).split():
                case [quota, period] if quota.isdigit():
                    yield math.ceil(int(quota) / int(period))


def _text(file: Path) -> str:
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
