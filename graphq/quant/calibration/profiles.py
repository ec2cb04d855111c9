"""What a quantized model may hold of the data that it was calibrated on.

Scales, centres and corrected biases are saved, and whoever has the float model can work back from
them to the statistics behind them. Of one row, those are the row; of one sentence, the mean is the
sum of its words. So every stored number is made from a ``Profile``, and the exact statistics only
choose among a few such numbers. docs/file-format.md says what that guarantees.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from graphq.ir import FLOAT, Array
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.observers import MinMax, checked_range

_FEW, _MANY = 4, 16  # examples or rows, all different
_MANY_POSITIONS = 128
_FINEST_SHARE = 1 / 16  # of an extreme, or of a standard deviation
_STANDARD_ERRORS = 4
_STANDS_OUT = 2  # times what the other examples reach
_OUTLIERS_SHARE = 1 / 4  # of the channels
_SWAYED = 1.5  # a standard deviation, over that without the extremes


@dataclass(frozen=True)
class Profile:
    """Each channel's range and moments, too coarse to tell an example by.

    The range holds zero and every value seen. ``rows`` counts the different rows in the sample.
    ``detailed`` says that many examples lie behind the channels' extremes, and not just a few.
    """

    low: Array
    high: Array
    mean: Array
    variance: Array
    rows: int
    detailed: bool

    @classmethod
    def of(cls, seen: Statistics) -> Profile:
        rows, examples = len({row.tobytes() for row in seen.sample}), seen.examples
        plenty = examples >= _MANY or (examples >= _FEW and rows >= _MANY_POSITIONS)
        mean, spread = _moments(seen) if plenty else _rough_moments(seen, rows)
        detailed = plenty and not _has_outlier(seen)
        if detailed:
            below, above = seen.runners_up
            low, high = -_extreme(-seen.low, -below, examples), _extreme(seen.high, above, examples)
        elif plenty:
            low, high = _stretched_range(seen)
        else:
            low, high = _rough_range(seen.low, seen.high, rows)
        return cls(low, high, mean, spread**2, rows, detailed)

    @property
    def has_histogram(self) -> bool:
        return self.rows >= _FEW

    @property
    def has_common_values(self) -> bool:
        """Whether a value that many rows share can be told from one row given many times."""
        return self.rows >= _MANY

    @property
    def has_correlations(self) -> bool:
        """Whether so many rows lie behind the channels' correlations that those tell of none."""
        return self.detailed and self.rows >= _MANY_POSITIONS

    def of_results(self, extremes: Array) -> Array:
        """A range for each channel of a layer's result, which may have far fewer rows."""
        low, high = extremes.astype(np.float64)
        if self.detailed:
            ranges = -_rounded_up(-low, 0), _rounded_up(high, 0)
        else:
            ranges = _within_whole(low, high, np.full(len(low), np.inf))
        return np.stack(ranges).astype(FLOAT)


def observed_range(seen: Statistics) -> tuple[float, float]:
    """The range that the user's choice of observer gives, rounded where one example may set it."""
    assert seen.observer is not None
    least, most = checked_range(seen.observer)
    if not isinstance(seen.observer, MinMax):  # the user's own is taken at its word
        return least, most

    def limit(reach: float, others: Array) -> float:
        shared = seen.examples >= _FEW and reach <= _STANDS_OUT * others.max()
        return reach if shared else float(_half_octave_above(reach))

    below, above = seen.runners_up
    return -limit(-least, -below), limit(most, above)


def _extreme(first: Array, second: Array, examples: int) -> Array:
    """The further one example stands out, the less is told of it. A shared limit stays exact."""
    shared = (first == second) & (examples >= _MANY)
    return np.where(shared, second, _rounded_up(first.astype(np.float64), (first - second) / 2))


def _reaches(seen: Statistics) -> tuple[Array, Array]:
    """How far from zero each channel goes, with and without the examples that go furthest."""
    below, above = seen.runners_up
    return np.maximum(-seen.low, seen.high), np.maximum(-below, above)


def _has_outlier(seen: Statistics) -> bool:
    """Whether the extremes may spell out one example. Those of a picture's many rows do not."""
    first, second = _reaches(seen)
    standing_out = (first > _STANDS_OUT * second)[second > 0].sum()
    return seen.positions < _MANY and bool(standing_out > _OUTLIERS_SHARE * (second > 0).sum())


def _stretched_range(seen: Statistics) -> tuple[Array, Array]:
    """The other examples' ranges, all widened by the one factor that makes room for an outlier."""
    first, second = _reaches(seen)
    others = np.where(second, 2 * _power_of_two(second), np.inf)
    return _within_whole(seen.low, seen.high, others * _half_octave_above((first / others).max()))


def _within_whole(low: Array, high: Array, reach: Array) -> tuple[Array, Array]:
    """The whole tensor's range, narrowed to each channel's ``reach``."""
    least, most = -_half_octave_above(-low.min()), _half_octave_above(high.max())
    return np.maximum(least, -reach), np.minimum(most, reach)


def _moments(seen: Statistics) -> tuple[Array, Array]:
    """The mean is rounded to its standard error, so it is about as good as it was.

    Where one short example sways a channel's moments, they are taken without the extremes.
    """
    mean, spread = seen.mean, np.sqrt(seen.variance)
    if seen.positions < _MANY:
        ordered = np.sort(seen.sample.astype(np.float64), 0)
        cut = min(seen.positions, len(ordered) // 4)
        rest = ordered.clip(ordered[cut], ordered[-1 - cut])
        swayed = spread > _SWAYED * rest.std(0)
        mean, spread = np.where(swayed, (rest.mean(0), rest.std(0)), (mean, spread))
    step = _power_of_two(spread / np.sqrt(seen.examples))
    return _multiple(mean, step), _multiple(spread, _power_of_two(spread * _FINEST_SHARE))


def _rough_range(low: Array, high: Array, rows: int) -> tuple[Array, Array]:
    """Channels have one range, but for those that are far louder or quieter than most."""
    reach = np.maximum(-low, high).astype(np.float64)
    if rows < _FEW:
        # Which side reaches further is chance.
        widest = np.full(len(low), _half_octave_above(reach.max()))
        return -widest * low.any(), widest * high.any()
    typical, stands_out = _typical(reach, rows)
    reach = np.where(stands_out, 2 * _power_of_two(reach), typical * _ordinary_ratio(rows))
    return _within_whole(low, high, reach)


def _rough_moments(seen: Statistics, rows: int) -> tuple[Array, Array]:
    """Only what the model gives every input is kept: a loud channel, or one far from zero."""
    spread = np.sqrt(seen.variance)
    if rows < _FEW:
        size = _power_of_two(np.sqrt(np.mean(seen.variance + seen.mean**2)))
        return np.zeros_like(spread), np.full_like(spread, size)
    typical, stands_out = _typical(spread, rows)
    spread = np.where(stands_out, _power_of_two(spread * np.sqrt(2)), typical)
    chance = np.maximum(spread, typical)
    significant = abs(seen.mean) * np.sqrt(rows) > _STANDARD_ERRORS * chance
    step = _power_of_two(np.maximum(chance * np.sqrt(2), abs(seen.mean) / 2))
    return _multiple(seen.mean, step) * significant, spread


def _typical(sizes: Array, rows: int) -> tuple[Array, Array]:
    """The median size, and which sizes are further from it than so many rows give by chance."""
    typical = _half_octave_above(np.median(sizes[sizes > 0]) if sizes.any() else 0)
    ratio = _ordinary_ratio(rows)
    return typical, (sizes > typical * ratio) | ((sizes > 0) & (sizes < typical / ratio**2))


def _ordinary_ratio(rows: int) -> int:
    return 2 if rows >= _MANY else 4


def _rounded_up(sizes: Array, least_step: Array | float) -> Array:
    step = _power_of_two(np.maximum(sizes * _FINEST_SHARE, least_step))
    return np.asarray(np.ceil(sizes / np.where(step, step, 1)) * step)


def _multiple(values: Array, step: Array) -> Array:
    """The nearest multiple of ``step``, unless that is zero."""
    return np.where(step, np.rint(values / np.where(step, step, 1)) * step, values)


def _power_of_two(sizes: Array) -> Array:
    """The greatest that is no larger; zero for zero."""
    with np.errstate(divide="ignore"):
        return np.asarray(2 ** np.floor(np.log2(sizes)))


def _half_octave_above(size: Array | float) -> Array:
    with np.errstate(divide="ignore"):
        return np.asarray(2 ** (np.ceil(2 * np.log2(abs(np.float64(size)))) / 2))
