"""Write operators.md from the op tables: ``python docs/operators.py``."""

from pathlib import Path

from graphq.frontends.onnx import converters as onnx
from graphq.frontends.paddle import converters as paddle
from graphq.frontends.torch import converters as torch
from graphq.ir import OPS, ops

PAGE = """\
# Operators

<!-- Written by `python docs/operators.py`. Edit that file, not this one. -->

All models trace to the ops below. A torch name is an ATen operator, which covers its module,
function, method and in-place spellings. A Paddle name is an op of its static programs. ONNX's
names that begin with `com.microsoft` are onnxruntime's own.

Any other operator runs in its own framework, or in onnxruntime, as a host op, and
`graphq.report(q).host_ops` names it. So does a listed one in a form that graphq lacks, such as a
max pool whose indices are used. [ONNX models](onnx.md#host-ops) lists such forms.

| Precision | Meaning |
|---|---|
| int8 | 8-bit inputs and weights with exact 32-bit sums, unless the layer is left in float. |
| stored | Values are moved or selected as they are stored, in 8 bits or in float. |
| fused | Computed in float32, or on integers, inside a neighbouring kernel if there is one. |
| float | Computed in float32, or on integers. It may read and write 8-bit tensors. |

Attention [may multiply in 16 bits](accuracy.md#what-the-defaults-do) before an 8-bit layer.

| Op | Precision | torch | Paddle | ONNX |
|---|---|---|---|---|
{rows}

## Written in several ops, or in none

torch: {torch}

Paddle: {paddle}

ONNX: {onnx}
"""
PLUMBING = ("input", "const", "host", "item", "carried", "captured", "count_to")
STORED = ("reshape", "transpose", "expand", "slice", "concat", "take", "pad", "max_pool")


def precision(op):
    if op in (*ops.WEIGHT_OPS, ops.recurrent):
        return "int8"
    if op.name in STORED:
        return "stored"
    return "fused" if op.elementwise or op is ops.batch_norm else "float"


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def page():
    rows = [
        f"| `{name}` | {precision(op)} | {listed(torch.SPELLINGS.get(name, ()))} | "
        f"{listed(paddle.SPELLINGS.get(name, ()))} | {listed(onnx.SPELLINGS[name])} |"
        for name, op in sorted(OPS.items())
        if name not in PLUMBING
    ]
    others = {
        name: listed(set(table.CONVERTERS).difference(*table.SPELLINGS.values()))
        for name, table in {"paddle": paddle, "onnx": onnx}.items()
    }
    return PAGE.format(rows="\n".join(rows), torch=listed(torch.SPELLINGS[""]), **others)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
