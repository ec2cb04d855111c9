"""What is stored of the calibration data does not give an example away.

Most tests change one person's row and find the same stored numbers, which so cannot tell the row.
"""

import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphq
from graphq.quant.calibration.profiles import Profile
from graphq.quant.calibration.statistics import Statistics
from tests.quant.helpers import sqnr

PERSON = torch.tensor([[0.31, -0.93, 0.74, 0.12, -0.55, 0.86, 0.47, -0.68]])
SETTINGS = {
    "default": None,
    "portable": graphq.QConfig.portable(),
    "channel": graphq.QConfig(activation_granularity="channel"),
    "minmax": graphq.QConfig(activation_observer="minmax"),
}
each_setting = pytest.mark.parametrize("qconfig", SETTINGS.values(), ids=SETTINGS)
each_layer = pytest.mark.parametrize("convolves", [False, True], ids=["linear", "conv"])


def quantized(rows, qconfig, convolves=False):
    torch.manual_seed(0)
    width = rows.shape[1]
    model = nn.Conv2d(width, 16, 1) if convolves else nn.Linear(width, 16)
    rows = rows[..., None, None] if convolves else rows
    calibration = [rows] if len(rows) > 1 else None
    return graphq.quantize(model, rows[:1], calibration=calibration, qconfig=qconfig)


def stored(model):
    """The graph's constants, and what the notes tell of the data."""
    engine = model._compiled
    (note,) = engine.notes.layers
    constants = [node.value for node in engine.graph.nodes if node.is_const]
    return [*constants, note.output_range, note.histogram and note.histogram.edges]


def statistics(rows, examples=None):
    seen = Statistics(rows.shape[1], graphq.QConfig())
    seen.observe(rows.astype(np.float32), examples or len(rows))
    return seen


@each_layer
@each_setting
@pytest.mark.parametrize("copies", [1, 40])
def test_one_row_leaves_only_its_rough_size(copies, qconfig, convolves):
    other = PERSON * torch.tensor([1.2, 0.98, 0.9, 1.3, 1.1, 0.95, 0.8, 1.05])
    a, b = (stored(quantized(x.repeat(copies, 1), qconfig, convolves)) for x in (PERSON, other))
    np.testing.assert_equal(a, b)


@each_setting
@pytest.mark.parametrize("count", [2, 6])
def test_a_few_rows_do_not_say_which_column_holds_what(count, qconfig):
    rows = PERSON * torch.tensor([1, -0.8, 0.9, -1, 0.7, -0.6])[:count, None] + 0.3 * PERSON.sign()
    np.testing.assert_equal(*(stored(quantized(x, qconfig)) for x in (rows, rows.flip(1))))


@pytest.mark.parametrize("count", [40, 3000])
def test_an_outlier_leaves_only_its_rough_size(count):
    rows = np.random.default_rng(0).uniform(-1, 1, (count, 8)) * 0.9
    outliers = 1000 * PERSON.numpy(), -1000 * PERSON.flip(1).numpy()
    a, b = (Profile.of(statistics(np.concatenate([x, rows]))) for x in outliers)
    np.testing.assert_array_equal((a.low, a.high), (b.low, b.high))
    for profile in (a, b):
        assert (profile.low <= outliers[0]).all()
        assert (profile.high >= outliers[0]).all()
        assert abs(profile.mean).max() < 0.3
        assert profile.variance.max() < 0.5


@each_layer
@each_setting
def test_no_stored_vector_follows_an_outlier(qconfig, convolves):
    rows = torch.randn(200, 64, generator=torch.Generator().manual_seed(0))
    rows[7] *= 1000
    outlier = rows[7].numpy()
    for vector in stored(quantized(rows, qconfig, convolves)):
        if np.size(vector) == 64 and np.ptp(vector):
            for trace in (outlier, abs(outlier), np.log(abs(outlier))):
                assert abs(np.corrcoef(vector.ravel(), trace)[0, 1]) < 0.5


@pytest.mark.parametrize("values", [(81250, 83900), (1700, 1300)], ids=["far above", "far below"])
def test_one_odd_value_sets_no_exact_figure(values):
    rows = np.random.default_rng(0).normal(2000, 5, (64, 8))
    profiles = []
    for rows[0, 3] in values:
        profiles.append(vars(Profile.of(statistics(rows))))
    np.testing.assert_equal(*profiles)


def test_the_mean_of_one_sentence_is_not_the_sum_of_its_words():
    words = np.random.default_rng(0).normal(size=(40, 64))
    words[:, 5] += 30  # what a model adds to every word
    mean = Profile.of(statistics(words, examples=1)).mean
    assert np.flatnonzero(mean).tolist() == [5]


@pytest.mark.parametrize("examples", [1, 3, 5, 20, 2000])
@pytest.mark.parametrize("positions", [1, 7, 50])
def test_a_range_holds_every_value(examples, positions):
    random = np.random.default_rng(0)
    rows = random.standard_cauchy((examples * positions, 12)) * 10.0 ** np.arange(-6, 6)
    rows[:, 0], rows[1:, 1], rows[:, 2] = 0, 0, abs(rows[:, 2])
    for factor in (1, 1e6):
        rows[0] *= factor
        profile, values = Profile.of(statistics(rows, examples)), rows.astype(np.float32)
        assert ((profile.low <= values) & (values <= profile.high)).all()
        assert np.isfinite([profile.low, profile.high, profile.mean, profile.variance]).all()


def test_a_histogram_does_not_place_a_lone_value():
    crowd = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    histograms = []
    for crowd[0, 0] in (110, 120):
        histograms.append(quantized(crowd, None)._compiled.notes.layers[0].histogram)
    assert histograms[0] == histograms[1] is not None
    assert quantized(PERSON, None)._compiled.notes.layers[0].histogram is None


def test_an_outlier_does_not_cost_the_other_rows_their_precision():
    torch.manual_seed(0)
    model, rows = nn.Linear(8, 16), torch.randn(200, 8)
    result = graphq.quantize(model, rows, calibration=[rows, 1e5 * PERSON])
    assert sqnr(model, result, rows) > 38
    assert sqnr(model, result, 1e5 * PERSON) > 35


def test_no_copy_of_a_model_holds_the_examples_values(tmp_path):
    model = quantized(PERSON, SETTINGS["portable"])
    graphq.save(model, tmp_path / "m.graphq")
    torch.save(model.state_dict(), tmp_path / "m.pt")
    graphq.export(model, tmp_path / "m.onnx")
    copies = [pickle.dumps(model), *(path.read_bytes() for path in tmp_path.iterdir())]
    assert not any(value.tobytes() in copy for value in PERSON[0].numpy() for copy in copies)
    graphq.export(quantized(PERSON.flip(1), SETTINGS["portable"]), tmp_path / "other.onnx")
    ours, other = (onnx.load(tmp_path / f"{x}.onnx").graph.initializer for x in ("m", "other"))
    assert ours == other
