"""Running the float graph on batches, and gathering statistics of the tensors to be quantized."""

from __future__ import annotations

import contextlib
import copy
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import FLOAT, Array, Graph, Node, Shape, ops
from graphq.ir.binding import bind_inputs
from graphq.ir.size import evaluate
from graphq.lowering import Program
from graphq.quant.batches import is_separable, pieces
from graphq.quant.padding import visibilities
from graphq.quant.placement import Placement, Site, place, with_imports_in_place
from graphq.quant.scenes import is_picture, scene
from graphq.quant.selection import Choice
from graphq.quant.statistics import MASK, Statistics, as_rows

_VALUES_AT_ONCE = 2**22
_KEPT_BATCHES = 8
_FEW_EXAMPLES = 4
_SCENES = 3


def site_rows(site: Site, values: Array) -> Array:
    return values.reshape(-1, 1) if site.axis is None else as_rows(values, site.axis)


class Calibrator:
    """An engine that answers as the float model does, and remembers what it has seen.

    ``statistics`` has an entry for each site of ``placement``, and ``kept`` a few small batches.
    """

    def __init__(self, graph: Graph, layers: Mapping[str, Choice], outputs: Collection[str] = ()):
        self.graph, self.layers, self.outputs = with_imports_in_place(graph), layers, outputs
        self.examples = 0
        self.bare = False
        self.kept: list[list[Array]] = []
        self.statistics = [
            Statistics(_channels(site), site.config.activation_observer)
            for site in self.placement.sites
        ]
        self.extremes = [
            np.zeros((2, evaluate(conv.shape[1], {})), FLOAT) for conv in self.portable
        ]

    @cached_property
    def placement(self) -> Placement:
        return place(self.graph, self.layers, self.outputs)

    @property
    def thin(self) -> bool:
        """Whether the data is little, or only the example (``bare``), which may be made up."""
        return self.bare or self.examples < _FEW_EXAMPLES

    @property
    def portable(self) -> list[Node]:
        """The convolutions whose results other runtimes will want the ``extremes`` of."""
        return [
            node
            for node, choice in self.placement.choices.items()
            if node.op is ops.conv and getattr(choice, "activation_granularity", "") == "tensor"
        ]

    @cached_property
    def _program(self) -> Program:
        tensors = [site.tensor for site in self.placement.sites]
        watched = [*self._visibilities.values(), *tensors, *self.portable]
        return Program(self.graph.with_outputs([*self.graph.outputs, *watched]), any_layout=True)

    @cached_property
    def _visibilities(self) -> dict[Shape, Node]:
        return visibilities(self.graph)

    @cached_property
    def _separable(self) -> bool:
        return is_separable(self.graph)

    def __getstate__(self) -> dict[str, Any]:
        derived = ("placement", "_program", "_visibilities")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        known = bind_inputs(self.graph, arrays)
        self._check_inputs(arrays)
        if not self._separable:
            return self._observe(arrays)
        # Every watched tensor is held at once, so a large batch is taken a little at a time.
        shapes = (site.tensor.shape for site in self.placement.sites)
        values = sum(math.prod(evaluate(size, known) for size in shape) for shape in shapes)
        size = max(1, len(arrays[0]) * _VALUES_AT_ONCE // max(values, 1))
        answers = [self._observe(piece) for piece in pieces(arrays, size)]
        return [np.concatenate(parts) for parts in zip(*answers, strict=True)]

    def improvise(self) -> None:
        """Make the most of having seen only the example."""
        self.bare = True
        convs = [node for node in self.placement.choices if node.op is ops.conv]
        if len(convs) < 2 or not self.kept:
            return
        example = pieces(self.kept[0], 1)[0] if self._separable else self.kept[0]
        for seed in range(_SCENES if any(map(is_picture, example)) else 0):
            with contextlib.suppress(GraphqError):  # the model need not accept what is made up
                self([scene(x, seed) if is_picture(x) else x for x in example])

    def merged(self, others: Sequence[Calibrator]) -> Calibrator:
        """A calibrator that has also seen what ``others``, of the same model, have."""
        result = copy.copy(self)
        result.statistics, result.extremes = copy.deepcopy((self.statistics, self.extremes))
        for other in others:
            if _outline(other) != _outline(self):
                raise GraphqError(
                    "The prepared models differ, so their statistics cannot be merged; prepare "
                    "each from the same model, example and settings."
                )
            result.examples += other.examples
            result.kept = [*result.kept, *other.kept][:_KEPT_BATCHES]
            for ours, theirs in zip(result.statistics, other.statistics, strict=True):
                ours.merge(theirs)
            result._stretch(other.extremes)
        return result

    def _stretch(self, extremes: Sequence[Array]) -> None:
        for ours, (low, high) in zip(self.extremes, extremes, strict=True):
            ours[:] = np.minimum(ours[0], low), np.maximum(ours[1], high)

    def _check_inputs(self, arrays: Sequence[Array]) -> None:
        # Minus infinity may be a mask. It is refused only if it reaches a weight op.
        for node, array in zip(self.graph.inputs, arrays, strict=True):
            if array.dtype.kind == "f" and not array.max(initial=0) < math.inf:
                raise GraphqError(
                    f"Input {node.attrs['name']!r} holds {_fault(array)}, which has no place in a "
                    "range; remove or repair this batch."
                )

    def _observe(self, arrays: Sequence[Array]) -> list[Array]:
        results = iter(self._program(arrays))
        answers = [np.require(next(results), requirements="C") for _ in self.graph.outputs]
        real = {positions: next(results).ravel() > MASK for positions in self._visibilities}
        watched = list(zip(self.placement.sites, self.statistics, results, strict=False))
        # Checked before anything is counted, so that a refused batch leaves no trace.
        for site, _, values in watched:
            if site.layers and not np.isfinite(values).all():
                raise GraphqError(
                    f"The input of layer {site.layers[0].layer!r} holds {_fault(values)} in the "
                    "float model; remove or repair this batch, or check the model's weights."
                )
        examples = len(arrays[0]) if arrays and arrays[0].ndim else 1
        for site, statistics, values in watched:
            positions = site.tensor.shape[:-1] if site.axis == site.tensor.rank - 1 else ()
            statistics.observe(site_rows(site, values), examples, real.get(positions))
        convs = (as_rows(values, 1) for values in results)
        self._stretch([np.stack([y.min(0, initial=0), y.max(0, initial=0)]) for y in convs])
        self.examples += examples
        if examples and len(self.kept) < _KEPT_BATCHES:
            self.kept.append([array.copy() for array in arrays])
        return answers


def _channels(site: Site) -> int:
    if site.layers:  # the tensor's own size may be known only at run time
        layer, weight = site.layers[0], site.layers[0].inputs[1].shape
        transposed = "output_padding" in layer.attrs
        return evaluate(weight[0] if transposed else weight[1] * layer.attrs.get("groups", 1), {})
    return 1 if site.axis is None else evaluate(site.tensor.shape[site.axis], {})


def _outline(calibrator: Calibrator) -> object:
    """What two calibrators of one model share, also after one has been through a pickle."""
    layers = [node for node in calibrator.placement.choices if node.op in ops.WEIGHT_OPS]
    weights = [zlib.crc32(x.value.tobytes()) for n in layers for x in n.inputs if x.is_const]
    return weights, [(len(each.low), type(each.observer)) for each in calibrator.statistics]


def _fault(values: Array) -> str:
    return "NaN" if np.isnan(values).any() else "infinity"
