"""A PIR program in the legacy protobuf format. Paddle itself translates only the other way."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from paddle.base import core, framework
from paddle.base.proto import framework_pb2 as proto

from graphq.errors import GraphqError
from graphq.export.paddle.legacy_blocks import BLOCK_WRITERS
from graphq.export.paddle.legacy_hosts import Placeholders, splice
from graphq.export.paddle.recurrence import rnn_slots
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.saved.fragments import add_end, empty_program, set_type
from graphq.frontends.paddle.saved.parameters import CODES
from graphq.ir import Array, TensorType, ops


@dataclass(frozen=True)
class _Form:
    """A legacy op. Each of ``operands`` is one of PIR's, in order: the name of an input, or
    ``attribute=Input`` for one that is an attribute if it is constant. ``*`` marks a list."""

    type: str
    operands: str = "X"
    renamed: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    results: int = 1


FIRST_VERSION = "graphq_first_version"
"""Marks a ``multiclass_nms3`` that stands for the op's first version, which PIR cannot build."""

_UNARY = (
    "abs assign cast ceil elu gelu log_softmax pool3d relu relu6 round rsqrt sigmoid softmax "
    "softplus swish"
)
_BINARY = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "floor_divide": "floordiv",
    "maximum": "max",
    "minimum": "min",
}
_LEGACY_OPS = framework.OpProtoHolder.instance().op_proto_map
_SAME = [name for name in ops.elementwise_primitives() if name in _LEGACY_OPS]
_KEEP = {"keepdim": "keep_dim"}
_LAYOUT = {"data_format": "data_layout"}
_KERNEL = {"kernel_size": "ksize"}
_ONE_AXIS = {"infer_flags": [1]}
_BOUNDS = "Input starts=StartsTensor ends=EndsTensor"

_FORMS = {
    **{name: _Form(name, "X Y") for name in (*_SAME, "not_equal", "less_than")},
    **{name: _Form(name, renamed=_KERNEL) for name in _UNARY.split()},
    **{name: _Form(f"elementwise_{old}", "X Y", {}, {"axis": -1}) for name, old in _BINARY.items()},
    **{name: _Form(name, "Input Filter") for name in ("conv2d", "conv3d", "depthwise_conv2d")},
    **{
        f"conv{n}d_transpose": _Form(f"conv{n}d_transpose", "Input Filter output_size=")
        for n in "23"
    },
    **{f"max_pool{n}d_with_index": _Form(f"max_pool{n}d_with_index", "X", _KERNEL) for n in "23"},
    **{name: _Form(f"reduce_{name}", "X dim=", _KEEP) for name in ("mean", "sum", "max", "min")},
    **{
        f"{kind}_interp": _Form(f"{kind}_interp_v2", "X OutSize *SizeTensor Scale", _LAYOUT)
        for kind in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
    },
    **{name: _Form(name, "X Scale ZeroPoint") for name in ("quantize_linear", "dequantize_linear")},
    "arange": _Form("range", "Start End Step"),
    "argmax": _Form("arg_max", "X axis="),
    "argsort": _Form("argsort", results=2),
    "grid_sample": _Form("grid_sampler", "X Grid"),
    "multiclass_nms": _Form("multiclass_nms", "BBoxes Scores"),
    "multiclass_nms3": _Form("multiclass_nms3", "BBoxes Scores", results=3),
    "nms": _Form("nms", "Boxes", {"threshold": "iou_threshold"}),
    "nonzero": _Form("where_index", "Condition"),
    "roi_align": _Form("roi_align", "X ROIs RoisNum"),
    "scatter": _Form("scatter", "X Ids Updates"),
    "topk": _Form("top_k_v2", "X k=K", results=2),
    "batch_norm": _Form("batch_norm", "X Mean Variance Scale Bias", _LAYOUT),
    "clip": _Form("clip", "X min=Min max=Max"),
    "concat": _Form("concat", "*X axis="),
    "cumsum": _Form("cumsum", "X axis="),
    "embedding": _Form("lookup_table_v2", "Ids W"),
    "expand": _Form("expand_v2", "X shape=Shape"),
    "flatten": _Form("flatten_contiguous_range"),
    "full": _Form("fill_constant", ""),
    "full_int_array": _Form("assign_value", ""),
    "full_like": _Form("fill_any_like", "X value="),
    "gather": _Form("gather", "X Index axis="),
    "group_norm": _Form("group_norm", "X Scale Bias", _LAYOUT),
    "hardsigmoid": _Form("hard_sigmoid"),
    "hardswish": _Form("hard_swish", "X", {}, {"threshold": 6.0, "scale": 6.0, "offset": 3.0}),
    "layer_norm": _Form("layer_norm", "X Scale Bias"),
    "leaky_relu": _Form("leaky_relu", "X", {"negative_slope": "alpha"}),
    "matmul": _Form("matmul_v2", "X Y", {"transpose_x": "trans_x", "transpose_y": "trans_y"}),
    "mish": _Form("mish", "X", {"lambda": "threshold"}),
    "pad3d": _Form("pad3d", "X paddings=Paddings", {"pad_value": "value"}),
    "pool2d": _Form("pool2d", "X ksize="),
    "reshape": _Form("reshape2", "X shape=Shape"),
    "scale": _Form("scale", "X scale=ScaleTensor"),
    "shape64": _Form("shape", "Input"),
    "slice": _Form("slice", _BOUNDS),
    "squeeze": _Form("squeeze2", "X axes="),
    "stack": _Form("stack", "*X"),
    "strided_slice": _Form("strided_slice", f"{_BOUNDS} strides=StridesTensor", {}, _ONE_AXIS),
    "transpose": _Form("transpose2", "X", {"perm": "axis"}),
    "triu": _Form("tril_triu", "X", {}, {"lower": False}),
    "unsqueeze": _Form("unsqueeze2", "X axes="),
    "where": _Form("where", "Condition X Y"),
}
_FIELDS = {
    proto.INT: "i",
    proto.LONG: "l",
    proto.FLOAT: "f",
    proto.FLOAT64: "float64",
    proto.STRING: "s",
    proto.BOOLEAN: "b",
    proto.INTS: "ints",
    proto.LONGS: "longs",
    proto.FLOATS: "floats",
}
_Slots = Mapping[str, list[str]]
_INT32 = np.iinfo(np.int32)


def to_legacy(
    program: Any, parameters: Mapping[str, Array], hosts: Placeholders
) -> tuple[bytes, dict[str, Array]]:
    """The program's bytes, and the parameters that it reads."""
    writer = Writer(program.global_block().ops, parameters, hosts)
    desc = core.ProgramDesc(writer.desc.SerializeToString())
    desc._set_version()
    core.save_op_version_info(desc)
    return desc.serialize_to_string(), writer.used


class Writer:
    """An op is written when its result is first needed, so a constant that became an attribute
    leaves nothing behind."""

    def __init__(
        self, pir_ops: list[Any], parameters: Mapping[str, Array], hosts: Placeholders
    ) -> None:
        self.desc = empty_program()
        self.block = self.desc.blocks[0]
        self.parameters, self.hosts = parameters, hosts
        self.used: dict[str, Array] = {}
        self.names: dict[int, str] = {}
        own = [op for op in pir_ops if not hosts.holds(op)]
        fetches = [op for op in own if op.name() == "pd_op.fetch"]
        self.wanted = {op.operand_source(0).hash(): op.attrs()["name"] for op in fetches}
        for column, op in enumerate(op for op in own if op.name() == "pd_op.data"):
            name = self.names[op.result(0).hash()] = self.declare(op.attrs()["name"], op.result(0))
            self.block.vars[-1].need_check_feed = True
            add_end(self.desc, "feed", name, column)
        self.write_all(pir_ops)
        if not self.used:  # the predictor refuses a program with none
            self.stored("constant.w_0", np.zeros(1, np.float32))
        for column, op in enumerate(fetches):
            name, wanted = self.name(op.operand_source(0)), op.attrs()["name"]
            if name != wanted:
                self.add("assign", {"X": [name]}, [self.declare(wanted, op.operand_source(0))], {})
            add_end(self.desc, "fetch", wanted, column)

    def write_all(self, pir_ops: list[Any]) -> None:
        for op in pir_ops:
            if pir.short_name(op) not in _ON_DEMAND:
                self.write(op)
            elif op.name() == "pd_op.data" and (host := self.hosts.at(op)):
                call, operands, results = host
                names = splice(call, list(map(self.name, operands)), self.desc, self.block)
                declared = {var.name: var for var in self.block.vars}
                for value, name in zip(results, names, strict=True):
                    self.names[value.hash()] = name
                    set_type(declared[name], _type_of(value))

    def declare(self, name: str, like: Any, persistable: bool = False) -> str:
        block = self.desc.blocks[0] if persistable else self.block
        set_type(block.vars.add(name=name, persistable=persistable), _type_of(like))
        return name

    def temporary(self, like: Any) -> str:
        count = sum(len(block.vars) for block in self.desc.blocks)
        return self.declare(f"graphq_{count}.tmp_0", like)

    def stored(self, name: str, array: Array) -> str:
        self.used[name] = array
        return self.declare(name, array, persistable=True)

    def name(self, value: Any) -> str:
        if value.hash() not in self.names:
            op = value.get_defining_op()
            if op.name() == "builtin.parameter":
                name = op.attrs()["parameter_name"]
                self.names[value.hash()] = self.stored(name, self.parameters[name])
            elif op.name() == "pd_op.full_int_array":
                array = np.array(op.attrs()["value"], np.int64)
                self.names[value.hash()] = self.stored(f"integers.w_{len(self.used)}", array)
            else:
                self.write(op, demanded=True)
        return self.names[value.hash()]

    def int32(self, value: Any) -> str:
        name = self.temporary(np.empty(value.shape, np.int32))
        codes = {"in_dtype": pir.numpy_dtype(value.dtype), "out_dtype": np.dtype(np.int32)}
        self.add("cast", {"X": [self.name(value)]}, [name], codes)
        return name

    def write(self, op: Any, demanded: bool = False) -> None:
        kind = "multiclass_nms" if op.has_attr(FIRST_VERSION) else pir.short_name(op)
        if kind in BLOCK_WRITERS:
            BLOCK_WRITERS[kind](self, op)
            return
        if kind == "rnn":
            slots, results, names = rnn_slots(op, self.name, self.temporary)
            self.names |= names
            self.add(kind, slots, results, pir.attributes(op))
        if op.name() in ("pd_op.rnn", "builtin.split"):
            return
        if kind not in _FORMS:
            raise GraphqError(
                f"graphq cannot write Paddle's op {kind!r} in the legacy format; export to a "
                ".json file instead."
            )
        if not demanded and _is_folded(op):
            return
        form, values = _FORMS[kind], op.operands_source()
        attrs = {form.renamed.get(k, k): v for k, v in pir.attributes(op).items()} | {**form.fixed}
        if kind == "dequantize_linear" and _is_folded(values[0].get_defining_op()):
            values[0] = values[0].get_defining_op().operand_source(0)
        if kind == "add" and _is_folded(bias := values[1].get_defining_op()):
            values[1], attrs["axis"] = bias.operand_source(0), 1
        inputs: dict[str, list[str]] = {}
        for slot, value in zip(form.operands.split(), values, strict=False):
            if pir.is_given(value):
                self.operand(slot, value, inputs, attrs)
        result = op.result(0)
        if kind == "cast":
            attrs = {"in_dtype": pir.numpy_dtype(values[0].dtype), "out_dtype": attrs["dtype"]}
        wanted = self.wanted.get(result.hash())
        name = self.declare(wanted, result) if wanted else self.temporary(result)
        self.names[result.hash()] = name
        if kind == "shape64":
            narrow = self.temporary(np.empty(result.shape, np.int32))
            self.add("shape", inputs, [narrow], {})
            codes = {"in_dtype": np.dtype(np.int32), "out_dtype": np.dtype(np.int64)}
            self.add("cast", {"X": [narrow]}, [name], codes)
        elif kind == "batch_norm":
            self.add(form.type, inputs, [name, *inputs["Mean"], *inputs["Variance"]], attrs)
        else:
            others = {x.hash(): self.temporary(x) for x in op.results()[1 : form.results]}
            self.names |= others
            self.add(form.type, inputs, [name, *others.values()], attrs)

    def operand(
        self, slot: str, value: Any, inputs: dict[str, list[str]], attrs: dict[str, Any]
    ) -> None:
        attribute, _, name = slot.rpartition("=")
        source = value.get_defining_op()
        if attribute and source and source.name() in ("pd_op.full", "pd_op.full_int_array"):
            attrs[attribute] = source.attrs()["value"]
            return
        if not name:
            raise GraphqError(
                f"The legacy format needs a fixed {attribute}; export to a .json file instead."
            )
        parts = source.operands_source() if value.is_combine() else [value]
        is_size = bool(attribute and pir.numpy_dtype(value.dtype).kind == "i") or "Size" in name
        inputs[name.lstrip("*")] = [self.int32(x) if is_size else self.name(x) for x in parts]
        if is_size and attribute:
            unknown = [-1] * math.prod(value.shape)
            attrs |= {
                attribute: {"shape": [0], "k": -1}.get(attribute, unknown),
                "infer_flags": unknown,
            }

    def add(
        self, kind: str, inputs: _Slots, outputs: list[str] | _Slots, attrs: dict[str, Any]
    ) -> None:
        schema = _LEGACY_OPS[kind]
        if isinstance(outputs, list):
            outputs = {slot.name: [x] for slot, x in zip(schema.outputs, outputs, strict=False)}
        given = dict(outputs)
        for slot in schema.outputs:
            if slot.name not in given and (slot.intermediate or not slot.dispensable):
                given[slot.name] = [self.temporary(np.empty(0, np.float32))]
        op = self.block.ops.add(type=kind)
        for name, arguments in inputs.items():
            op.inputs.add(parameter=name, arguments=arguments)
        for name, arguments in given.items():
            op.outputs.add(parameter=name, arguments=arguments)
        for attribute in schema.attrs:
            if attrs.get(attribute.name) is not None:
                value = {_FIELDS[attribute.type]: _encoded(attribute.type, attrs[attribute.name])}
                op.attrs.add(name=attribute.name, type=attribute.type, **value)


_ON_DEMAND = {"data", "fetch", "parameter", "combine", "full", "full_int_array"}


def _type_of(like: Any) -> TensorType:
    dtype = like.dtype if isinstance(like, np.ndarray) else pir.numpy_dtype(like.dtype)
    return TensorType(dtype, tuple(like.shape))


def _is_folded(op: Any) -> bool:
    """The cast of an int8 weight, or the reshape of a bias, which legacy ops do without."""
    source = op.operand_source(0).get_defining_op() if op and op.num_operands() else None
    if source is None or source.name() != "builtin.parameter":  # a block's argument has no op
        return False
    old, new = op.operand_source(0).shape, op.result(0).shape
    is_bias = op.name() == "pd_op.reshape" and new[:2] == [1, *old] and len(old) == 1
    return op.name() == "pd_op.cast" or (is_bias and set(new[2:]) == {1})


def _encoded(kind: int, value: Any) -> Any:
    if isinstance(value, np.dtype):
        return CODES[value]
    if kind == proto.INTS:
        return [min(max(item, _INT32.min), _INT32.max) for item in value]
    return int(value) if kind in (proto.INT, proto.LONG) else value
