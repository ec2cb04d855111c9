"""What a source of models provides, and the search for the one that takes a model.

A frontend is a package under ``graphq.frontends``, imported only when a model of its kind arrives.
"""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from graphq.bundle import Bundle
from graphq.check.original import Original
from graphq.check.streams import State
from graphq.errors import GraphqError, Untraceable
from graphq.forking import NO_FORK
from graphq.ir import Array, Graph
from graphq.ir.ops import HostCall
from graphq.isolation import root_logger_kept
from graphq.model import FloatWrapper, Runner, Wrapper
from graphq.signature import Signature

NAMES = ("torch", "paddle", "onnx")

Marks: TypeAlias = Mapping[str, Mapping[str, Any] | None]
"""The settings that a model carries for its layers, by path. None keeps a layer in float."""


class Source(Protocol):
    def trace(self, model: Any, example_inputs: Any) -> Traced:
        """It raises ``Untraceable`` for a model that runs, but not as one graph."""

    def trace_stream(self, model: Any, example_inputs: Any) -> Traced | None:
        """An ``Untraceable`` model with its state as inputs and outputs, if that is all tensors."""

    def trace_parts(
        self, model: Any, example_inputs: Any, error: Untraceable, refused: Collection[str]
    ) -> Parts:
        """What can be traced of a model that raised ``error``, but for the paths ``refused``."""


class Frontend(Source, Protocol):
    def accepts(self, model: Any) -> bool: ...

    def recording(self, model: Any) -> Any:
        """A float copy of ``model`` that writes down how it is called."""

    def site(self, root: Any, path: str, obstacle: Untraceable | None) -> Source:
        """For the layer at ``path``, which is traced only in parts if there is an ``obstacle``."""

    def bundle(self, model: Any) -> Bundle | None:
        """The finished graphs in ``model``, if it has any, with their places."""

    def restored(self, bundle: Bundle, into: Any) -> Any:
        """A model of the class of ``into`` that runs these graphs."""

    def members(self, model: Any) -> Iterable[Any]:
        """The layers within ``model``, at any depth."""

    def fuse_layers(
        self, model: Any, example_inputs: Any, layers: Sequence[Sequence[str]], inplace: bool
    ) -> Any: ...

    def load_host(self, data: bytes) -> HostCall:
        """The host op whose ``dump`` gave ``data``."""

    def as_layer(self, function: Any) -> Any:
        """A function of tensors as a model; a model as itself."""

    def assign(self, parameter: Any, values: Array) -> None: ...


@dataclass(frozen=True)
class Carrying:
    """The state that a model has now, and whether a runner of its graph follows it from there."""

    start: State
    follows: Callable[[Runner], bool]


@dataclass(frozen=True)
class Traced(ABC):
    """A user's model as a graph, with the way back to a model of the same kind.

    ``layers`` has the class of each layer by its dotted path, and ``quantized_outputs`` those whose
    results the model marks for quantization. ``sources`` are the files that it was read from.
    ``aliases`` are other names by which settings may select layers.
    ``declared_sizes`` has what those say of a symbol, though they take other sizes too.
    With ``carrying``, the graph takes the signature's state after the model's own ``arrays``.
    """

    graph: Graph
    _: KW_ONLY
    layers: Mapping[str, type] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    original: Original | None = None
    marks: Marks = field(default_factory=dict)
    quantized_outputs: Collection[str] = ()
    sources: tuple[Path, ...] = ()
    declared_sizes: Mapping[str, int] = field(default_factory=dict)
    carrying: Carrying | None = None

    @property
    @abstractmethod
    def signature(self) -> Signature: ...

    @abstractmethod
    def arrays(self, batch: Any) -> list[Array]:
        """The graph's inputs for an example or a calibration batch, without any labels."""

    @property
    @abstractmethod
    def wrap(self) -> Callable[[Runner], Wrapper]:
        """Makes a model that is called like the user's. It holds neither that nor the graph."""

    @abstractmethod
    def emit(self, graph: Graph) -> FloatWrapper:
        """``graph`` as a float model of the user's kind."""

    def step_fault(self, graph: Graph) -> str | None:
        """Why ``graph`` cannot write text with a cache, if so. None where no text is written."""
        return None


@dataclass(frozen=True)
class Parts:
    """The largest submodules that can be traced, of a model that cannot be as a whole.

    ``calls`` says how often the example calls each. The layers with weights that are ``left`` out
    have their multiply-adds on the example. ``original`` is the whole model, and ``arrays`` gives
    its inputs for a batch. ``assemble`` copies it, with other modules at the parts' paths. The
    ``runner`` of such a copy calls that itself, so any state of its own moves on.
    """

    traced: Mapping[str, Traced]
    layers: Mapping[str, type]
    marks: Marks
    calls: Mapping[str, int]
    left: Mapping[str, int]
    reason: str
    original: Original | None
    arrays: Callable[[Any], list[Array]]
    assemble: Callable[[Mapping[str, Any]], Any]
    runner: Callable[[Any], Runner]

    def emptied(self) -> Parts:
        """Without what was ``traced``, which holds a copy of the weights."""
        return replace(self, traced={})


def trace(model: Any, example_inputs: Any) -> Traced:
    return of(model).trace(model, example_inputs)


def of(model: Any) -> Frontend:
    return named(name_of(model))


def name_of(model: Any) -> str:
    """Only the frontends that may take ``model`` are imported and asked."""
    is_path = isinstance(model, str | os.PathLike)
    for name in ["onnx" if is_onnx_file(model) else "paddle"] if is_path else frameworks_of(model):
        if named(name).accepts(model):
            return name
    kind = repr(os.fspath(model)) if is_path else f"a {type(model).__name__}"
    raise GraphqError(
        f"Cannot trace {kind}: give a torch.nn.Module, an ExportedProgram, a paddle.nn.Layer, a "
        "Paddle Program, an onnx.ModelProto, or the path of an .onnx file or of a saved Paddle "
        "inference program first, and the example inputs second."
    )


def is_onnx_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx" and not os.path.isdir(path)


def frameworks_of(value: Any) -> list[str]:
    """Those from which the class of ``value`` descends."""
    packages = {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
    return [name for name in NAMES if name in packages]


def named(name: str) -> Frontend:
    try:
        with NO_FORK, root_logger_kept():
            package: Any = importlib.import_module(f"graphq.frontends.{name}")
        frontend: Frontend = package.FRONTEND
        return frontend
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise GraphqError(
            f"This model needs {name}, which is not installed; install graphq's [{name}] extra."
        ) from error
