"""What can be shown of other devices on a CPU: autocast, and the meta device for a GPU."""

import torch
from torch import nn

import graphq
from graphq.frontends.torch.eager import TORCH, devices_of


def test_autocast_around_quantizing_changes_no_bit():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)), torch.randn(32, 8)
    expected = graphq.quantize(model, x, calibration=[x])(x)
    with torch.autocast("cpu"):
        prepared = graphq.prepare(model)
        assert prepared(x).dtype == torch.bfloat16
        assert torch.equal(graphq.convert(prepared)(x), expected)


def test_a_gpus_autocast_is_off_while_the_model_is_traced_and_then_on_again():
    torch.set_autocast_enabled("cuda", True)
    try:
        with TORCH.inference():
            assert not torch.is_autocast_enabled("cuda")
        assert torch.is_autocast_enabled("cuda")
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_inputs_go_to_the_weights_unless_the_caller_has_placed_them():
    cpu, gpu = torch.empty(1), torch.empty(1, device="meta")
    assert devices_of([gpu], [cpu, cpu]) == [gpu.device, gpu.device]
    assert devices_of([gpu], [gpu, cpu]) == [gpu.device, cpu.device]
    assert devices_of([cpu], [gpu, cpu]) == [cpu.device, cpu.device]
