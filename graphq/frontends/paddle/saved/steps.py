"""A legacy program as a list of steps, each of which reads and writes only plain tensors.

Most steps are one op. Ops that pass one another something else, such as a tensor array or the
offsets of sequences (LoD), are one step together.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from paddle.base import framework
from paddle.base.proto import framework_pb2 as proto

from graphq.errors import GraphqError

SCHEMAS = framework.OpProtoHolder.instance().op_proto_map
"""The inputs, outputs and attributes of each legacy op that this Paddle has."""

# At inference, these keep the values that they were saved with.
_STATE = {"MeanOut", "VarianceOut", "OutState", "OutAccum", "OutScales"}
_TRAINED_SCALES = ("moving_average_abs_max", "range_abs_max", "quantize_linear")
_CONTROL = ("while", "conditional_block", "conditional_block_infer")
_MAKE_LOD = {
    *("beam_search", "beam_search_decode", "collect_fpn_proposals", "ctc_align", "im2sequence"),
    *("distribute_fpn_proposals", "generate_proposals", "generate_proposals_v2", "lod_reset"),
    *("matrix_nms", "multiclass_nms", "multiclass_nms3"),
}
_READ_LOD = {
    *("add_position_encoding", "attention_lstm", "beam_search", "beam_search_decode", "box_clip"),
    *("bipartite_match", "chunk_eval", "collect_fpn_proposals", "crf_decoding", "ctc_align", "cvm"),
    *("distribute_fpn_proposals", "edit_distance", "fused_embedding_fc_lstm", "fused_seqpool_cvm"),
    *("fusion_gru", "fusion_lstm", "fusion_seqconv_eltadd_relu", "fusion_seqpool_concat", "gru"),
    *("fusion_seqpool_cvm_concat", "hash", "lod_reset", "lstm", "match_matrix_tensor", "multi_gru"),
    *("multiclass_nms", "multiclass_nms3", "psroi_pool", "pyramid_hash", "roi_align", "roi_pool"),
    *("row_conv", "sequence_conv", "sequence_expand", "sequence_pool", "sequence_softmax"),
    "warpctc",
}
_INSTEAD_OF_LOD = {"RoisNum", "MultiLevelRoIsNum", "Length", "InputLength", "LogitsLength"}


@dataclass(frozen=True, eq=False)
class Step:
    """``results`` are those of the variables that it writes that are read later."""

    ops: Sequence[Any]
    operands: Sequence[str]
    results: Sequence[str]


def arguments(slots: Any) -> list[str]:
    return [name for slot in slots for name in slot.arguments]


def inner_blocks(program: Any, op: Any) -> list[Any]:
    return [program.blocks[attr.block_idx] for attr in op.attrs if attr.type == proto.BLOCK]


def nested_blocks(program: Any, op: Any) -> Iterator[Any]:
    for block in inner_blocks(program, op):
        yield block
        for inner in block.ops:
            yield from nested_blocks(program, inner)


def variables(program: Any) -> dict[str, Any]:
    """Those of the first block, and the parameters of any."""
    stored = {var.name: var for block in program.blocks for var in block.vars if var.persistable}
    return stored | {var.name: var for var in program.blocks[0].vars}


def is_tensor(var: Any) -> bool:
    return bool(var.type.type == proto.VarType.DENSE_TENSOR)


def ends(program: Any, kind: str) -> list[str]:
    """The variables that the program's ``feed`` ops fill, or that its ``fetch`` ops read."""
    chosen = [op for op in program.blocks[0].ops if op.type == kind]
    chosen.sort(key=lambda op: sum(attr.i for attr in op.attrs if attr.name == "col"))
    return [arguments(op.outputs if kind == "feed" else op.inputs)[0] for op in chosen]


def reads(program: Any, op: Any) -> list[str]:
    """A block may not run, so what it writes counts as read too."""
    names = arguments(op.inputs)
    names += [name for a in op.attrs for name in (a.var_name, *a.vars_name) if name]
    for block in inner_blocks(program, op):
        own = {var.name for var in block.vars if not var.persistable}
        names += [n for inner in block.ops for n in reads(program, inner) if n not in own]
    return list(dict.fromkeys([*names, *(writes(program, op) if op.type in _CONTROL else ())]))


def writes(program: Any, op: Any) -> list[str]:
    kept = _STATE | {"OutScale"} if op.type.endswith(_TRAINED_SCALES) else _STATE
    names = arguments(slot for slot in op.outputs if slot.parameter not in kept)
    for block in inner_blocks(program, op):
        own = {var.name for var in block.vars if not var.persistable}
        names += [n for inner in block.ops for n in writes(program, inner) if n not in own]
    return list(dict.fromkeys(names))


def steps_of(program: Any) -> list[Step]:
    """Without those that no output needs."""
    declared, ops = variables(program), _needed(program)
    tensors = {name for name, var in declared.items() if is_tensor(var)}
    known = {name for name in tensors if declared[name].persistable} | {*ends(program, "feed")}
    groups = _groups(program, ops, _opaque(program, ops, tensors, known))
    wanted, results = set(ends(program, "fetch")), []
    for group in reversed(groups):
        written = dict.fromkeys(name for op in group for name in writes(program, op))
        results.append([name for name in written if name in wanted and name in tensors])
        wanted = (wanted - written.keys()) | set(_outer_reads(program, group))
    steps = []
    for group, made in zip(groups, reversed(results), strict=True):
        steps.append(Step(group, [n for n in _outer_reads(program, group) if n in known], made))
        known.update(made)
    return [step for step in steps if step.results]


def _needed(program: Any) -> list[Any]:
    wanted, kept = set(ends(program, "fetch")), []
    for op in reversed(program.blocks[0].ops):
        if op.type not in ("feed", "fetch") and wanted.intersection(writes(program, op)):
            wanted.update(reads(program, op))
            kept.append(op)
    return kept[::-1]


def _outer_reads(program: Any, group: Sequence[Any]) -> list[str]:
    found: dict[str, None] = {}
    written: set[str] = set()
    for op in group:
        found |= dict.fromkeys(name for name in reads(program, op) if name not in written)
        written.update(writes(program, op))
    return list(found)


def _opaque(program: Any, ops: Sequence[Any], tensors: set[str], given: set[str]) -> set[str]:
    """The variables that cannot leave Paddle. A branch that is not taken leaves its own unset."""
    found, known = _with_needed_lod(program, ops), set(given)
    for op in ops:
        unset = set(writes(program, op)) - known if op.type in (*_CONTROL, "select_output") else ()
        found |= {*unset, *({*reads(program, op), *writes(program, op)} - tensors)}
        known.update(writes(program, op))
    return found


def _with_needed_lod(program: Any, ops: Sequence[Any]) -> set[str]:
    """The variables through which sequence offsets reach an op that reads them."""
    declared = variables(program)
    fed = [name for name in ends(program, "feed") if _lod_level(declared[name])]
    paths: dict[str, set[str]] = {name: {name} for name in fed}
    needed: set[str] = set()
    for op in ops:
        members = [op, *(inner for block in nested_blocks(program, op) for inner in block.ops)]
        behind = set().union(*(paths.get(name, ()) for name in reads(program, op)))
        if reader := next(filter(_reads_lod, members), None):
            needed |= behind
            if sequences := [name for name in fed if name in behind]:
                raise GraphqError(
                    f"Its input {sequences[0]!r} is a LoD tensor, whose sequence offsets the op "
                    f"{reader.type} reads, and graphq takes only plain tensors; save the model "
                    "with padded inputs and their lengths."
                )
        if behind or any(member.type in _MAKE_LOD for member in members):
            paths |= {name: {name, *behind} for name in writes(program, op)}
    return needed


def _lod_level(var: Any) -> int:
    return int(var.type.dense_tensor.legacy_lod_level)


def _reads_lod(op: Any) -> bool:
    given = {slot.parameter for slot in op.inputs if slot.arguments}
    return op.type in _READ_LOD and not given & _INSTEAD_OF_LOD


def _groups(program: Any, ops: Sequence[Any], opaque: set[str]) -> list[list[Any]]:
    """A group stands where its last op did, and takes in the ops between that depend on it."""
    touched = [(set(reads(program, op)), set(writes(program, op))) for op in ops]
    last: Mapping[str, int] = {
        name: index for index, (a, b) in enumerate(touched) for name in (a | b) & opaque
    }
    groups: list[list[Any]] = []
    group: list[Any] = []
    read: set[str] = set()
    written: set[str] = set()
    for index, (op, (a, b)) in enumerate(zip(ops, touched, strict=True)):
        if not (a | b) & (opaque | written) and not b & read:
            groups.append([op])
            continue
        group, read, written = [*group, op], read | a, written | b
        if all(last[name] <= index for name in (read | written) & opaque):
            groups.append(group)
            group, read, written = [], set(), set()
    return groups
