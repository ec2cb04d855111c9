import sys
from unittest import mock

import numpy as np
import paddle
import pytest
import torch

import graphq
from graphq.ir import ops
from graphq.lowering import Program
from graphq.lowering.runtime.threads import POOL
from tests.support.kernels import Draft, threads
from tests.support.processes import run_script

ENDLESS = np.broadcast_to(np.ones(8), (1 << 45, 8))
"""Any copy of it is larger than the address space."""
LAYERS = {"torch": torch.nn.Linear, "paddle": paddle.nn.Linear}


@pytest.mark.parametrize("framework", LAYERS)
def test_an_input_that_cannot_be_copied_is_a_graphq_error(framework, tmp_path):
    model, x = LAYERS[framework](8, 4), np.ones((2, 8), np.float32)
    quantized = graphq.quantize(model, x)
    graphq.save(quantized, tmp_path / "m.graphq")
    for call in (
        quantized,
        graphq.load(tmp_path / "m.graphq"),
        lambda data: graphq.quantize(model, x, calibration=[data]),
    ):
        with pytest.raises(graphq.GraphqError, match="memory"):
            call(ENDLESS)
    assert tuple(quantized(x).shape) == (2, 4)


def test_torchs_own_failure_to_allocate_is_a_graphq_error():
    quantized = graphq.quantize(torch.nn.Linear(8, 4), torch.ones(2, 8))
    with pytest.raises(graphq.GraphqError, match="memory"):
        quantized(torch.ones(8, dtype=torch.bfloat16).expand(1 << 45, 8))


def test_a_call_carries_on_with_the_threads_that_it_can_get(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHQ_CACHE_DIR", str(tmp_path))
    draft = Draft(0)
    graph = draft.graph(ops.relu(draft.floats(1 << 18)))
    refuse = mock.Mock(side_effect=RuntimeError("can't start new thread"))
    POOL.stop()
    with (
        threads(4),
        mock.patch("threading.Thread.start", refuse),
        mock.patch("_thread.start_new_thread", refuse),
    ):
        [y] = Program(graph)(draft.arrays)
    POOL.stop()
    assert refuse.call_count > 1
    np.testing.assert_array_equal(y, np.maximum(draft.arrays[0], 0))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize("imported", ["graphq.store.loading", "graphq.lowering.compilation"])
def test_under_any_memory_limit_a_model_is_right_or_says_so(tmp_path, imported):
    script = f"""
        import os, resource, signal, {imported}
        from graphq.model import Compiled
        from graphq.store.states import state_of
        path = {str(tmp_path / "m.graphq")!r}
        open(path, "wb").write(state_of(Compiled(linear(1024, depth=2))))
        [x], seen = ones(4096, 1024), set()
        graphq.set_num_threads(8)
        for megabytes in [*range(0, 200, 13), 2000]:
            if not (child := os.fork()):
                signal.alarm(60)
                os.environ["GRAPHQ_CACHE_DIR"] = f"{{path}}.{{megabytes}}"
                now = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (now + (megabytes << 20),) * 2)
                try:
                    os._exit(0 if graphq.load(path)(x).min() == 1024**2 else 1)
                except graphq.GraphqError as error:
                    os._exit(7 if "memory" in str(error) else 1)
            seen.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(sorted(seen))
    """
    assert run_script(script) == "[0, 7]"
