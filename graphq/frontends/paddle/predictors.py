"""Stock Paddle's predictor on saved files, always in the other process."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from paddle import inference

from graphq.check.original import fastest
from graphq.frontends.paddle.child import apart
from graphq.ir import Array


@dataclass(frozen=True)
class Predictor:
    """``files`` are the program and, unless each has a file of its own, the parameters.

    One that is not ``tuned`` as by default runs each op as it is written, without the passes and
    oneDNN, which give wrong answers for some programs. Each method may raise a ``Failure``.
    """

    files: tuple[Path, ...]
    tuned: bool
    _loading: uuid.UUID = field(default_factory=uuid.uuid4)  # the files may change

    def load(self) -> None:
        apart(_load, self)

    def __call__(self, feed: Mapping[str, Array]) -> list[Array]:
        return apart(_predicted, self, feed)

    def seconds(self, feed: Mapping[str, Array]) -> float:
        return apart(_seconds, self, feed)


@functools.lru_cache(maxsize=1)
def _loaded(predictor: Predictor) -> Any:
    config = inference.Config()
    if len(predictor.files) == 1:
        config.set_model(str(predictor.files[0].parent))
    else:
        config.set_model(*map(str, predictor.files))
    if not predictor.tuned:
        config.disable_onednn()
        config.switch_ir_optim(False)
    return inference.create_predictor(config)


def _load(predictor: Predictor) -> None:
    _loaded(predictor)


def _predicted(predictor: Predictor, feed: Mapping[str, Array]) -> list[Array]:
    stock = _loaded(predictor)
    for name, array in feed.items():
        stock.get_input_handle(name).copy_from_cpu(np.asarray(array, order="C"))
    try:
        stock.run()
        return [stock.get_output_handle(name).copy_to_cpu() for name in stock.get_output_names()]
    except Exception:
        _loaded.cache_clear()  # it may have stopped anywhere
        raise


def _seconds(predictor: Predictor, feed: Mapping[str, Array]) -> float:
    _loaded(predictor)
    return fastest(functools.partial(_predicted, predictor, feed))
