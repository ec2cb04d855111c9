import pytest
import torch
from torch import nn

import graphq
from graphq.ir import ops
from graphq.pipeline.candidates import Candidates

ROWS, WIDTH = 2048, 64


class Writer(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.words, self.norm = nn.Embedding(ROWS, WIDTH), nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, ROWS, bias=False)
        self.norm.weight.data.uniform_(0.7, 1.4)
        self.words.weight.data[5, 3] = 300
        if is_tied:
            self.head.weight = self.words.weight

    def forward(self, ids):
        words = self.words(ids)
        return self.head(self.norm(words)), words


@pytest.mark.parametrize(("is_tied", "copies"), [(True, 1), (False, 2)])
def test_a_tied_matrix_is_stored_once(tmp_path, is_tied, copies):
    torch.manual_seed(0)
    model, ids = Writer(is_tied).eval(), torch.randint(6, ROWS, (16, 32))
    graphq.save(graphq.quantize(model, ids, calibration=[ids]), path := tmp_path / "m.graphq")
    assert path.stat().st_size // (ROWS * WIDTH) == copies
    words = graphq.load(path)(torch.arange(ROWS)[None])[1][0]
    torch.testing.assert_close(words, model.words.weight.detach(), atol=0.06, rtol=0)


def test_spare_time_buys_no_second_copy():
    torch.manual_seed(0)
    model, ids = Writer(is_tied=True).eval(), torch.randint(6, ROWS, (16, 32))
    prepared = graphq.prepare(model, ids)
    prepared(ids)
    ladder = Candidates(prepared._preparation).ladder
    steps = ladder.after((), 0.1 * ladder.estimate(()).cost)
    assert not any(layer.op is ops.take for step in steps for layer in step.layers)
    assert any(layer.op is ops.take for step in ladder.after(()) for layer in step.layers)
