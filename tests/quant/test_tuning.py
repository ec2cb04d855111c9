import math

import pytest
import torch
from torch import nn

import graphq
from graphq import GraphqError, QConfig
from graphq.pipeline.tuning import fewest_steps
from tests.quant.helpers import batches, in_one_step, int8_layers, sqnr

PLAIN = QConfig.portable(activation_observer="minmax")


@pytest.fixture
def model():
    """Layer 4 reads one huge channel, which it ignores, beside the ones that matter."""
    net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(16, 16), nn.ReLU())))
    for layer in net[::2]:
        nn.init.kaiming_normal_(layer.weight)
    net[2].bias.data[0], net[4].weight.data[:, 0] = 500, 0
    return net


def test_only_the_guilty_layer_goes_back_to_float(model):
    data, scores = batches(32, 16), []

    def evaluate(candidate):
        scores.append(min(sqnr(model, candidate, data[0]), 30))
        return scores[-1]

    quantized = in_one_step(model, data, qconfig=PLAIN, min_sqnr=0, evaluate=evaluate, max_drop=3)
    assert int8_layers(quantized) == ["0", "2", "6"]
    assert "max_drop=3" in graphq.report(quantized).layers[2].reason
    assert len(scores) == 3
    assert evaluate(quantized) == scores[2] >= 27 > scores[1]


def test_a_limit_that_already_holds_costs_two_calls(model):
    calls = []

    def evaluate(candidate):
        calls.append(candidate)
        return torch.tensor(1.0)

    quantized = in_one_step(model, batches(32, 16), evaluate=evaluate, max_drop=0)
    assert (len(calls), len(int8_layers(quantized))) == (2, 4)


@pytest.mark.parametrize("needed", [{0}, {1}, {0, 1, 2}, {2, 4}, set(range(37))])
def test_the_search_finds_the_needed_layers_in_few_calls(needed):
    calls = []

    def drop(layers):
        calls.append(layers)
        return len(needed - set(layers))

    layers, left = fewest_steps(lambda: range(100), drop, 0.5)
    assert (set(layers), left) == (needed, 0)
    assert len(calls) <= 2 * math.log2(max(needed) + 1) + 7


def test_a_limit_that_cannot_be_met_gives_the_best_figure():
    with pytest.raises(GraphqError, match=r"max_drop=0.3 cannot be met.*was 2, after 8 step"):
        fewest_steps(lambda: range(9), lambda layers: 10 - len(layers), 0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": 1}, "go together"),
        ({"evaluate": len}, "go together"),
        ({"evaluate": len, "max_drop": -1}, "zero or more"),
        ({"evaluate": lambda model: None, "max_drop": 1}, "one number"),
        ({"evaluate": lambda model: math.nan, "max_drop": 1}, "finite score"),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(model, options, message):
    with pytest.raises(GraphqError, match=message):
        in_one_step(model, batches(32, 16), **options)
