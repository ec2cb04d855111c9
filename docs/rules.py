"""Write rules.md from the rule library and the op table: ``python docs/rules.py``."""

from pathlib import Path

from graphq.ir import OPS
from graphq.patterns import DEFAULT, PASSES

_UNWRITTEN = ("input", "const", "host", "item")
_HEAD = """\
# The built-in rules

`python docs/rules.py` writes this page. [Writing rules](patterns.md) shows how to add your own.

`fuse` and `quantize` run these, as `graphq.patterns.DEFAULT`, in this order. The last column names
the [passes](passes.md) that include the rule. Every run also drops dead ops and computes repeated
ones once.

| Rule | What it does | Passes |
|---|---|---|"""
_OPS = """
## The ops

Each is `op.NAME`, in a pattern or in a replacement. Operands come before the `*` and attributes
after it. Axes are never negative, a reduced axis stays with size 1, and `padding` holds a
(before, after) pair for each axis. A convolution's weight is (out, in / groups, *window), a
transposed one's (in, out / groups, *window), and a linear op's (out, in); each always has a bias.
[Operators](operators.md) gives the torch, Paddle and ONNX spellings.

| Op | Elementwise |
|---|---|"""


def page():
    lines = [_HEAD]
    for rule in DEFAULT:
        passes = ", ".join(f"`{name}`" for name, rules in PASSES.items() if rule in rules)
        lines.append(f"| `{rule.name}` | {rule.summary.replace('``', '`')} | {passes} |")
    lines.append(_OPS)
    for name, op in sorted(OPS.items()):
        if name not in _UNWRITTEN:
            kind = "yes, commutative" if op.commutative else "yes" * op.elementwise
            lines.append(f"| `{name}{op.signature}` | {kind} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(page(), "utf-8")
