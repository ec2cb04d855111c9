"""Ops that bring values into a graph: inputs, constants, sizes and host ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from graphq.ir.node import BOOL, INT64, Array, Needs, Node, TensorType, primitive
from graphq.ir.size import Dim


class HostCall(Protocol):
    """An op that graphq lacks, run by the framework that it came from."""

    @property
    def name(self) -> str:
        """The framework's name for the op."""

    @property
    def framework(self) -> str:
        """``"torch"``, ``"paddle"`` or ``"onnx"``."""

    @property
    def attrs(self) -> Mapping[str, Any]:
        """The op's arguments other than tensors, by the framework's names for them."""

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        """The op's results. It must leave ``arrays`` as they are."""

    def dump(self) -> bytes:
        """The op as data, never a pickle, for its framework package's ``load_host`` to read."""


@primitive(None)
def input_(needs: Needs, *, name: str, type: TensorType) -> TensorType:
    return type


@primitive(lambda *, value: value)
def const_(needs: Needs, *, value: Array) -> TensorType:
    return TensorType(value.dtype, value.shape)


@primitive(lambda *, value: value)
def size(needs: Needs, *, value: Dim) -> TensorType:
    """A run-time size as a scalar."""
    return TensorType(INT64, ())


@primitive(lambda *, count: np.arange(count))
def arange(needs: Needs, *, count: Dim) -> TensorType:
    needs.at_least(count, 0, "the count cannot be negative")
    return TensorType(INT64, (count,))


@primitive(None, has_items=True)
def host(
    needs: Needs, *operands: TensorType, call: HostCall, results: tuple[TensorType, ...]
) -> TensorType:
    return TensorType(BOOL, ())


@primitive(lambda results, *, index, type: results[index])
def item(needs: Needs, host: TensorType, *, index: int, type: TensorType) -> TensorType:
    return type


def host_results(
    call: HostCall, operands: Sequence[Node], results: Sequence[TensorType], layer: str = ""
) -> list[Node]:
    """A node for each result of a host op."""
    return items(host(*operands, call=call, results=tuple(results)).named(layer))


def items(node: Node) -> list[Node]:
    """A node for each result of an op that has items."""
    results = enumerate(node.attrs["results"])
    return [item(node, index=i, type=result).named(node.layer) for i, result in results]
