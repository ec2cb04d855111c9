"""What puts graphs back into the user's class, as plain data that a file can hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from graphq.ir import Array
from graphq.model import Compiled


@dataclass(frozen=True)
class Place:
    """The layer that a graph stands for, and what its signature does not say of the results.

    ``classes`` has ``module:name`` by dotted path in the result. ``stale`` names what the float
    layer's calls write, and ``withheld`` the caches that they return and the graph does not.
    """

    path: str = ""
    classes: Mapping[str, str] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ()
    stale: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()


@dataclass(frozen=True)
class Skeleton:
    """The user's model, by dotted names: what another must share, and the tensors that it gets.

    ``shapes`` are those of the parameters, and ``settings`` the text of each number, flag or string
    that a ``forward`` names. ``tensors`` are those that code outside the graphs may use.
    """

    name: str
    shapes: Mapping[str, tuple[int, ...]]
    settings: Mapping[str, str]
    tensors: Mapping[str, Array]
    places: tuple[Place, ...]


@dataclass(frozen=True)
class Bundle:
    """One graph for each of the skeleton's places. With no skeleton, one for the whole model."""

    graphs: Sequence[Compiled]
    skeleton: Skeleton | None
