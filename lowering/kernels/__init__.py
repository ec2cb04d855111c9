"""One generator for each kind of group. No file here names an instruction set."""

from __future__ import annotations

from collections.abc import Callable

from graphq.lowering.jit.targets import Target
from graphq.lowering.kernels import winograd
from graphq.lowering.kernels.attention import attention
from graphq.lowering.kernels.conv import convolution
from graphq.lowering.kernels.depthwise import depthwise
from graphq.lowering.kernels.kernel import Generated, Kernel
from graphq.lowering.kernels.maps import elementwise
from graphq.lowering.kernels.matmul import matmul
from graphq.lowering.kernels.pool import pool
from graphq.lowering.kernels.rows import reducing, scan
from graphq.lowering.plan.groups import Group

_GENERATORS: dict[str, Callable[[Kernel, Group], None]] = {
    "attention": attention,
    "conv": convolution,
    "cumsum": scan,
    "depthwise": depthwise,
    "linear": convolution,
    "map": elementwise,
    "matmul": matmul,
    "pool": pool,
}


def generated(group: Group, target: Target) -> Generated:
    k = Kernel(target)
    if group.kind == "map" and group.axis is not None:
        reducing(k, group)
    elif group.kind == "conv" and winograd.suits(group.attrs["filter"], target):
        winograd.winograd(k, group)
    else:
        _GENERATORS[group.kind](k, group)
    return k.finished()
