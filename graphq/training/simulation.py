"""A model under training: the user's own layers, each with its ``forward`` wrapped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graphq.ir import Array, Encoding
from graphq.training.backend import Backend, Layer, Layout, Tensor
from graphq.training.quantizers import ActivationQuantizer, WeightQuantizer, by_row

Key: TypeAlias = tuple[str, str]
"""A layer's path, and the name of one of its weight ops or of its ``input`` or ``output``."""

TensorName: TypeAlias = tuple[str, str, int]
"""A node's layer and op, and how many such nodes come before it."""


@dataclass(frozen=True)
class Product:
    """The quantizers of one weight op. A ``shared`` input arrives already quantized."""

    activation: ActivationQuantizer
    weight: WeightQuantizer
    shared: bool


@dataclass(frozen=True)
class Tap:
    """Quantizes a layer's input or output, whose channels are on ``axis``, for all its readers."""

    quantizer: ActivationQuantizer
    axis: int


@dataclass(frozen=True)
class Summary:
    """Enough of a tensor to know it again in another layout."""

    size: int
    moments: Array

    @classmethod
    def of(cls, values: Array, axis: int) -> Summary:
        others = tuple(i for i in range(values.ndim) if i != axis % values.ndim)
        with np.errstate(all="ignore"):
            moments = [values.mean(others, np.float64), abs(values).mean(others, np.float64)]
        return cls(values.size, np.stack(moments))

    def matches(self, other: Summary) -> bool:
        if (self.size, self.moments.shape) != (other.size, other.moments.shape):
            return False
        with np.errstate(all="ignore"):
            apart = np.linalg.norm(self.moments - other.moments)
        return bool(apart < 1e-3 * np.linalg.norm(self.moments))


@dataclass
class Recording:
    """One run. Weights are as ``weights.grouped`` gives them: the float one and the one used."""

    weights: dict[Key, tuple[Array, Array]] = field(default_factory=dict)
    tensors: list[tuple[Key, int, Summary]] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    results: list[Array] = field(default_factory=list)


class Simulation:
    """Wraps ``model`` in place. It changes no result until it is given quantizers."""

    def __init__(self, backend: Backend, model: Layer) -> None:
        self.backend, self.model = backend, model
        self.layers = dict(backend.layers(model))
        self.products: dict[Key, Product] = {}
        self.taps: dict[Key, Tap] = {}
        self.tapped: dict[TensorName, ActivationQuantizer] = {}
        self.tables: dict[str, Encoding] = {}
        self.frozen_ranges = self.frozen_norms = False
        self.recording: Recording | None = None
        for path, layer in self.layers.items():
            vars(layer)["forward"] = _Forward(self, path, vars(layer).get("forward"))

    def unwrap(self) -> Layer:
        """The model with its own ``forward`` methods again."""
        for layer in self.layers.values():
            forward = vars(layer).pop("forward")
            if (own := forward.own if isinstance(forward, _Forward) else forward) is not None:
                vars(layer)["forward"] = own
        return self.model

    def quantizers(self) -> Iterator[ActivationQuantizer]:
        yield from (product.activation for product in self.products.values())
        yield from self.tapped.values()

    def freeze(self, ranges: bool, norms: bool) -> None:
        if norms or self.frozen_norms:
            for norm in filter(self.backend.is_norm, self.layers.values()):
                norm.training = self.model.training and not norms
        self.frozen_ranges, self.frozen_norms = ranges, norms

    def record(self, example: Any, arrays: Sequence[Array] | None) -> Recording:
        self.recording = recording = Recording()
        try:
            recording.results = self.backend.run(self.model, example, arrays)
        finally:
            self.recording = None
        return recording

    def call(self, path: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        backend, layer = self.backend, self.layers[path]
        if self.frozen_norms and backend.is_norm(layer):
            layer.training = False  # every call of train() sets it again
        if self.recording is not None:
            self.recording.calls[path] += 1
        if args:
            args = (self._tapped((path, "input"), args[0]), *args[1:])
        result = backend.intercepted(layer, forward, partial(self._product, path))(*args, **kwargs)
        if path in self.tables and 0 not in result.shape:
            rows = by_row(backend.xp, backend.cast(result, backend.xp.float32), self.tables[path])
            result = backend.cast(rows, result.dtype)
        return self._tapped((path, "output"), result)

    def _observes(self, path: str) -> bool:
        """A part that is held in eval mode while the rest trains still needs its ranges."""
        return not self.frozen_ranges and (self.model.training or self.layers[path].training)

    def _tapped(self, key: Key, x: Any) -> Any:
        if self.recording is not None and self.backend.is_float(x) and x.ndim and 0 not in x.shape:
            values = self.backend.numpy(x)
            self.recording.tensors += [(key, a, Summary.of(values, a)) for a in (1, -1)]
        if (tap := self.taps.get(key)) is None:
            return x
        if key[1] == "output":
            return tap.quantizer(x, tap.axis, self._observes(key[0]))
        # The caller holds this tensor too, for a residual add, say. Replacing its data gives the
        # later readers the rounded values and leaves their gradients straight.
        rounded = tap.quantizer(x.clone(), tap.axis, self._observes(key[0]))
        x.data = rounded.detach().clone()
        return rounded

    def _product(
        self, path: str, name: str, x: Tensor, weight: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        used = weight
        if product := self.products.get((path, name)):
            if not product.shared:
                x = product.activation(x, layout.axis, self._observes(path))
            used = product.weight(weight, layout)
        if self.recording is not None:
            arrays = self._grouped(weight, layout), self._grouped(used, layout)
            self.recording.weights[path, name] = arrays
        return x, self.backend.cast(used, weight.dtype)

    def _grouped(self, weight: Tensor, layout: Layout) -> Array:
        whole = weight if layout.shard is None else layout.shard.whole(weight)
        values: Array = layout.grouped(self.backend.numpy(whole))
        return values.swapaxes(1, 2) if layout.transposed else values


class _Forward:
    """An object and not a closure, so that the model can be copied and pickled."""

    def __init__(self, simulation: Simulation, path: str, own: Callable[..., Any] | None) -> None:
        self.simulation, self.path, self.own = simulation, path, own

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """``inspect.signature`` follows this name, and trainers read the signature."""
        layer = self.simulation.layers[self.path]
        return self.own or type(layer).forward.__get__(layer, type(layer))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.simulation.call(self.path, self.__wrapped__, *args, **kwargs)
