"""torch.ao's and torchao's ``FakeQuantize`` modules, in a form that can be exported."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

_PER_CHANNEL = (torch.per_channel_affine, torch.per_channel_symmetric)


def fix_scales(model: nn.Module) -> None:
    """Make each fake quantizer of a twin use the scales that it has now.

    Their own ``forward`` branches on buffers' values, and would learn from the example.
    """
    for module in filter(is_fake_quantizer, model.modules()):
        trained = module.fake_quant_enabled.any() and not _is_blank(module)
        vars(module)["forward"] = _fixed(module) if trained else _unchanged


def is_fake_quantizer(module: nn.Module) -> bool:
    # By name, since torch.ao.quantization is deprecated and may not be there to import.
    is_fake = any(cls.__name__ == "FakeQuantizeBase" for cls in type(module).__mro__)
    return is_fake and hasattr(module, "scale") and hasattr(module, "zero_point")


def _is_blank(module: Any) -> bool:
    """Whether a fake quantizer still has the scale that it was made with, having seen nothing."""
    seen = getattr(module.activation_post_process, "min_val", None)
    blank = seen is not None and not seen.isfinite().any()
    return blank and bool((module.scale == 1).all())


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def _fixed(module: Any) -> Any:
    least, most = module.quant_min, module.quant_max
    scale, zero = module.scale.detach().float(), module.zero_point.detach()
    zero = zero.float().round().clamp(least, most).int()  # a learned one is not whole
    axis = module.ch_axis if module.qscheme in _PER_CHANNEL else 0
    return lambda x: _fake_quantize(x, scale, zero, axis, least, most)


# torch's own fake-quantize operators would fix every size at the example's.
@torch.library.custom_op("graphq::fake_quantize", mutates_args=())
def _fake_quantize(
    x: torch.Tensor, scale: torch.Tensor, zero: torch.Tensor, axis: int, least: int, most: int
) -> torch.Tensor:
    shape = [-1, *[1] * (x.ndim - 1 - axis % x.ndim)] if scale.numel() > 1 else []
    scale, zero = scale.reshape(shape), zero.reshape(shape)
    return ((((x * (1 / scale)).round() + zero).clamp(least, most) - zero) * scale).to(x.dtype)


_fake_quantize.register_fake(lambda x, *parameters: torch.empty_like(x))
