"""Where the textbook formula and torch's own kernel part ways."""

import itertools

import pytest
import torch
from torch.nn import functional as F

from graphq import frontend
from graphq.ir import reference
from graphq.lowering import Program
from tests.support.torch_models import Net, assert_same


def forms(model, *example):
    """The model on generated kernels, in NumPy, and as a float module."""
    traced = frontend.trace(model, example)
    graph = traced.graph
    in_numpy = traced.wrap(lambda arrays: reference.run(graph, arrays))
    return traced.wrap(Program(graph)), in_numpy, traced.emit(graph)


def test_whole_powers_and_their_logarithms_are_exact():
    def forward(m, twos, tens):
        return (2**twos).log2(), twos.exp2(), (10**tens).log10(), 3**tens, (4**tens).sqrt()

    model, inputs = Net(forward), (torch.arange(-120.0, 121), torch.arange(11.0))
    for form in forms(model, *inputs):
        torch.testing.assert_close(form(*inputs), model(*inputs), rtol=0, atol=0)


def test_small_results_keep_their_relative_accuracy():
    def forward(m, x):
        tiny = x.exp()
        tails = [f(x) for f in (F.softplus, F.mish, F.silu, torch.sigmoid)] + [F.logsigmoid(-x)]
        near_zero = (torch.expm1, torch.log1p, torch.tanh, torch.erf, F.elu, F.selu, F.celu)
        return *tails, *(f(-tiny) for f in near_zero), (1 + tiny).log2(), (1 - tiny).log10()

    model, x = Net(forward), torch.linspace(-60, -0.1, 300)
    for form in forms(model, x):
        torch.testing.assert_close(form(x), model(x), rtol=2e-5, atol=0)


def test_logarithms_and_exponentials_take_every_float():
    functions = (torch.log2, torch.log10, torch.log1p, torch.expm1, torch.exp2, F.softplus)
    model = Net(lambda m, x: [f(x) for f in functions])
    x = torch.tensor([-torch.inf, -3e38, -200, -1, 0, 1e-40, 0.3, 200, 3e38, torch.inf, torch.nan])
    for form in forms(model, x):
        assert_same(model, form, x)


@pytest.mark.parametrize(
    ("rank", "mode"),
    [
        *itertools.product((1, 2, 3), ("nearest", "nearest-exact")),
        *((1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")),
    ],
)
def test_a_fractional_factor_is_ignored_where_torch_ignores_it(rank, mode):
    model = Net(lambda m, x: [F.interpolate(x, scale_factor=f, mode=mode) for f in (1.125, 2.125)])
    kernels, *_ = forms(model, torch.randn(2, 3, *[17, 19, 11][:rank]))
    for sizes in ((7, 7, 7), (5, 17, 6), (17, 6, 9), (7, 140, 2)):
        assert_same(model, kernels, torch.randn(2, 3, *sizes[:rank]))


def test_einsum_broadcasts_any_axis_of_size_one():
    def forward(m, a, b, c):
        pairs = [torch.einsum(f"bij,bij->{kept}", a, b) for kept in ("b", "bi", "j", "bij", "")]
        return *pairs, torch.einsum("bij,bjk->bik", b, c), torch.einsum("bij,bij,bij->i", a, b, c)

    model, inputs = Net(forward), [torch.randn(2, *shape) for shape in ((1, 4), (4, 1), (4, 4))]
    for form in forms(model, *inputs):
        assert_same(model, form, *inputs)
