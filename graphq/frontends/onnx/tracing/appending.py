"""A loop that appends to a sequence, as one that gives those values stacked."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from onnx import NodeProto

from graphq.frontends.converting.claims import require
from graphq.frontends.onnx import protos

_FIRST_STATE = 2  # after the count and the condition


def with_stacks(loop: NodeProto, sequences: Collection[str]) -> NodeProto:
    """The results ``sequences`` start empty. Each pass must add one value, and read none."""
    changed = NodeProto()
    changed.CopyFrom(loop)
    [body] = (attribute.g for attribute in changed.attribute)
    reads = Counter(name for node in body.node for name in protos.reads(node))
    reads.update(value.name for value in body.output)
    makers = {name: node for node in body.node for name in node.output}
    for name in sequences:
        at = list(changed.output).index(name)
        old, new = body.input[_FIRST_STATE + at].name, body.output[1 + at].name
        require(protos.op_name(makers[new]) == "SequenceInsert" and reads[old] == reads[new] == 1)
        require(makers[new].input[0] == old and len(makers[new].input) == 2)
        del changed.input[_FIRST_STATE + at], body.input[_FIRST_STATE + at]
        del changed.output[at], body.output[1 + at]
        changed.output.append(name)
        body.output.add(name=makers[new].input[1])
    return changed
