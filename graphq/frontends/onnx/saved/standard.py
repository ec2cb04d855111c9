"""The one form that is traced: opset 11 or later, with no functions and no half precision."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable

import onnx
from onnx import ModelProto, NodeProto, TensorProto, checker, helper, inliner, numpy_helper

from graphq.errors import GraphqError
from graphq.frontends.onnx import protos
from graphq.ir import FLOAT
from graphq.store import limits

OLDEST_OPSET = 11
_SPACINGS = {TensorProto.FLOAT16: 2**-10, TensorProto.BFLOAT16: 2**-7}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "softmax_precision")
_TYPE_ATTRIBUTES += ("precision", "stash_type")  # type: ignore[assignment]


def inlined(model: ModelProto) -> ModelProto:
    """With each call of one of the model's functions replaced by its nodes."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def callees(nodes: Iterable[NodeProto]) -> list[tuple[str, str, str]]:
        return [(node.domain, node.op_type, node.overload) for node in protos.nested(nodes)]

    calls = {key: callees(function.node) for key, function in functions.items()}
    depths: dict[tuple[str, str, str], int] = {}
    for key in filter(calls.__contains__, graphlib.TopologicalSorter(calls).static_order()):
        counts[key] = 1 + sum(counts.get(callee, 1) for callee in calls[key])
        depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
        limits.at_most(depths[key], limits.NESTING, "The depth of its functions")
    total = sum(counts.get(callee, 1) for callee in callees(model.graph.node))
    limits.at_most(total, limits.NODES, "The number of nodes")
    if not functions:
        return model
    try:
        return inliner.inline_local_functions(_with_defaults(model), convert_version=True)
    except RuntimeError as error:
        raise ValueError(error) from error


def _with_defaults(model: ModelProto) -> ModelProto:
    """The inliner forgets the defaults of attributes, and the opsets that only a function names."""
    model = protos.copied(model)
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    for owner in (model.graph, *model.functions):
        for node in protos.nested(owner.node):
            if function := functions.get((node.domain, node.op_type, node.overload)):
                given = {each.name for each in node.attribute}
                node.attribute.extend(x for x in function.attribute_proto if x.name not in given)
    for entry in (entry for function in model.functions for entry in function.opset_import):
        if protos.domain_of(entry) not in protos.opsets_of(model):
            model.opset_import.append(entry)
    return model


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
    for node in protos.nested(model.graph.node):
        if protos.op_name(node) == "Resize":
            _keep_old_positions(node)
    return model


def _keep_old_positions(resize: NodeProto) -> None:
    """The converter leaves these at their later defaults, which read other pixels."""
    old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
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
