"""Paddle's executors without their Python front, which works only in static mode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from graphq.forking import innermost_lock
from graphq.frontends.paddle.saved.fragments import body
from graphq.frontends.paddle.saved.steps import ends
from graphq.ir import Array


def _cpu() -> Any:
    place = core.Place()
    place.set_place(paddle.CPUPlace())
    return place


def _feed(scope: Any, names: Sequence[str], arrays: Sequence[Array]) -> None:
    for name, array in zip(names, arrays, strict=True):
        scope.var(name).get_tensor().set(np.asarray(array, order="C"), paddle.CPUPlace())


class PirExecutor:
    def __init__(self, program: Any, inputs: list[str]) -> None:
        self.scope, self.place = core.Scope(), _cpu()
        self.plan = core.Plan([core.Job("default")], {"default": program.clone()})
        self.executor = core.StandaloneExecutor(self.place, self.plan, self.scope)
        self.inputs, self.lock = inputs, innermost_lock()

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        with self.lock:
            _feed(self.scope, self.inputs, arrays)
            return [np.array(y) for y in self.executor.run(self.inputs, False)._move_to_list()]


class LegacyExecutor:
    """Paddle's first one, which runs each legacy op as the predictor does."""

    def __init__(self, program: Any) -> None:
        self.inputs, self.outputs = ends(program, "feed"), ends(program, "fetch")
        bare = type(program)(blocks=program.blocks)
        del bare.blocks[0].ops[:]
        bare.blocks[0].ops.extend(body(program))
        self.program = core.ProgramDesc(bare.SerializeToString())
        self.executor, self.lock = core.Executor(_cpu()), innermost_lock()

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        with self.lock:
            _feed(scope := core.Scope(), self.inputs, arrays)
            self.executor.run(self.program, scope, 0, False, True, self.outputs)
            return [np.array(scope.find_var(name).get_tensor()) for name in self.outputs]
