import numpy as np
import pytest
import torch
from torch import nn

import graphq
from graphq import QConfig
from graphq.quant.feedback import Inputs
from graphq.quant.weights import rounded


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def alike_rows(count, channels, seed):
    """A few causes lie behind all the channels."""
    return normal(count, 4, seed=seed) @ normal(4, channels) + normal(count, channels, seed=9) / 10


def errors(weight, inputs):
    result = rounded(weight, QConfig(), inputs)
    return result.values * result.scale - weight


def test_rounding_errors_cancel_over_a_window_of_alike_inputs():
    weight = normal(1, 16, 16, 9)
    near, fed_back = (errors(weight, Inputs((3, 3), c)).sum(3) for c in (0, 0.8))
    assert np.square(fed_back).mean() < np.square(near).mean() / 2


@pytest.mark.parametrize(
    ("groups", "channels", "window"), [(1, 48, ()), (3, 37, ()), (1, 601, ()), (2, 40, (3, 3))]
)
def test_rounding_errors_cancel_across_alike_channels_on_new_rows(groups, channels, window):
    weight = normal(groups, 8, channels, 9 if window else 1)
    seen, new = (alike_rows(512, groups * channels, seed) for seed in (1, 2))

    def noise(rows):
        error = errors(weight, Inputs(window, 0.5, rows)).sum(3)
        return np.square(np.einsum("goi,rgi->rgo", error, new.reshape(-1, groups, channels))).mean()

    assert noise(seen) < noise(None) / 2


def test_weights_stay_near_their_values_for_inputs_unlike_those_seen():
    weight, rows = normal(1, 32, 64, 1), alike_rows(512, 64, 1)
    rows[:, 5] = 0
    near, fed_back = errors(weight, None), errors(weight, Inputs(rows=rows))
    assert np.square(fed_back).mean() < 4 * np.square(near).mean()
    np.testing.assert_array_equal(fed_back[:, :, 5], near[:, :, 5])


def test_one_huge_row_cannot_be_read_from_the_errors():
    weight, rows = normal(1, 2048, 32, 1), normal(512, 32, seed=1)
    rows[7] *= 1000
    least_wrong = np.linalg.svd(errors(weight, Inputs(rows=rows))[0, ..., 0], False)[2][-1]
    assert abs(least_wrong @ rows[7]) / np.linalg.norm(rows[7]) < 0.6


@pytest.mark.parametrize(("count", "least", "most"), [(512, 3, np.inf), (8, -1, 1)])
def test_only_plenty_of_data_steers_the_rounding(count, least, most):
    torch.manual_seed(0)
    model = nn.Linear(64, 64)
    seen, new = (torch.from_numpy(alike_rows(n, 64, n)) for n in (count, 300))
    wide = QConfig(activation_bits=16, weight_bits=8)
    quantized = graphq.quantize(model, seen[:1], calibration=[seen], qconfig=wide)
    nearest = torch.from_numpy(errors(model.weight.detach().numpy()[None, ..., None], None))
    gain = (new @ nearest[0, ..., 0].T).norm() / (quantized(new) - model(new)).norm()
    assert least < 20 * gain.log10() < most
