from tests.support.processes import run_script

SHARED = """
import threading
from graphq.lowering.runtime.scheduler import Pool
from graphq.lowering.runtime.threads import POOL

program = Program(linear(depth=3))

def call(rows=3000):
    assert (program(ones(rows))[0] == 64**3).all()
"""


def test_a_call_leaves_the_workers_to_an_earlier_one_until_a_call_has_ended():
    script = """
        graphq.set_num_threads(3)
        words = POOL.workers._shared
        words[Pool.CALLERS] = 1  # as if another were running
        call()
        print(words[Pool.ROUND], len(POOL.workers._threads))

        def end_calls():
            while not words[Pool.ROUND]:
                words[Pool.ENDED] += 1

        threading.Thread(target=end_calls, daemon=True).start()
        print(any(call(30_000) or words[Pool.ROUND] for _ in range(200)))
    """
    assert run_script(script, after=SHARED).split() == ["0", "1", "True"]


def test_callers_that_take_turns_with_the_workers_get_right_answers():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        graphq.set_num_threads(5)
        with ThreadPoolExecutor(3) as callers:
            list(callers.map(call, range(100, 4000, 13)))
        print(*POOL.workers._shared[[Pool.TAKEN, Pool.CALLERS, Pool.CALL]])
    """
    assert run_script(script, after=SHARED) == "0 0 0"
