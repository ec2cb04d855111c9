import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graphq
from graphq import GraphqError
from tests.support.torch_models import Net, assert_near, assert_same, conv_bn


def small():
    return Net(lambda m, x: m.bn(m.conv(x)).relu(), **conv_bn())


def test_batch_height_and_width_are_free_though_the_example_has_a_batch_of_one():
    graph = graphq.trace(small(), torch.randn(1, 3, 8, 8))
    assert str(graph.inputs[0].type) == "float32[batch, 3, height, width]"
    assert {str(guard) for guard in graph.guards} <= {"height >= 3", "width >= 3"}
    assert [node.layer for node in graph.nodes if node.op.name == "conv"] == ["conv"]


def test_a_sequence_first_batch_of_one_is_free():
    model = Net(lambda m, x: m.fc(x).cumsum(0), fc=nn.Linear(4, 3))
    assert_same(model, graphq.fuse(model, torch.randn(5, 1, 4)), torch.randn(6, 3, 4))


class Measures(nn.Conv2d):
    def forward(self, x):
        assert len(x) <= 4
        return super().forward(x).squeeze(2).permute(0, 2, 1).reshape(len(x), -1)


def test_len_a_limit_on_the_batch_and_a_squeezed_height_leave_the_other_sizes_free():
    model = Measures(3, 2, 4)
    assert_same(model, graphq.fuse(model, torch.randn(1, 3, 4, 8)), torch.randn(3, 3, 4, 11))
    assert "len" not in globals()


BRANCHES = {
    "odd height": (lambda x: F.pad(x, (0, 0, 0, 1)) if x.shape[2] % 2 else x, (2, 3, 7, 8)),
    "batch of one": (lambda x: -x if x.shape[0] == 1 else x, (1, 3, 8, 8)),
    "large batch": (lambda x: -x if x.size(0) > 4 else x, (5, 3, 8, 8)),
    "either side": (lambda x: -x if x.shape[2] < 6 or x.shape[3] < 6 else x, (2, 3, 8, 5)),
    "ratio": (lambda x: -x if x.shape[2] / x.shape[3] > 1.5 else x, (2, 3, 13, 8)),
    "squeeze": (lambda x: x.squeeze(0), (1, 3, 8, 8)),
}


@pytest.mark.parametrize("case", BRANCHES)
def test_the_other_python_branch_is_refused_and_the_traced_one_stays_free(case):
    step, other = BRANCHES[case]
    model = Net(lambda m, x: step(m.conv(x)), conv=nn.Conv2d(3, 2, 1))
    fused = graphq.fuse(model, torch.randn(2, 3, 8, 8))
    assert_same(model, fused, torch.randn(3, 3, 10, 12))
    with pytest.raises(GraphqError, match=r"test_tracing\.py, line|squeeze"):
        fused(torch.randn(other))


def test_a_branch_on_a_batch_of_one_is_traced_the_way_the_example_goes():
    model = Net(lambda m, x: -m.conv(x) if x.shape[0] == 1 else m.conv(x), conv=nn.Conv2d(3, 2, 1))
    fused = graphq.fuse(model, torch.randn(1, 3, 8, 8))
    assert_same(model, fused, torch.randn(1, 3, 5, 6))
    with pytest.raises(GraphqError, match="needs batch == 1"):
        fused(torch.randn(2, 3, 8, 8))


def test_a_size_that_has_no_exact_formula_is_fixed_and_the_batch_is_not():
    model = Net(lambda m, x: F.interpolate(x, scale_factor=0.7))
    fused = graphq.fuse(model, torch.randn(1, 3, 10, 10))
    assert_same(model, fused, torch.randn(4, 3, 10, 10))
    with pytest.raises(GraphqError, match="axis 2 must be 10"):
        fused(torch.randn(1, 3, 20, 10))


def test_a_model_in_train_mode_is_traced_as_in_eval_and_left_as_it_was():
    def forward(m, x):
        m.seen.append(x)
        m.last = m.drop(m.bn(m.conv(x)))
        m.calls += 1
        return m.last

    model = Net(forward, **conv_bn(), drop=nn.Dropout(), calls=nn.Buffer(torch.zeros(())), seen=[])
    model.train().conv.eval()
    before, x = copy.deepcopy(model.state_dict()), torch.randn(2, 3, 6, 6)
    fused = graphq.fuse(model, x)
    assert [module.training for module in model.modules()] == [True, False, True, True]
    assert (model.seen, hasattr(model, "last")) == ([], False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same(model.eval(), fused, x)


def test_a_result_that_depends_on_earlier_calls_is_refused():
    model = Net(lambda m, x: x + m.total.add_(x.sum()), total=nn.Buffer(torch.zeros(())))
    with pytest.raises(GraphqError, match="each call changes its 'total'"):
        graphq.trace(model, torch.ones(2, 3))
    assert model.total == 0


def test_an_input_that_the_model_overwrites_is_overwritten_by_calls_alone():
    x = torch.randn(2, 3)
    before = x.clone()
    fused = graphq.fuse(Net(lambda m, x: x.mul_(2) + 1), x)
    assert torch.equal(x, before)
    torch.testing.assert_close(fused(x), before * 2 + 1)
    torch.testing.assert_close(x, before * 2)


def test_modes_set_inside_forward_are_looked_through():
    def forward(m, x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return m.fc(x).relu_()

    model = Net(forward, fc=nn.Linear(3, 2))
    with torch.inference_mode():
        fused = graphq.fuse(model, torch.randn(2, 3))
    assert_same(model, fused, torch.randn(4, 3))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda m, x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda m, x: torch.from_numpy(np.tanh(x.numpy())), "NumPy"),
    ],
)
def test_a_tracing_error_names_the_users_line(forward, cause, capfd):
    line = forward.__code__.co_firstlineno
    with pytest.raises(GraphqError, match=rf"test_tracing\.py, line {line} .*{cause}"):
        graphq.quantize(Net(forward), torch.randn(2, 3))
    assert capfd.readouterr().err == ""


def test_a_value_used_as_a_python_number_is_refused_with_its_line():
    class Rescales(nn.Module):
        def forward(self, x):
            return x / x.max().item()

    with pytest.raises(GraphqError, match=r"line \d+ \(return x / x.max.*Python number"):
        graphq.trace(Rescales(), torch.randn(3))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (torch.zeros(1, 4, 8, 8), "fails on the example .*channels"),
        (torch.zeros(8, 8), r"fails on the example \(float32\[8, 8\]\)"),
        (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), r"fails on the example \(uint8"),
        ((torch.zeros(1, 3, 8, 8), torch.zeros(1)), "without labels"),
        ("photo.jpg", "holds no tensor"),
    ],
)
def test_an_example_that_does_not_suit_the_model_is_named_as_the_cause(example, message):
    with pytest.raises(GraphqError, match=message):
        graphq.quantize(nn.Conv2d(3, 4, 3), example)


def test_a_lazy_model_is_refused_and_stays_lazy():
    model = nn.LazyLinear(3)
    with pytest.raises(GraphqError, match="call it once"):
        graphq.trace(model, torch.zeros(1, 2))
    assert model.has_uninitialized_params()


def test_graph_modules_keep_their_layers_names():
    model, x = nn.Sequential(*conv_bn().values()).eval(), torch.randn(2, 3, 6, 6)
    for kind in (torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()):
        quantized = graphq.quantize(kind, x, calibration=[x])
        assert [layer.name for layer in graphq.report(quantized).layers] == ["0"]
        assert_near(model, quantized, x)


def test_a_saved_program_keeps_the_sizes_it_was_exported_with(tmp_path):
    model, x = nn.Sequential(*conv_bn().values()).eval(), torch.randn(2, 3, 8, 8)
    sizes = {0: torch.export.Dim("n", max=6), 2: 2 * torch.export.Dim("half", min=3, max=50)}
    torch.export.save(torch.export.export(model, (x,), dynamic_shapes=(sizes,)), tmp_path / "m.pt2")
    fused = graphq.fuse(torch.export.load(tmp_path / "m.pt2"), x)
    assert_same(model, fused, torch.randn(1, 3, 12, 8))
    for shape in ((7, 3, 8, 8), (2, 3, 9, 8), (2, 3, 8, 9)):
        with pytest.raises(GraphqError, match=r"other input sizes|axis [23] must be"):
            fused(torch.randn(shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_model_of_another_float_type_answers_in_it_and_takes_it_once_loaded(dtype, tmp_path):
    model, x = small().to(dtype), torch.randn(2, 3, 6, 6, dtype=dtype)
    quantized = graphq.quantize(model, x, calibration=[x])
    assert quantized(x).dtype == dtype
    assert_near(model, quantized, x)
    graphq.save(quantized, path := tmp_path / "m.graphq")
    assert torch.equal(graphq.load(path)(x).to(dtype), quantized(x))


def test_an_axis_of_one_that_is_broadcast_is_not_taken_for_the_batch():
    model, inputs = Net(lambda m, x, y: x.maximum(y)), (torch.randn(5, 1), torch.randn(4))
    assert_same(model, graphq.fuse(model, inputs), *inputs)


def test_a_fused_model_trains_and_is_quantized_with_its_new_weights():
    x = torch.randn(4, 3, 6, 6)
    fused = graphq.fuse(small(), x)
    assert list(dict(fused.named_parameters())) == ["conv.weight", "conv.bias"]
    before = fused(x)
    before.mean().backward()
    torch.optim.SGD(fused.parameters(), lr=1).step()
    assert (fused(x) - before).norm() > 0.2 * before.norm()
    assert_near(fused, graphq.quantize(fused, x, calibration=[x]), x)
