"""A ``PackedSequence`` while a model is traced.

Layers work on the padded tensor that it was packed from, and on its lengths. Its ``data`` and
``batch_sizes`` are what torch would give, and join the graph only if the model reads them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.overrides import TorchFunctionMode

from graphq.frontends.torch import private
from graphq.frontends.torch.converters.sequences import CELLS
from graphq.isolation import patched

_MOST_ROWS = 2**24
_LIBRARY = torch.library.Library("graphq", "FRAGMENT")
_LIBRARY.define("count_to(Tensor count, SymInt most) -> Tensor")
_LIBRARY.define(
    "padded_layers(str name, Tensor x, Tensor lengths, Tensor[] states, Tensor[] parameters, "
    "bool has_biases, int layers, float dropout, bool training, bool bidirectional) -> Tensor[]"
)


@torch.library.register_fake("graphq::count_to", lib=_LIBRARY)
def _counted(count: Tensor, most: Any) -> Tensor:
    """``arange(count)``, whose size is no Python number."""
    return count.new_empty(torch.library.get_ctx().new_dynamic_size())


@torch.library.register_fake("graphq::padded_layers", lib=_LIBRARY)
def _results(name: str, x: Tensor, lengths: Tensor, states: Any, *settings: Any) -> list[Tensor]:
    output = x.new_empty((*x.shape[:2], (1 + settings[-1]) * states[0].shape[2]))
    return [output, *(each.new_empty(each.shape) for each in states)]


def _conjugate(counts: Tensor, most: Any) -> Tensor:
    """The batch sizes for some lengths, or the lengths for some batch sizes."""
    return (torch.ops.graphq.count_to(counts.amax(), most)[:, None] < counts).sum(1)


def _caller() -> tuple[str, str]:
    """The module and the function that made the call which the mode is handling."""
    frame: Any = inspect.currentframe()
    while frame.f_code.co_filename == __file__ or frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return frame.f_globals.get("__name__"), frame.f_code.co_name


class _Listed:
    """What ``tolist`` or ``numpy`` gives of a vector of integers, unread until the model looks in.

    Older code hands its lengths over so, and torch only makes a tensor of them again.
    """

    def __init__(self, tensor: Tensor, read: Callable[[Tensor], Any]) -> None:
        self.tensor, self._values = tensor, functools.cache(partial(read, tensor))

    def __getattr__(self, name: str) -> Any:
        if name == "tolist":
            return lambda: self
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._values(), name)

    def __len__(self) -> int:
        return len(self._values())

    def __getitem__(self, index: Any) -> Any:
        return self._values()[index]


def _listed(read: Callable[..., Any], x: Tensor, **options: Any) -> Any:
    is_lengths = x.ndim == 1 and x.dtype in (torch.int32, torch.int64)
    return _Listed(x, read) if is_lengths else read(x, **options)


def _as_tensor(values: Any, *args: Any, **options: Any) -> Tensor:
    return torch.as_tensor(
        values.tensor if isinstance(values, _Listed) else values, *args, **options
    )


class _Packing(TorchFunctionMode):
    def __init__(self, has_layers: bool) -> None:
        super().__init__()
        # By the id of a tensor, which is kept too: batch sizes, or data and its version.
        self._lengths: dict[int, tuple[Tensor, Tensor]] = {}
        self._padded: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        self._handlers: dict[Any, Callable[..., Any]] = {
            private.pack_padded_sequence: self._pack,
            private.pad_packed_sequence: self._pad,
            Tensor.size: self._size,
            Tensor.__getitem__: self._item,
            **{getattr(torch, name): partial(self._layers, name) for name in CELLS},
        }
        if has_layers:
            self._handlers |= {
                read: partial(_listed, read) for read in (Tensor.tolist, Tensor.numpy)
            }
            self._handlers[torch.as_tensor] = _as_tensor

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._handlers.get(function, function)(*args, **kwargs or {})

    def _size(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """torch compares the longest length with the total one. ``_pad`` does so instead."""
        return 0 if _caller() == (rnn.__name__, "pad_packed_sequence") else x.size(*args, **kwargs)

    def _item(self, x: Tensor, index: Any) -> Any:
        """torch's layers take the batch from the first of the batch sizes."""
        is_first = isinstance(index, int) and not index and not x.is_floating_point()
        if is_first and _caller() == (nn.RNNBase.__module__, "forward"):
            return self._lengths_of(x).shape[0]
        return x[index]

    def _lengths_of(self, batch_sizes: Tensor) -> Tensor:
        if id(batch_sizes) not in self._lengths:
            self._lengths[id(batch_sizes)] = batch_sizes, _conjugate(batch_sizes, _MOST_ROWS)
        return self._lengths[id(batch_sizes)][1]

    def _unpacked(self, data: Tensor, batch_sizes: Tensor) -> Tensor:
        """As (time, batch, ...), with anything in the padding."""
        if known := self._padded.get((id(data), private.version(data))):
            return known[1]
        rows, sizes = torch.arange(self._lengths_of(batch_sizes).shape[0]), batch_sizes[:, None]
        return data[torch.where(rows < sizes, sizes.cumsum(0) - sizes + rows, 0)]

    def _packed(self, padded: Tensor, batch_sizes: Tensor, places: Tensor) -> Tensor:
        earlier = batch_sizes.cumsum(0) <= places[:, None]
        data = padded[earlier.sum(1), places - (earlier * batch_sizes).sum(1)]
        self._padded[id(data), private.version(data)] = data, padded
        return data

    def _pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, int(batch_first))
        batch_sizes = _conjugate(lengths, x.shape[0])
        places = torch.ops.graphq.count_to(lengths.sum(), x.shape[0] * x.shape[1])
        self._lengths[id(batch_sizes)] = batch_sizes, lengths
        return self._packed(x, batch_sizes, places), batch_sizes

    def _pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, total: Any
    ) -> tuple[Tensor, Tensor]:
        padded, lengths = self._unpacked(data, batch_sizes), self._lengths_of(batch_sizes)
        if isinstance(total, int) and not total:
            times = torch.ops.graphq.count_to(lengths.amax(), padded.shape[0])
        else:  # the lookup refuses a length that is over the total
            times, lengths = torch.arange(total), torch.arange(total + 1).index_select(0, lengths)
        exists = times[:, None] < lengths
        times = torch.where(times < lengths.amax(), times, 0)
        if not padded.is_cpu:  # as lengths always are
            exists, times = exists.to(padded.device), times.to(padded.device)
        steps = padded.index_select(0, times)
        padded = torch.where(exists[(..., *[None] * (padded.ndim - 2))], steps, fill)
        return padded.transpose(0, int(batch_first)), lengths

    def _layers(self, name: str, x: Tensor, *arguments: Any) -> Any:
        if x.ndim == 3:
            return getattr(torch, name)(x, *arguments)
        batch_sizes, state, *settings = arguments
        padded, lengths = self._unpacked(x, batch_sizes), self._lengths_of(batch_sizes)
        states = [state] if isinstance(state, Tensor) else list(state)
        y, *finals = torch.ops.graphq.padded_layers(name, padded, lengths, states, *settings)
        return self._packed(y, batch_sizes, torch.arange(x.shape[0])), *finals


def _check_unless_packed(layer: nn.RNNBase, x: Tensor, state: Any, batch_sizes: Any) -> None:
    """torch's check would make an int of the batch. The graph's own op holds the sizes."""
    if batch_sizes is None:
        type(layer).check_forward_args(layer, x, state, batch_sizes)


def _inverse(permutation: Tensor | None) -> Tensor | None:
    return None if permutation is None else permutation.argsort()


@contextlib.contextmanager
def packed_sequences(twin: nn.Module) -> Iterator[None]:
    """torch inverts a permutation with a scatter, which would be a host op."""
    layers = [layer for layer in twin.modules() if isinstance(layer, nn.RNNBase)]
    for layer in layers:
        vars(layer)["check_forward_args"] = partial(_check_unless_packed, layer)
    with patched(rnn, invert_permutation=_inverse), _Packing(bool(layers)):
        yield
