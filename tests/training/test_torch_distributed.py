"""The file is also the script that each of the two processes runs."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed, nn

import graphq
from tests.support.qat import two_processes


def test_two_processes_end_with_the_same_scales_and_the_same_model(tmp_path):
    first, second = two_processes(__file__, tmp_path)
    np.testing.assert_equal(first, second)
    assert first["0.qat_input_range"][1].min() > 5  # only the second process has such values
    assert first["2.qat_weight_log_scale"].any()


def work(rank):
    store = Path("store").absolute().as_uri()
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1))
    example = torch.ones(2, 3, 6, 6)
    prepared = graphq.prepare_qat(model, example, learn_scales=True)
    parallel = nn.parallel.DistributedDataParallel(prepared)
    optimizer = torch.optim.SGD(parallel.parameters(), 1e-3)
    for step in range(4):
        graphq.freeze(parallel, ranges=step == 3)
        optimizer.zero_grad()
        parallel(torch.randn(4, 3, 6, 6) * (1 + 4 * rank)).square().mean().backward()
        optimizer.step()
    state = {name: value.numpy() for name, value in prepared.state_dict().items()}
    np.savez(str(rank), result=graphq.convert(parallel)(example).numpy(), **state)
    distributed.destroy_process_group()


if __name__ == "__main__":
    work(int(sys.argv[1]))
