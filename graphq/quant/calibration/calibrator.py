"""Running the float graph on batches, and gathering statistics of the tensors to be quantized."""

from __future__ import annotations

import contextlib
import copy
import zlib
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphq.caching import cached_property
from graphq.check.inputs import affordable
from graphq.errors import GraphqError
from graphq.ir import FLOAT, Array, Graph, Node, Shape, ops
from graphq.ir.batches import is_separable, split_batch
from graphq.ir.binding import admit
from graphq.ir.size import evaluate
from graphq.quant.calibration.holdout import Held, HoldOut, key_of
from graphq.quant.calibration.padding import real_positions, visibilities
from graphq.quant.calibration.sites import (
    channel_count,
    channel_peaks,
    check_finite,
    check_inputs,
    site_rows,
)
from graphq.quant.calibration.statistics import Statistics, as_rows
from graphq.quant.calibration.synthetic_images import is_picture, synthetic_image
from graphq.quant.calibration.watching import Watch
from graphq.quant.placement import Placement, place, with_imports_in_place
from graphq.quant.selection import Choice

_VALUES_AT_ONCE = 2**22
_KEPT_BATCHES, _KEPT_BYTES = 8, 32 << 20
_FEW_EXAMPLES = 4
_SYNTHETIC_IMAGES, _UNSEEN_IMAGES = (3, 16), 3  # the fewest and the most; and those to measure on
_SYNTHETIC_VALUES = 2**27  # watched in all of them
_CONVOLUTIONS = (ops.conv, ops.conv_transpose)
_OUTLIER_FACTOR = 1.5  # times the range of the others


class Calibrator:
    """A runner that answers as the float model does, and remembers what it has seen.

    ``statistics`` has an entry for each site of ``placement``, and ``kept`` a few small batches.
    If it ``holds_out``, some of the ``examples`` stay out of the statistics; see ``settled``.
    """

    def __init__(
        self,
        graph: Graph,
        layers: Mapping[str, Choice],
        outputs: Collection[str] = (),
        holds_out: bool = False,
    ) -> None:
        self.graph, self.layers, self.outputs = with_imports_in_place(graph), layers, outputs
        self.examples = 0
        self.has_only_example = False
        self.has_step = False  # as the notes will say
        self.kept: list[list[Array]] = []
        self.unseen_pictures: list[list[Array]] = []
        self.statistics = [
            Statistics(channel_count(site), site.config) for site in self.placement.sites
        ]
        self.extremes = [
            np.zeros((2, evaluate(conv.shape[1], {})), FLOAT) for conv in self.portable_convs
        ]
        # An observer that the user chose is meant for all of the user's data.
        holds_out &= all(seen.observer is None for seen in self.statistics)
        self._holdout = HoldOut() if holds_out else None

    @cached_property
    def placement(self) -> Placement:
        return place(self.graph, self.layers, self.outputs)

    @property
    def has_few_examples(self) -> bool:
        """Whether the data is little, or only the example, which may be made up."""
        return self.has_only_example or self.examples < _FEW_EXAMPLES

    @property
    def portable_convs(self) -> list[Node]:
        """The convolutions whose results other runtimes will want the ``extremes`` of."""
        return [
            node
            for node, choice in self.placement.choices.items()
            if node.op is ops.conv and getattr(choice, "activation_granularity", "") == "tensor"
        ]

    @cached_property
    def _watch(self) -> Watch:
        sites, convs = self.placement.sites, self.portable_convs
        axes = [*(site.axis for site in sites), *[1] * len(convs)]
        return Watch(self.graph, [*(site.tensor for site in sites), *convs], axes)

    @cached_property
    def _visibilities(self) -> dict[Shape, Node]:
        return visibilities(self.graph)

    @cached_property
    def _separable(self) -> bool:
        return is_separable(self.graph)

    def __getstate__(self) -> dict[str, Any]:
        derived = ("placement", "_watch", "_visibilities", "_raw")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        admit(self.graph, arrays)
        check_inputs(self.graph, arrays)
        answers = [self._take(batch) for batch in self._small_batches(arrays)]
        return [np.concatenate(y) if y[1:] else y[0] for y in zip(*answers, strict=True)]

    def answers(self, arrays: Sequence[Array]) -> list[Array]:
        """The float graph's outputs, with nothing remembered."""
        if self._watch.is_large(arrays):
            return self._watch.in_turn(arrays, lambda index, values: None)
        return self._watch.at_once(arrays)[0]

    def examples_of(self, arrays: Sequence[Array]) -> list[list[Array]]:
        """A batch whose rows depend on one another counts as one."""
        return split_batch(arrays, 1) if self._separable else [list(arrays)]

    def add_synthetic_images(self) -> None:
        """Widen the ranges of a vision network that has seen only the example."""
        self.has_only_example = True
        convs = (node for node in self.placement.choices if node.op in _CONVOLUTIONS)
        if not any(convs) or not self.kept:
            return
        example = self.examples_of(self.kept[0])[0]
        if not any(map(is_picture, example)):
            return
        count = np.clip(_SYNTHETIC_VALUES // (1 + self._watch.values(example)), *_SYNTHETIC_IMAGES)
        for seed in range(_UNSEEN_IMAGES + count):
            made_up = [
                synthetic_image(x.astype(FLOAT), seed).astype(x.dtype) if is_picture(x) else x
                for x in example
            ]
            if seed < _UNSEEN_IMAGES:
                self.unseen_pictures.append(made_up)
                continue
            with contextlib.suppress(GraphqError):  # the model need not accept what is made up
                self._observe(made_up)
                self._count(made_up)

    def settled(self) -> tuple[Calibrator, list[Sequence[Array]]]:
        """A calibrator to take ranges from, and the examples that are left out of those.

        An example that reaches far beyond the others is too valuable to leave out.
        """
        spare, needed = (self._holdout or HoldOut()).split(self.examples)
        result = self._copy() if spare or needed else self
        for example in needed:
            result._observe(example.arrays)
        held = []
        for example in spare:
            if result._is_outlier(example):
                result._observe(example.arrays)
            else:
                held.append(example.arrays)
        return result, held

    def merged(self, others: Sequence[Calibrator]) -> Calibrator:
        """A calibrator that has also seen what ``others``, of the same model, have."""
        result = self._copy()
        for other in others:
            if _fingerprint(other) != _fingerprint(self):
                raise GraphqError(
                    "The prepared models differ, so their statistics cannot be merged; prepare "
                    "each from the same model, example and settings."
                )
            result.examples += other.examples
            result.kept = [*result.kept, *other.kept][:_KEPT_BATCHES]
            for ours, theirs in zip(result.statistics, other.statistics, strict=True):
                ours.merge(theirs)
            for extremes, (low, high) in zip(result.extremes, other.extremes, strict=True):
                _stretch(extremes, low, high)
            for key, example in (other._holdout or HoldOut()).examples.items():
                result._hold(key, example)
        return result

    def _copy(self) -> Calibrator:
        """With statistics of its own, and the same kernels."""
        result = object.__new__(Calibrator)
        vars(result).update(vars(self), kept=list(self.kept))
        result.statistics, result.extremes = copy.deepcopy((self.statistics, self.extremes))
        result._holdout = self._holdout and HoldOut(dict(self._holdout.examples))
        return result

    def _small_batches(self, arrays: Sequence[Array]) -> list[Sequence[Array]]:
        """Every watched tensor is held at once, so a large batch is taken a little at a time."""
        if not self._separable:
            return [arrays]
        values = max(self._watch.values(arrays), 1)
        return [*split_batch(arrays, max(1, len(arrays[0]) * _VALUES_AT_ONCE // values))]

    def _take(self, arrays: Sequence[Array]) -> list[Array]:
        """One small batch goes into the statistics, but for its examples that are held out."""
        if self._holdout is None or self._watch.is_large(arrays) or not _rows(arrays):
            answers = self._observe(arrays)
        else:
            answers = self._hold_some(self._holdout, arrays)
        self._count(arrays)
        return answers

    def _hold_some(self, holdout: HoldOut, arrays: Sequence[Array]) -> list[Array]:
        examples = self.examples_of(arrays)
        keys = list(map(key_of, examples))
        if not (chosen := holdout.wanted(keys)):
            return self._observe(arrays)
        answers, tensors = self._checked(arrays)
        held = []
        for row in chosen:
            own = tensors if len(examples) == 1 else self._checked(examples[row])[1]
            peaks = list(map(channel_peaks, self.placement.sites, own))
            held.append((keys[row], Held([x.copy() for x in examples[row]], peaks)))
        if len(chosen) < len(examples):
            self._observe([np.delete(x, chosen, 0) for x in arrays])
        for key, example in held:
            self._hold(key, example)
        return answers

    def _hold(self, key: int, example: Held) -> None:
        for other in self._holdout.add(key, example) if self._holdout else [example]:
            self._observe(other.arrays)

    def _is_outlier(self, example: Held) -> bool:
        """In the model's own input, one column is enough. Further in, some channel always is."""
        sites = zip(self.placement.sites, self.statistics, example.peaks, strict=True)
        for site, seen, peaks in sites:
            reach = np.maximum(-seen.low, seen.high)
            allowed = reach if site.tensor in self._raw else reach.max()
            if not seen.masked and (peaks > _OUTLIER_FACTOR * allowed).any():
                return True
        return False

    @cached_property
    def _raw(self) -> set[Node]:
        """The nodes that come before any weight op."""
        found: set[Node] = set()
        for node in self.graph.nodes:
            if node.op not in ops.WEIGHT_OPS and found.issuperset(node.inputs):
                found.add(node)
        return found

    def _count(self, arrays: Sequence[Array]) -> None:
        self.examples += _rows(arrays)
        held = sum(x.nbytes for batch in self.kept for x in batch)
        if _rows(arrays) and len(self.kept) < _KEPT_BATCHES and held < _KEPT_BYTES:
            small = affordable(self.graph, arrays)
            self.kept.append([array.copy() for array in small])

    def _checked(self, arrays: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        answers, tensors = self._watch.at_once(arrays)
        for site, values in zip(self.placement.sites, tensors, strict=False):
            check_finite(site, values)
        return answers, tensors

    def _observe(self, arrays: Sequence[Array]) -> list[Array]:
        """A batch that is refused leaves no trace."""
        real, sites = real_positions(self.graph, self._visibilities, arrays), self.placement.sites

        def note(into: Calibrator, index: int, values: Array) -> None:
            if index >= len(sites):
                rows = as_rows(values, 1)
                low, high = rows.min(0, initial=0), rows.max(0, initial=0)
                return _stretch(into.extremes[index - len(sites)], low, high)
            site = sites[index]
            if into is not self:
                check_finite(site, values)
            positions = site.tensor.shape[:-1] if site.axis == site.tensor.rank - 1 else ()
            is_masked = positions in real and real[positions].shape == values.shape[:-1]
            mask = real[positions].ravel() if is_masked else None
            return into.statistics[index].observe(site_rows(site, values), _rows(arrays), mask)

        if self._watch.is_large(arrays):
            draft = self._copy()
            answers = self._watch.in_turn(arrays, partial(note, draft))
            self.statistics, self.extremes = draft.statistics, draft.extremes
            return answers
        answers, tensors = self._checked(arrays)
        for index, values in enumerate(tensors):
            note(self, index, values)
        return answers


def _rows(arrays: Sequence[Array]) -> int:
    return len(arrays[0]) if arrays and arrays[0].ndim else 1


def _stretch(extremes: Array, low: Array, high: Array) -> None:
    extremes[:] = np.minimum(extremes[0], low), np.maximum(extremes[1], high)


def _fingerprint(calibrator: Calibrator) -> object:
    """What two calibrators of one model share, also after one has been through a pickle."""
    layers = [node for node in calibrator.placement.choices if node.op in ops.WEIGHT_OPS]
    weights = [zlib.crc32(x.value.tobytes()) for n in layers for x in n.inputs if x.is_const]
    return weights, [(len(each.low), type(each.observer)) for each in calibrator.statistics]
