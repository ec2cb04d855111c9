import gc
import threading
from pathlib import Path

import pytest

from graphq import GraphqError
from graphq.lowering.jit import ownership
from graphq.lowering.jit.compiler import Library
from graphq.lowering.jit.function import Function
from graphq.lowering.jit.targets import TARGETS
from tests.support.processes import run_script


def adder(amount):
    f = Function(1)
    return Library([f.source(f.parameters[0] + amount)], TARGETS["generic"])


def is_code(address):
    if not Path("/proc/self/maps").exists():
        pytest.skip("needs Linux's list of mappings")
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access = line.split()[:2]
        start, stop = (int(x, 16) for x in span.split("-"))
        if start <= address < stop:
            return "x" in access
    return False


def test_models_in_cycles_are_freed_while_threads_compile(tmp_path):
    script = """
        import gc
        from concurrent.futures import ThreadPoolExecutor
        gc.set_threshold(20, 2, 5)
        def cycle(number):
            ring = [Program(linear(8 + number % 5))]
            ring.append(ring)
            assert (ring[0](ones(3, 8 + number % 5))[0] == 8 + number % 5).all()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(cycle, range(30)))
        gc.collect()
        cycle(0)  # left for the exit
    """
    run_script(script, GRAPHQ_CACHE_DIR=str(tmp_path))


def test_a_finalizer_in_the_same_cycle_can_still_call_the_model():
    script = """
        import gc
        class Service:
            def __del__(self):
                print(self.program(ones(1))[0][0, 0])
        program = Program(linear())
        service = Service()
        service.program, service.me = program, service
        del service, program
        gc.collect()
    """
    assert run_script(script) == "64.0"


def test_a_function_keeps_its_code_until_it_is_dropped():
    library = adder(5)
    [address], function = library.addresses, library.function(0, 1)
    del library
    gc.collect()
    assert function(2) == 7
    assert is_code(address)
    del function
    gc.collect()
    assert not is_code(address)


def test_dropping_code_does_not_wait_for_a_thread_that_compiles():
    library, inside, leave = adder(6), threading.Event(), threading.Event()
    [address] = library.addresses

    def work(_):
        inside.set()
        leave.wait(60)

    compiling = threading.Thread(target=ownership.with_owner, args=(work,))
    compiling.start()
    inside.wait()
    del library
    assert compiling.is_alive()
    assert not is_code(address)
    leave.set()
    compiling.join()


def test_a_failed_compilation_frees_nothing_twice():
    script = """
        import gc
        from graphq.lowering.jit.compiler import Library
        from graphq.lowering.jit.targets import TARGETS
        unverifiable = "define i64 @generated() {\\n%x = add i64 %x, 1\\nret i64 %x\\n}"
        for source in ["not LLVM", unverifiable] * 5:
            try:
                Library([source], TARGETS["generic"])
            except RuntimeError as error:
                error.me = error
            gc.collect()
        print(Program(linear())(ones(1))[0][0, 0])
    """
    assert run_script(script) == "64.0"


def test_a_child_forked_while_another_thread_compiles_can_compile(tmp_path):
    script = """
        import itertools, os, signal, threading, time
        def compile_forever():
            for width in itertools.count(9):
                Program(linear(width))
        threading.Thread(target=compile_forever, daemon=True).start()
        for turn in range(20):
            time.sleep(turn / 1000)
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(int(Program(linear(8))(ones(1, 8))[0][0, 0] != 8))
            assert os.waitpid(child, 0)[1] == 0
        os._exit(0)
    """
    run_script(script, GRAPHQ_CACHE_DIR=str(tmp_path))


def test_a_child_forked_while_another_thread_walks_a_graph_can_walk_one():
    script = """
        import os, signal, threading
        inside = threading.Event()
        class Stalling:
            def __getattr__(self, name):
                inside.set()
                threading.Event().wait()
        threading.Thread(target=Graph.nodes.__get__, args=[Stalling()], daemon=True).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(int(not linear().nodes))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_script(script)


def test_a_kernel_that_needs_a_library_is_refused_before_it_is_linked():
    f = Function(2)
    a, b = (f.result(f"zext {x} to i128") for x in f.parameters)
    quotient = f.result(f"udiv i128 {f.result(f'shl i128 {a}, 60')}, {b}")
    f.do(f"store i128 {quotient}, ptr {f.table(0).name}")
    with pytest.raises(GraphqError, match="__udivti3"):
        Library([f.source()], TARGETS["generic"])
