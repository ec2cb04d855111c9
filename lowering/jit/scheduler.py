"""The native loop that runs a schedule's steps on several threads.

A step is a kernel and a number of tasks. Each thread starts on its own share of the tasks, which
keeps the same rows on the same core from step to step, and then takes what others have left. A
step ends when its tasks are done, so a thread that is late or asleep holds nobody up.

One call has the workers at a time, and only as many as other callers leave cores for. When it ends
they go to a call that was already running, so that no caller can keep them to itself.

Python handles signals only between native calls. So a long call pauses now and then: each thread
finishes its task and leaves, and the counters in the arena say where to go on. While Python runs,
no worker is in the call's memory.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from graphq.ir import BOOL, INT64
from graphq.lowering.jit import targets
from graphq.lowering.jit.compiler import machine_code
from graphq.lowering.jit.function import Function, Variable
from graphq.lowering.jit.memory import Pointer, at_address
from graphq.lowering.jit.values import Value, literal, minimum
from graphq.lowering.runtime.code import MachineCode
from graphq.lowering.runtime.scheduler import LINE, STEP_WORDS, Call, Pool, Schedule

_SPINS_BETWEEN_YIELDS = 256
_SPINS_BEFORE_SLEEP = 16384
_TASKS_BETWEEN_CLOCKS = 8
_NANOSECONDS_BETWEEN_PAUSES = 100_000_000


def _spin(f: Function, call_yield: Value, waiting: Callable[[Value], Value]) -> None:
    """Wait while ``waiting(spins so far)``, giving the core away now and then."""
    spins = f.variable(0)
    with f.repeat() as again:
        again.set(waiting(spins.get()))
        with f.when(again.get()):
            pause = "x86.sse2.pause()" if targets.is_x86() else "aarch64.hint(i32 1)"
            f.do(f"call void @llvm.{pause}")
            spins.set(spins.get() + 1)
            with f.when((spins.get() % _SPINS_BETWEEN_YIELDS).equals(0)):
                f.call(call_yield)


def _now(f: Function, call: Pointer) -> Value:
    """In nanoseconds."""
    timespec = f.local(INT64, 2)
    f.call(call[Call.CLOCK], [time.CLOCK_MONOTONIC, f.index(0).new(f"ptrtoint {timespec} to i64")])
    return timespec[0] * 1_000_000_000 + timespec[1]


def _pause_if_due(f: Function, call: Pointer, tasks_run: Variable, pause_at: Value) -> None:
    tasks_run.set(tasks_run.get() + 1)
    looks = (tasks_run.get() % _TASKS_BETWEEN_CLOCKS).equals(0)
    with f.when(looks), f.when(_now(f, call) > pause_at):
        (call + Call.PAUSED).atomic("xchg", 1)


def _work(
    f: Function,
    address: Value,
    me: Value,
    may_join: Callable[[], Value],
    after_task: Callable[[], None] = lambda: None,
) -> None:
    """Goes through the steps, for as long as it ``may_join`` the next."""
    call = at_address(address)
    schedule, arena = at_address(call[Call.SCHEDULE], frozen=True), call[Call.ARENA]
    threads = schedule[Schedule.THREADS]
    scratch = arena + schedule[Schedule.SCRATCH] + me * schedule[Schedule.SCRATCH_BYTES]
    steps = schedule[Schedule.STEPS]

    def going() -> Value:
        return (call + Call.PAUSED).atomic_load().equals(0)

    counter = f.variable(0)
    with f.when((me < threads) & (steps > 0) & may_join()), f.repeat() as next_step:
        number = counter.get()
        step = schedule + number * STEP_WORDS
        tasks = step[Schedule.TASKS]
        done = at_address(arena + schedule[Schedule.COUNTERS]) + number * (threads + 1) * LINE
        owners, mine = minimum(tasks, threads), f.variable(0)
        with f.when(me < owners), f.loop(me, me + owners) as turn:
            owner = f.index(turn) % owners
            first, stop = owner * tasks // owners, (owner + 1) * tasks // owners
            taken = done + (owner + 1) * LINE
            with f.when(going()), f.repeat() as again:
                task = first + taken.atomic("add", 1)
                with f.when(task < stop):
                    faults = f.call(
                        step[Schedule.KERNEL], [step[Schedule.ARGUMENTS], address, task, scratch]
                    )
                    mine.set(mine.get() + 1)
                    with f.when(faults > 0):
                        (call + Call.FAULTS).atomic("or", faults)
                    after_task()
                again.set((task + 1 < stop) & going())
        with f.when(mine.get() > 0):
            done.atomic("add", mine.get())
        _spin(f, call[Call.YIELD], lambda _: (done.atomic_load() < tasks) & going())
        counter.set(number + 1)
        next_step.set((number + 1 < steps) & may_join())


def _run() -> str:
    """``run(call)``: the caller's side. It returns the faults that kernels have found so far.

    If it leaves ``PAUSED`` set, running it again goes on from there.
    """
    f = Function(1)
    call = f.table(0, frozen=False)
    schedule, pool = at_address(call[Call.SCHEDULE]), at_address(call[Call.POOL])
    with f.when(call[Call.PAUSED].equals(0)):
        counters = at_address(call[Call.ARENA] + schedule[Schedule.COUNTERS])
        with f.loop(0, schedule[Schedule.STEPS] * (schedule[Schedule.THREADS] + 1)) as counter:
            counters[counter * LINE] = 0
        call[Call.FAULTS] = 0
    call[Call.PAUSED] = 0
    has_pool, ended, tasks_run = (f.variable(0) for _ in range(3))
    pause_at = _now(f, call) + _NANOSECONDS_BETWEEN_PAUSES

    def take_pool() -> None:
        with f.when((pool + Pool.TAKEN).atomic("xchg", 1).equals(0)):
            has_pool.set(1)
            (pool + Pool.CALL).atomic("xchg", f.parameters[0])
            (pool + Pool.ROUND).atomic("add", 1)

    def after_task() -> None:
        _pause_if_due(f, call, tasks_run, pause_at)
        with f.when(has_pool.get().equals(0) & (call[Call.POOL] > 0)):
            is_due = (pool + Pool.ENDED).atomic_load() > ended.get()
            with f.when(is_due & (pool + Pool.TAKEN).atomic_load().equals(0)):
                take_pool()

    with f.when(call[Call.POOL] > 0):
        ended.set((pool + Pool.ENDED).atomic_load())
        with f.when((pool + Pool.CALLERS).atomic("add", 1).equals(0)):
            take_pool()
    _work(f, f.parameters[0], f.index(0), lambda: literal(f, True, BOOL), after_task)
    with f.when(has_pool.get() > 0):
        (pool + Pool.CALL).atomic("xchg", 0)
        _spin(f, call[Call.YIELD], lambda _: (pool + Pool.BUSY).atomic_load() > 0)
        (pool + Pool.TAKEN).atomic("xchg", 0)
    with f.when(call[Call.POOL] > 0):
        (pool + Pool.CALLERS).atomic("add", -1)
        (pool + Pool.ENDED).atomic("add", 1)
    return f.source(call[Call.FAULTS])


def _serve() -> str:
    """``serve(pool, me, yield)``: a worker's side. It returns once idle, or left with no core."""
    f = Function(3)
    pool, (_, me, call_yield) = f.table(0, frozen=False), f.parameters

    def has_core() -> Value:
        return me + (pool + Pool.CALLERS).atomic_load() <= (pool + Pool.CORES).atomic_load()

    with f.repeat() as again:
        seen = (pool + Pool.ROUND).atomic_load()

        def idle() -> Value:
            return (pool + Pool.ROUND).atomic_load().equals(seen)

        (pool + Pool.BUSY).atomic("add", 1)
        address = (pool + Pool.CALL).atomic_load()
        with f.when(address > 0):
            _work(f, address, me, has_core)
        (pool + Pool.BUSY).atomic("add", -1)
        _spin(f, call_yield, lambda spins: idle() & has_core() & (spins < _SPINS_BEFORE_SLEEP))
        again.set(~idle() & has_core())
    return f.source()


@functools.cache
def scheduler_code() -> MachineCode:
    return machine_code([_run(), _serve()], targets.TARGETS["generic"])
