"""One generator for each kind of fusion. No file here names an instruction set."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphq.lowering.jit.targets import Target
from graphq.lowering.kernels.appending import append
from graphq.lowering.kernels.kernel import Generated, Kernel
from graphq.lowering.kernels.maps import elementwise
from graphq.lowering.kernels.numbering import row_numbers
from graphq.lowering.kernels.pool import pool
from graphq.lowering.kernels.products import winograd, word_attention
from graphq.lowering.kernels.products.attention import attention
from graphq.lowering.kernels.products.conv import convolution
from graphq.lowering.kernels.products.depthwise import depthwise
from graphq.lowering.kernels.products.matmul import matmul
from graphq.lowering.kernels.products.recurrent import recurrent
from graphq.lowering.kernels.regions import roi_align
from graphq.lowering.kernels.rows import reducing, scan
from graphq.lowering.kernels.segments import segments
from graphq.lowering.kernels.sorting import argsort
from graphq.lowering.kernels.suppression import nms
from graphq.lowering.plan.fusion import Fusion
from graphq.lowering.plan.views import View

_GENERATORS: dict[str, Callable[[Kernel, Fusion], None]] = {
    "append": append,
    "argsort": argsort,
    "attention": attention,
    "conv": convolution,
    "cumsum": scan,
    "depthwise": depthwise,
    "linear": convolution,
    "map": elementwise,
    "matmul": matmul,
    "nms": nms,
    "pool": pool,
    "recurrent": recurrent,
    "roi_align": roi_align,
    "row_numbers": row_numbers,
    "segments": segments,
}


def generated(
    fusions: Sequence[Fusion], target: Target, live_rows: View | None = None
) -> list[Generated]:
    """A region's kernels. The last is written first, as each may fetch the next one's weights."""
    kernels: list[Generated] = []
    for fusion in reversed(fusions):
        later = kernels[-1].weights if kernels else None
        kernels.append(_written(Kernel(target, live_rows, later), fusion))
    return kernels[::-1]


def _written(k: Kernel, fusion: Fusion) -> Generated:
    if fusion.kind == "map" and fusion.axis is not None:
        reducing(k, fusion)
    elif fusion.kind == "conv" and winograd.suits(fusion.attrs["filter"], k.target):
        winograd.winograd(k, fusion)
    elif fusion.in_words:
        word_attention.word_attention(k, fusion)
    else:
        _GENERATORS[fusion.kind](k, fusion)
    return k.finished()
