"""What quantization-aware training needs of a framework. Tensors and layers are the framework's."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

from graphq.ir import Array

Tensor: TypeAlias = Any
Layer: TypeAlias = Any


class Shard(Protocol):
    """This process's share of a linear layer whose weight is split between processes."""

    @property
    def split(self) -> Literal["inputs", "outputs"]: ...

    def largest(self, values: Tensor) -> Tensor:
        """The elementwise maximum over the processes."""

    def own(self, values: Tensor) -> Tensor:
        """This process's part of the last axis."""

    def whole(self, weight: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Layout:
    """Of one call of a weight op. ``axis`` holds the input's channels.

    The weight is (outputs, inputs, ...), or the other way round if ``transposed``. It was made from
    ``parameters``, as in ``Origin``; they are left out where the layer alone tells its weight.
    """

    axis: int
    transposed: bool = False
    groups: int = 1
    shard: Shard | None = None
    parameters: tuple[str, ...] = ()

    def grouped(self, weight: Tensor) -> Tensor:
        """As (groups, first axis within a group, second axis, window)."""
        return weight.reshape([self.groups, weight.shape[0] // self.groups, weight.shape[1], -1])


class Backend(Protocol):
    @property
    def xp(self) -> Any:
        """The framework itself, for the functions that torch and Paddle spell alike."""

    def is_float(self, value: object) -> bool:
        """Whether ``value`` is a tensor of floats."""

    def cast(self, x: Tensor, dtype: Any) -> Tensor: ...

    def numpy(self, x: Tensor) -> Array: ...

    def tensor(self, values: Array) -> Tensor: ...

    def assign(self, x: Tensor, values: Tensor) -> None:
        """Change ``x`` in place, without gradients."""

    def largest(self, values: Tensor) -> Tensor:
        """The elementwise maximum over all the processes that train the layer."""

    def add_state(
        self, layer: Layer, name: str, values: Array, model: Layer, learned: bool
    ) -> None:
        """Give ``layer`` a parameter or a buffer, on the device that it runs on."""

    def layers(self, model: Layer) -> Mapping[str, Layer]:
        """By path. One that has several comes under each."""

    def is_norm(self, layer: Layer) -> bool:
        """Whether ``layer`` is a batch norm with running statistics."""

    def norm_scale(self, norm: Layer) -> Tensor:
        """What a batch norm multiplies each channel by in eval mode."""

    def is_table(self, layer: Layer) -> bool:
        """Whether ``layer`` returns rows of its weight, and does nothing else."""

    def shard(self, layer: Layer) -> Shard | None: ...

    def intercepted(
        self, layer: Layer, forward: Callable[..., Any], product: Callable[..., Any]
    ) -> Callable[..., Any]:
        """``forward``, with ``product(name, x, weight, layout) -> (x, weight)`` before each weight
        op. A name tells the ops of one call apart, and is the same in every call."""

    def copied(self, model: Any) -> Layer: ...

    def make_standalone(self, model: Layer) -> None:
        """Change ``model`` so that this process can run it alone."""

    def detached(self, example: Any) -> Any:
        """A copy of the example inputs that holds on to nothing."""

    def run(self, model: Layer, example: Any, arrays: Sequence[Array] | None) -> list[Array]:
        """The results in eval mode for ``example``, with any ``arrays`` in its tensors' place."""
