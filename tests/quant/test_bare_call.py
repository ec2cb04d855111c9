"""One example is enough, whether it is noise, zeros or a real input."""

import pytest
import torch
from torch import nn

import graphq
from graphq.quant.calibration.synthetic_images import synthetic_image
from tests.quant.helpers import scales, sqnr

EXAMPLES = {"noise": torch.randn, "zeros": torch.zeros, "ones": torch.ones}


def template_matcher():
    """A deep channel answers to one pattern far more than to anything that could be made up."""
    torch.manual_seed(0)
    deep = nn.Conv2d(8, 256, 16, 16, bias=False)
    model = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), deep, nn.ReLU(), nn.Conv2d(256, 8, 1))
    probe = torch.zeros(1, 3, 32, 32, requires_grad=True)
    model[:2](probe)[:, 0].sum().backward()
    return model, 2 * probe.grad.sign()


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_deep_map_is_not_clipped_by_what_excites_it(example, caplog):
    model, pattern = template_matcher()
    quantized = graphq.quantize(model, EXAMPLES[example](1, 3, 32, 32), min_sqnr=0)
    caplog.clear()
    assert scales(quantized)["0"] == "per channel"
    assert sqnr(model, quantized, pattern) > 28
    assert not caplog.text  # so it did not take the slow path


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_tone_is_not_clipped_in_the_band_that_it_falls_in(example, caplog):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(1, 8, 256, 16, bias=False), nn.ReLU(), nn.Conv1d(8, 4, 3))
    model[0].weight.data = torch.sin(torch.arange(256) * torch.linspace(0.1, 2, 8).view(8, 1, 1))
    quantized = graphq.quantize(model, EXAMPLES[example](1, 1, 2048), min_sqnr=0)
    caplog.clear()
    assert sqnr(model, quantized, 2 * torch.sin(0.1 * torch.arange(2048.0))[None, None]) > 28
    assert not caplog.text


@pytest.mark.parametrize("shape", [(1, 1, 4, 4), (2, 3, 5, 64), (1, 4, 33, 17)])
def test_made_up_pictures_keep_to_the_examples_range(shape):
    like = 100 + 50 * torch.rand(shape).numpy()
    for seed in range(8):
        picture = synthetic_image(like, seed)
        assert (picture.shape, picture.dtype) == (like.shape, like.dtype)
        assert like.min() <= picture.min() < picture.max() <= like.max()


def test_a_few_examples_do_not_fix_the_range_of_a_deep_map():
    model, pattern = template_matcher()
    data = torch.randn(8, 3, 32, 32)
    quantized = graphq.quantize(model, data[:1], calibration=[data], min_sqnr=0)
    assert sqnr(model, quantized, pattern) > 28
