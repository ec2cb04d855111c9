"""The one form that is traced: opset 11 or later, with no functions and no half precision."""

from __future__ import annotations

import graphlib
from collections.abc import Container, Iterable

import numpy as np
import onnx
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    checker,
    helper,
    inliner,
    numpy_helper,
)

from graphq.errors import GraphqError
from graphq.frontends.onnx import protos
from graphq.ir import FLOAT
from graphq.store import limits

OLDEST_OPSET = 11
_SPACINGS: dict[int, float] = {TensorProto.FLOAT16: 2**-10, TensorProto.BFLOAT16: 2**-7}
_TYPE_ATTRIBUTES = {
    *("to", "dtype", "output_dtype", "output_datatype"),
    *("precision", "softmax_precision", "stash_type"),
}
_Key = tuple[str, str, str]


def inlined(model: ModelProto) -> ModelProto:
    """With each call of one of the model's functions replaced by its nodes."""
    functions = {_key(each): each for each in model.functions}
    calls = {key: list(map(_key, protos.nested(each.node))) for key, each in functions.items()}
    counts, depths = dict[_Key, int](), dict[_Key, int]()
    for key in filter(calls.__contains__, graphlib.TopologicalSorter(calls).static_order()):
        counts[key] = 1 + sum(counts.get(callee, 1) for callee in calls[key])
        depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
        limits.at_most(depths[key], limits.NESTING, "The depth of its functions")
    total = sum(counts.get(_key(node), 1) for node in protos.nested(model.graph.node))
    limits.at_most(total, limits.NODES, "The number of nodes")
    if not functions:
        return model
    try:
        return inliner.inline_local_functions(_with_defaults(model))
    except RuntimeError as error:
        raise ValueError(error) from error


def _with_defaults(model: ModelProto) -> ModelProto:
    """The inliner forgets the defaults of attributes, and the opsets that only a function names.

    So each call gets a function of its own for the attributes that it leaves out.
    """
    model = protos.copied(model)
    functions = {_key(each): each for each in model.functions}
    variants: dict[tuple[_Key, frozenset[str]], FunctionProto] = {}

    def specialize(nodes: Iterable[NodeProto], unset: Container[str]) -> None:
        for node in protos.nested(nodes):
            if (function := functions.get(_key(node))) is None:
                continue
            given = [x for x in node.attribute if x.ref_attr_name not in unset]
            names = {x.name for x in given}
            given += [x for x in function.attribute_proto if x.name not in names]
            del node.attribute[:]
            node.attribute.extend(given)
            key = _key(node), frozenset(function.attribute) - names
            if key not in variants:
                variants[key] = FunctionProto.FromString(function.SerializeToString())
                variants[key].name += f"_{len(variants)}"
                specialize(variants[key].node, key[1])
            node.op_type = variants[key].name

    specialize(model.graph.node, ())
    del model.functions[:]
    model.functions.extend(variants.values())
    for function in model.functions:
        _share_opsets(function, model)
    return model


def _share_opsets(function: FunctionProto, model: ModelProto) -> None:
    own = {protos.domain_of(entry): entry.version for entry in function.opset_import}
    opsets = own | protos.opsets_of(model)
    for node in protos.nested(function.node):
        old, new = (protos.schema_of(node, each) for each in (own, opsets))
        if old and (not new or old.since_version != new.since_version):
            raise GraphqError(
                f"One of its functions has the {node.op_type} of another opset; export it again."
            )
    for owner in (function, model):
        del owner.opset_import[:]
        owner.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())


def _key(owner: NodeProto | FunctionProto) -> _Key:
    name = owner.op_type if isinstance(owner, NodeProto) else owner.name
    return owner.domain, name, owner.overload


def upgraded(model: ModelProto) -> ModelProto:
    opset, latest = protos.opsets_of(model).get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset > latest:
        raise GraphqError(f"It has opset {opset}, and this onnx knows {latest}; upgrade onnx.")
    _check_nodes(model)
    if opset >= OLDEST_OPSET:
        return model
    model = protos.copied(model)
    model.ir_version = max(model.ir_version, 4)  # before that, initializers had to be inputs
    try:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise GraphqError(
            f"onnx cannot convert its opset {opset} to {OLDEST_OPSET} "
            f"({str(error).strip()!a:.300}); export it with a later opset."
        ) from error
    for graph in protos.graphs_in(model.graph):
        for node in graph.node:
            if protos.op_name(node) == "Resize":
                _keep_old_positions(node, graph)
    return model


def _keep_old_positions(resize: NodeProto, graph: GraphProto) -> None:
    """The converter leaves later defaults, which read other pixels. A shrinking one rounded up."""
    stored = {x.name: x for x in graph.initializer}
    stored |= {x.output[0]: x.attribute[0].t for x in graph.node if x.op_type == "Constant"}
    scales = protos.array_of(stored[resize.input[2]]) if resize.input[2] in stored else np.ones(1)
    way = "ceil" if scales.min(initial=1) < 1 else "floor"
    if way == "ceil" and scales.max() > 1 and protos.attributes(resize).get("mode") != "linear":
        raise GraphqError("An old Resize both shrinks and enlarges; export it with a later opset.")
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": way}
    kept = [each for each in resize.attribute if each.name not in old]
    del resize.attribute[:]
    resize.attribute.extend([*kept, *(helper.make_attribute(*each) for each in old.items())])


def _check_nodes(model: ModelProto) -> None:
    """ONNX's check of a whole model would refuse much that onnxruntime runs."""
    opsets, context = protos.opsets_of(model), checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, opsets
    for node in protos.nested(model.graph.node):
        is_plain = not any(protos.bodies(node)) and node.op_type != "Constant" and not node.domain
        if is_plain and (schema := protos.schema_of(node, opsets)) and not schema.deprecated:
            checker.check_node(node, context)


def widened(model: ModelProto) -> tuple[ModelProto, float]:
    """With float32 for float16 and bfloat16, and the spacing of the coarsest type that it had.

    The types of its inputs and outputs stay, and so do the weights that are held apart.
    """
    model, found = protos.copied(model), {0.0}

    def widen(owner: object, field: str) -> None:
        if (spacing := _SPACINGS.get(getattr(owner, field))) is not None:
            setattr(owner, field, TensorProto.FLOAT)
            found.add(spacing)

    for tensor in protos.tensors_in(model):
        if tensor.data_type in _SPACINGS:
            found.add(_SPACINGS[tensor.data_type])
            if not protos.is_external(tensor):
                values = protos.array_of(tensor).astype(FLOAT)
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in protos.nested(model.graph.node):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES:
                widen(attribute, "i")
        for body in protos.bodies(node):
            for value in (*body.input, *body.output, *body.value_info):
                widen(value.type.sequence_type.elem_type.tensor_type, "elem_type")
                widen(value.type.tensor_type, "elem_type")
    ends = (*model.graph.input, *model.graph.output)
    coarsest = max(*found, *(_SPACINGS.get(x.type.tensor_type.elem_type, 0) for x in ends))
    if coarsest and any(node.op_type == "BitCast" for node in protos.nested(model.graph.node)):
        raise GraphqError("It has both half precision and a BitCast; export it in float32.")
    return model, coarsest
