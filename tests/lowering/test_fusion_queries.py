import pytest

from graphq.ir import ops
from graphq.lowering.plan.fusion import can_be_epilogue, passed_between_kernels

PLAIN = {"stride": (1, 1), "dilation": (1, 1), "padding": ((0, 0), (0, 0))}


@pytest.fixture
def x(draft):
    return draft.floats(1, 8, 6, 6, free=(0, 2, 3))


@pytest.fixture
def conv(draft):
    return lambda x: ops.conv(x, draft.normal(8, 8, 1, 1), draft.normal(8), **PLAIN)


def test_of_two_branches_the_one_that_is_computed_first_is_passed_on(draft, x, conv):
    first, last = ops.relu(conv(x)), conv(x)
    assert can_be_epilogue(first + last, last)
    assert passed_between_kernels(draft.graph(first + last)) == {first}
    assert passed_between_kernels(draft.graph(last + first)) == {last}


def test_a_product_that_an_add_broadcasts_is_passed_on(draft, x, conv):
    gate = conv(pooled := ops.mean(x, axes=(2, 3)))
    assert not can_be_epilogue(x + gate, gate)
    assert passed_between_kernels(draft.graph(x + gate)) == {pooled, gate}


def test_elementwise_work_that_its_reader_does_is_not_passed_on(draft, x, conv):
    assert not passed_between_kernels(draft.graph(ops.tanh(x) + conv(x)))


def test_an_activation_is_passed_on_from_the_transposed_convolution_that_it_joins(draft, x, conv):
    attrs = {**PLAIN, "stride": (2, 2), "output_padding": (0, 0)}
    y = ops.relu(ops.conv_transpose(x, draft.normal(8, 8, 2, 2), draft.normal(8), **attrs))
    assert passed_between_kernels(draft.graph(conv(y))) == {y}
