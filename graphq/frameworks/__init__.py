"""The bridge to torch and Paddle. Each is imported only when a model of its kind arrives."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

from graphq.errors import GraphqError
from graphq.forking import NO_FORK
from graphq.frameworks.isolation import root_logger_kept
from graphq.frameworks.original import Original, Runner
from graphq.ir import Array, Graph


class Untraceable(GraphqError):
    """The model runs, but not as one graph. ``parts`` finds the submodules that do."""


class Engine(Protocol):
    """What a wrapped model runs: one array for each graph input in, one for each output out."""

    def __call__(self, arrays: Sequence[Array]) -> list[Array]: ...


class Traced(Protocol):
    """A user's model as a graph, with the way back to a model of the same kind."""

    @property
    def graph(self) -> Graph: ...

    @property
    def layers(self) -> Mapping[str, type]:
        """The class of each layer, by its dotted path. A saved program has none."""

    @property
    def original(self) -> Original | None:
        """The model that the graph was traced from. A pickle leaves it behind."""

    def arrays(self, batch: Any) -> list[Array]:
        """The graph's inputs for an example or a calibration batch, without any labels."""

    @property
    def wrap(self) -> Callable[[Engine], Any]:
        """Makes a model that is called like the user's and runs an engine, kept as ``_engine``.

        It holds neither the graph nor the user's model.
        """

    def emit(self, graph: Graph) -> Any:
        """``graph`` as a float model of the user's kind, with the graph kept as its ``_graph``.

        Its ``on_arrays`` is an ``Engine``.
        """


class Parts(Protocol):
    """The largest submodules that can be traced, of a model that cannot be as a whole."""

    @property
    def traced(self) -> Mapping[str, Traced]:
        """By path. Their layers have their paths in the whole model."""

    @property
    def layers(self) -> Mapping[str, type]: ...

    @property
    def calls(self) -> Mapping[str, int]:
        """How often the example calls each part."""

    @property
    def left(self) -> Mapping[str, int]:
        """The layers with weights that are in no part, with their multiply-adds on the example."""

    @property
    def reason(self) -> str:
        """What happened, for the user."""

    @property
    def original(self) -> Original | None:
        """The whole model, on the tensors of its inputs and results."""

    def arrays(self, batch: Any) -> list[Array]:
        """Those inputs for a calibration batch, without its labels."""

    def assemble(self, modules: Mapping[str, Any]) -> Any:
        """A copy of the user's model with ``modules`` in the place of the parts."""

    def runner(self, assembled: Any) -> Runner:
        """Calls ``assembled`` itself, so any state of its own moves on."""

    def emptied(self) -> Parts:
        """Without what was ``traced``, which holds a copy of the weights."""


def trace(model: Any, example_inputs: Any) -> Traced:
    """Trace ``model`` with the framework that it belongs to."""
    traced: Traced = framework_of(model).trace(model, example_inputs)
    return traced


def parts(
    model: Any, example_inputs: Any, error: Untraceable, refused: Collection[str] = ()
) -> Parts:
    """What can be traced of a model that raised ``error``, but for the paths ``refused``."""
    found: Parts = framework_of(model).parts(model, example_inputs, error, refused)
    return found


def framework_of(model: Any) -> Any:
    """graphq's package for the framework that ``model`` belongs to."""
    packages = {cls.__module__.partition(".")[0] for cls in type(model).__mro__}
    if isinstance(model, str | os.PathLike):
        packages = {"paddle"}
    for name in ("torch", "paddle"):
        if name in packages:
            return framework(name)
    raise GraphqError(
        f"Cannot trace a {type(model).__name__}: give a torch.nn.Module, an ExportedProgram, a "
        "paddle.nn.Layer, a Paddle Program, or the path of a saved Paddle inference program."
    )


def framework(name: str) -> Any:
    """graphq's package for ``"torch"`` or ``"paddle"``."""
    try:
        with NO_FORK, root_logger_kept():
            return importlib.import_module(f"graphq.frameworks.{name}")
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise GraphqError(
            f"This model needs {name}, which is not installed; install graphq's [{name}] extra."
        ) from error
