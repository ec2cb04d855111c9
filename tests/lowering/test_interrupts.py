import pytest

from tests.support.processes import run_script

INTERRUPTED = """
import itertools, sys, threading
from graphq.lowering.runtime.scheduler import Pool
from graphq.lowering.runtime.threads import POOL

def interrupted(work, at, within):
    '''Whether ``work`` came to its bytecode number ``at`` in those files, and was stopped there.'''
    count = itertools.count()
    def trace(frame, event, _):
        if not any(name in frame.f_code.co_filename for name in within):
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and next(count) == at:
            raise KeyboardInterrupt
        return trace
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False

def elsewhere(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    thread.join(60)
    assert not thread.is_alive()

def check(program, rows):
    assert (program(ones(rows))[0] == 64**2).all()
    assert not POOL.workers._shared[[Pool.TAKEN, Pool.CALLERS]].any()

graphq.set_num_threads(2)
"""


def test_an_interrupt_at_any_bytecode_of_a_call_leaves_the_model_and_pool_whole():
    script = """
        program = Program(linear(depth=2))
        check(program, 200)
        for at in itertools.count():
            program._schedules.clear(), program._inputs.clear()
            if not interrupted(lambda: program(ones(200)), at, ["runtime", "program.py"]):
                break
            check(program, 200)
        elsewhere(lambda: graphq.set_num_threads(1))
        print(at)
    """
    assert int(run_script(script, after=INTERRUPTED)) > 500


def test_an_interrupt_while_workers_start_gives_no_two_the_same_number():
    script = """
        program = Program(linear(depth=2))
        graphq.set_num_threads(3)
        for at in itertools.count():
            POOL.stop()
            if not interrupted(lambda: program(ones(600)), at, ["threads.py"]):
                break
            check(program, 600)
        print(at)
    """
    assert int(run_script(script, after=INTERRUPTED)) > 50


def test_an_interrupt_while_code_is_made_leaves_llvm_whole_and_free(tmp_path):
    script = """
        graph = linear(depth=2)
        kept = Program(graph)
        for at in itertools.count(0, 3):
            unseen = linear(8 + at // 3)
            if not interrupted(lambda: Program(unseen), at, ["ownership.py", "llvmlite"]):
                break
            elsewhere(lambda: graphq.lowering.jit.ownership.with_owner(lambda _: None))
        check(Program(graph), 200)
        print(at)
    """
    assert int(run_script(script, after=INTERRUPTED, GRAPHQ_CACHE_DIR=str(tmp_path))) > 100


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupt_ends_a_call_that_would_take_minutes(threads):
    script = f"""
        import resource, signal
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
        x = ops.input_(name="x", type=TensorType(FLOAT, (1, 1, symbol("tokens"), 8)))
        program = Program(Graph((x,), (ops.attention(x, x, x, scale=1.0, causal=False),)))
        graphq.set_num_threads({threads})
        tokens = np.ones((1, 1, 1 << 20, 8), np.float32)
        program([tokens[:, :, :64].copy()])
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.3)
        try:
            program([tokens])
        except KeyboardInterrupt:
            print(program([tokens[:, :, :640].copy()])[0].mean().round(3))
    """
    assert run_script(script) == "1.0"


def test_a_call_that_pauses_at_every_chance_gives_the_same_bits():
    script = """
        from unittest import mock
        from graphq.lowering.jit import scheduler
        from graphq.lowering.runtime import tasks
        x = [np.random.default_rng(0).standard_normal((3000, 64), np.float32)]
        [expected] = Program(linear(factor=0.01, depth=6))(x)
        scheduler._NANOSECONDS_BETWEEN_PAUSES, tasks._LONGEST_TASK = 0, 3000
        scheduler.scheduler_code.cache_clear()
        program = Program(linear(factor=0.01, depth=6))
        [(_, (region, _), _)] = program._top.stages
        region._run = mock.Mock(wraps=region._run)
        for threads in [1, 2, 5] * 10:
            graphq.set_num_threads(threads)
            assert np.array_equal(program(x)[0], expected)
        print(region._run.call_count)
    """
    assert int(run_script(script)) > 300
