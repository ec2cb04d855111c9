from pathlib import Path

import pytest

from tests.support.processes import run_script

FILES = Path(__file__).parent / "store" / "format_1"
FORKS = """
import gc, os, signal, sys, threading, time

def use(model):
    nodes = model._compiled.graph.inputs
    shapes = [[size if isinstance(size, int) else 4 for size in node.shape] for node in nodes]
    return model(*[np.ones(shape, node.dtype) for shape, node in zip(shapes, nodes)])

def in_child(work):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

def forever(work):
    def loop():
        while True:
            work()
    threading.Thread(target=loop, daemon=True).start()
"""


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_child_forked_while_a_thread_loads_and_runs_host_ops_can_do_both(framework):
    script = f"""
        path, models = {str(FILES / f"{framework}_sort.graphq")!r}, []
        def serve():
            models[:] = [*models[-1:], graphq.load(path)]
            for _ in range(20):
                use(models[-1])
        def carry_on():
            for model in models:
                use(model)
            models.clear()
            gc.collect()
            use(graphq.load(path))
        forever(serve)
        while {framework!r} not in sys.modules:  # so the first fork comes during its import
            time.sleep(0.001)
        for turn in range(8):
            in_child(carry_on)
            time.sleep(turn / 100)
        os._exit(0)
    """
    run_script(script, after=FORKS)


def test_a_child_forked_while_a_thread_has_the_pool_and_an_arena_gets_its_own():
    script = """
        graphq.set_num_threads(2)
        program = Program(linear(depth=2))
        def check():
            assert (program(ones(1 << 17))[0] == 64**2).all()
        def check_with_workers():
            check()
            assert "graphq" in [thread.name for thread in threading.enumerate()]
        forever(check)
        for turn in range(5):
            time.sleep(turn / 50)
            in_child(check_with_workers)
        os._exit(0)
    """
    run_script(script, after=FORKS)


def test_no_import_waits_for_a_lock_that_a_lazy_import_holds():
    """The lazy one may be waiting for that very module, and neither would ever end."""
    script = """
        import importlib, os, threading
        from graphq.forking import NO_FORK
        with NO_FORK:
            thread = threading.Thread(target=importlib.import_module, args=["graphq.api"])
            thread.start()
            thread.join(60)
            print(thread.is_alive(), flush=True)
            os._exit(0)
    """
    assert run_script(script, prelude="") == "False"
