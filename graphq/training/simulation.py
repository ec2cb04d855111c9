"""A model under training: the user's own layers, each with its ``forward`` wrapped."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from graphq.ir import Array, Encoding
from graphq.training.backend import Backend, Layer, Layout, Tensor
from graphq.training.quantizers import ActivationQuantizer, WeightQuantizer, by_row

ProductName: TypeAlias = tuple[str, str]
"""A layer's path, and the name of one of its weight ops."""

Edge: TypeAlias = tuple[str, str]
"""A layer's path, and ``input`` or ``output``."""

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


@dataclass(frozen=True, eq=False)
class ProductCall:
    """``shape`` is that of the weight as ``weights.grouped`` gives it."""

    product: ProductName
    shape: tuple[int, ...]
    parameters: tuple[str, ...]


@dataclass
class Recording:
    """One run. ``products`` has the calls of weight ops in each layer."""

    products: defaultdict[str, list[ProductCall]] = field(default_factory=lambda: defaultdict(list))
    tensors: list[tuple[Edge, int, Summary]] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    results: list[Array] = field(default_factory=list)


class Simulation:
    """Wraps ``model`` in place. It changes no result until it is given quantizers.

    A layer with several paths goes by its first, which ``first_paths`` gives for each.
    """

    def __init__(self, backend: Backend, model: Layer) -> None:
        self.backend, self.model = backend, model
        named = backend.layers(model)
        first = {id(layer): path for path, layer in reversed(list(named.items()))}
        self.first_paths = {path: first[id(layer)] for path, layer in named.items()}
        self.layers = {path: named[path] for path in self.first_paths.values()}
        self.products: dict[ProductName, Product] = {}
        self.taps: dict[Edge, Tap] = {}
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

    def rounded(self, name: ProductName, weight: Array) -> Array:
        """A whole, grouped ``weight`` as the product of that name would round it."""
        if (product := self.products.get(name)) is None:
            return weight
        tensor = self.backend.tensor(weight.reshape(-1, *weight.shape[2:]))
        rounded = product.weight(tensor, Layout(1, groups=len(weight)))
        return self.backend.numpy(rounded).reshape(weight.shape)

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

    def _tapped(self, edge: Edge, x: Any) -> Any:
        if self.recording is not None and self.backend.is_float(x) and x.ndim and 0 not in x.shape:
            values = self.backend.numpy(x)
            self.recording.tensors += [(edge, a, Summary.of(values, a)) for a in (1, -1)]
        if (tap := self.taps.get(edge)) is None:
            return x
        if edge[1] == "output":
            return tap.quantizer(x, tap.axis, self._observes(edge[0]))
        # The caller holds this tensor too, for a residual add, say. Replacing its data gives the
        # later readers the rounded values and leaves their gradients straight.
        rounded = tap.quantizer(x.clone(), tap.axis, self._observes(edge[0]))
        x.data = rounded.detach().clone()
        return rounded

    def _product(
        self, path: str, name: str, x: Tensor, weight: Tensor, layout: Layout
    ) -> tuple[Tensor, Tensor]:
        if self.recording is not None:
            call = ProductCall((path, name), _grouped_shape(weight, layout), layout.parameters)
            self.recording.products[path].append(call)
        if (product := self.products.get((path, name))) is None:
            return x, weight
        if not product.shared:
            x = product.activation(x, layout.axis, self._observes(path))
        return x, self.backend.cast(product.weight(weight, layout), weight.dtype)


def _grouped_shape(weight: Tensor, layout: Layout) -> tuple[int, ...]:
    whole = weight if layout.shard is None else layout.shard.whole(weight)
    groups, first, second, window = layout.grouped(whole).shape
    return (groups, second, first, window) if layout.transposed else (groups, first, second, window)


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
