import pickle

import numpy as np
import pytest

from graphq import GraphqError
from graphq.quant.calibration.statistics import Statistics
from graphq.quant.config import QConfig
from graphq.quant.observers import BY_NAME, KL, MSE, MinMax, Percentile, checked_range


def watched(observer, *batches):
    for batch in batches:
        observer.observe(np.asarray(batch, np.float32))
    return observer


def normal(count, seed=0):
    return np.random.default_rng(seed).standard_normal(count).astype(np.float32)


def test_minmax_keeps_the_extremes():
    assert watched(MinMax(), [1, -2], [5, 0]).range() == (-2, 5)


def test_percentile_agrees_with_numpy():
    values = normal(100_000)
    expected = np.percentile(values, [1, 99])
    assert watched(Percentile(99), values).range() == pytest.approx(expected, abs=0.01)


def test_mse_has_less_error_than_minmax_on_a_long_tail():
    values = np.random.default_rng(0).laplace(size=2_000_000).astype(np.float32)

    def error(observer):
        low, high = watched(observer, values).range()
        step = (high - low) / 255
        return np.mean((np.rint(values.clip(low, high) / step) * step - values) ** 2)

    assert error(MSE()) < 0.9 * error(MinMax())


def test_kl_clips_a_lone_outlier_and_keeps_the_bulk():
    low, high = watched(KL(), normal(200_000), [30]).range()
    assert low < -3
    assert 3 < high < 15


@pytest.mark.parametrize("name", BY_NAME)
def test_merged_observers_equal_one_that_saw_everything(name):
    batches = [normal(5000, seed) * scale for seed, scale in enumerate([1e-3, 40, 0, 1])]
    left = watched(BY_NAME[name](), *batches[:1])
    right = pickle.loads(pickle.dumps(watched(BY_NAME[name](), *batches[1:])))
    before = right.range()
    left.merge(right)
    assert left.range() == watched(BY_NAME[name](), *batches).range()
    assert right.range() == before


@pytest.mark.parametrize("name", BY_NAME)
@pytest.mark.parametrize("value", [0, 1e-38, -3, 1e30])
def test_a_constant_tensor_keeps_its_value(name, value):
    low, high = checked_range(watched(BY_NAME[name](), [value] * 10))
    assert low - 1e-30 <= value * 0.99 <= high + 1e-30


@pytest.mark.parametrize("name", BY_NAME)
def test_memory_does_not_grow_with_the_data(name):
    statistics, sizes = Statistics(8, QConfig(activation_observer=name)), []
    for seed in range(12):
        statistics.observe(normal((3000, 8), seed))
        sizes.append(len(pickle.dumps(statistics)))
    assert sizes[-1] < sizes[0] + 16


def test_the_sample_draws_evenly_from_every_batch():
    statistics = Statistics(2, QConfig())
    for batch in range(1, 9):
        statistics.observe(np.full((700, 2), batch, np.float32))
    counts = np.bincount(statistics.sample[:, 0].astype(int))
    assert counts[0] == 0
    assert counts[1:] == pytest.approx([256] * 8, abs=50)


@pytest.mark.parametrize("answer", [(1, 0), (0, np.inf), (0, 1, 2), 3.0])
def test_a_bad_range_names_the_observer(answer):
    class Odd(MinMax):
        def range(self):
            return answer

    with pytest.raises(GraphqError, match=r"Odd\.range"):
        checked_range(Odd())
