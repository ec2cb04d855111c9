"""Sorting, sampling and the ops on boxes, in torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from graphq.frontends.torch.tensors import to_array, to_tensor
from graphq.ir import Op, ops

_MODES = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def _argsort(x: Tensor, *, axis: int, descending: bool, count: int) -> Tensor:
    if count < x.shape[axis]:
        return x.topk(count, axis, descending).indices
    return x.argsort(dim=axis, descending=descending, stable=True)


def _in_numpy(op: Op) -> Callable[..., Any]:
    """For an op that chooses boxes, which has no gradient."""

    def compute(*operands: Tensor, **attrs: Any) -> Any:
        assert op.compute is not None
        with np.errstate(all="ignore"):
            found = op.compute(*map(to_array, operands), **attrs)
        results = [
            to_tensor(y).to(operands[0].device) for y in (found if op.has_items else [found])
        ]
        return results if op.has_items else results[0]

    return compute


def _roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    size: Any,
    scale: float,
    samples: int,
    aligned: bool,
) -> Tensor:
    """A torch model with this op has come from torchvision, which has registered it."""

    rois = torch.cat([images[:, None].to(boxes.dtype), boxes], 1)
    result: Tensor = torch.ops.torchvision.roi_align(x, rois, scale, *size, samples, aligned)
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "argsort": _argsort,
    "grid_sample": lambda x, grid, *, mode, padding, align_corners: F.grid_sample(
        x, grid, _MODES[mode], padding, align_corners
    ),
    "multiclass_nms": _in_numpy(ops.multiclass_nms),
    "nms": _in_numpy(ops.nms),
    "nonzero": lambda mask, *, results: [mask.nonzero()[:, 0]],
    "roi_align": _roi_align,
}
