"""Arrays of one float type in another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphq.ir import DOUBLE, FLOAT, Array

_LIMITS = np.finfo(FLOAT)


def as_float32(values: Array) -> Array:
    """What is finite stays finite, as a mask must, and what is not zero stays so, as an epsilon."""
    try:
        with np.errstate(over="raise", under="raise"):
            return values.astype(FLOAT)
    except FloatingPointError:
        sizes = np.clip(np.abs(values), _LIMITS.smallest_normal, _LIMITS.max)
        return np.where(np.isinf(values), values, np.sign(values) * sizes).astype(FLOAT)


def as_input(array: Array, wanted: np.dtype[Any]) -> Array:
    """Floats of any width suit a float input. Another mismatch is left for the graph to refuse."""
    if array.dtype == wanted or not array.dtype.kind == wanted.kind == "f":
        return array
    return as_float32(array) if (array.dtype, wanted) == (DOUBLE, FLOAT) else array.astype(wanted)


def widest_taken(
    given: Sequence[Any], narrow: Sequence[Any], run: Callable[[list[Any]], object]
) -> list[Any]:
    """A model's inputs: each as ``given`` if the model can ``run`` on that, and else ``narrow``."""
    wide = [at for at, x in enumerate(given) if x.dtype != narrow[at].dtype]
    chosen = list(narrow)
    for positions in [wide] * (len(wide) > 1) + [[at] for at in wide]:
        trial = [given[at] if at in positions else x for at, x in enumerate(chosen)]
        with contextlib.suppress(Exception):  # the user's code may raise anything
            run(trial)
            chosen = trial
            if positions == wide:
                break
    return chosen
