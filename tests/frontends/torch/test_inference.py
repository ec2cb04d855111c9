import copy

import pytest
import torch
from torch import nn

import graphq
from graphq.frontends.torch.tracing.inference import at_inference


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        x = x.flatten(1, 2)
        return self.attention(x, x, x, need_weights=False)[0] + self.attention(x, x, x)[0]


class Skipping(nn.Module):
    def forward(self, x):
        return x * (torch.rand_like(x[:, :1]) < 0.5) if self.training else x


LAYERS = {
    "dropout": lambda: nn.Dropout(0.5),
    "in place": lambda: nn.Dropout(0.5, inplace=True),
    "channels": lambda: nn.Dropout2d(0.5),
    "alpha": lambda: nn.AlphaDropout(0.5),
    "rrelu": nn.RReLU,
    "attention": Attending,
    "batch norm": lambda: nn.BatchNorm2d(4),
    "no statistics": lambda: nn.BatchNorm2d(4, track_running_stats=False),
    "instance norm": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
}


def _exported(*layers):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), *layers), torch.randn(2, 3, 6, 6) + 1
    return model, x, torch.export.export(model.train(), (x,))


@pytest.mark.parametrize("name", LAYERS)
def test_a_program_from_train_mode_runs_as_at_inference(name, tmp_path):
    model, x, program = _exported(LAYERS[name]())
    torch.export.save(program, tmp_path / "m.pt2")
    text, state = str(program), copy.deepcopy(program.state_dict)
    expected = model.eval()(x)
    for given in (program, torch.export.load(tmp_path / "m.pt2")):
        torch.testing.assert_close(graphq.fuse(given, x)(x), expected)
        torch.testing.assert_close(at_inference(given).module()(x), expected)
    assert str(program) == text
    torch.testing.assert_close(program.state_dict, state)


def test_decomposed_dropout_is_dropped_too():
    model, x, program = _exported(nn.Dropout(0.5))
    fused = graphq.fuse(program.run_decompositions({}), x)
    torch.testing.assert_close(fused(x), model.eval()(x))


def test_randomness_of_training_that_has_no_switch_is_refused():
    _, x, skipping = _exported(nn.Dropout(0.5), Skipping())
    decomposed = _exported(nn.Dropout2d(0.5))[2].run_decompositions({})
    for program in (skipping, decomposed):
        with pytest.raises(graphq.GraphqError, match=r"eval\(\)"):
            graphq.fuse(program, x)
