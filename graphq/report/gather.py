"""Putting a report together from a model's graph, its kernels and what quantization noted."""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

from graphq import frontend
from graphq.check.stand_ins import Shapes, stand_ins, usual_shapes
from graphq.check.work import weight_work
from graphq.errors import GraphqError, explains_no_memory
from graphq.ir import INT8, INT16, Encoding, Graph, Node, encoding_of, encodings, ops, reference
from graphq.ir.size import evaluate, resolve, symbol_name, symbols
from graphq.isolation import rehearsal
from graphq.lowering import KernelInfo, Program
from graphq.model import Compiled, FloatWrapper, compiled_of
from graphq.notes import LayerNote, Notes
from graphq.report.figures import Kernel, Layer
from graphq.report.text import counted
from graphq.report.views import Report

_TIMED_RUNS = 5
_TABLE_DTYPES = (INT8, INT16)
_PRODUCTS = (*ops.WEIGHT_OPS, ops.recurrent)
_CELLS = {"lstm": "lstm", "gru": "gru", "gru_reset_first": "gru", "tanh": "rnn", "relu": "rnn"}
_UNSHOWN = (ops.input_, ops.dequantize)


@explains_no_memory
def report(model: Any) -> Report:
    """What became of each layer of a quantized, fused or loaded model.

    The model is run a few times, on made-up inputs of the example's shapes, to time its kernels.
    """
    if isinstance(model, FloatWrapper):
        return describe((compiled := model._compiled).graph, compiled.notes)
    # A model has a wrapper for each part that was traced alone, and for each form of call.
    frontends = map(frontend.named, frontend.frameworks_of(model))
    members = {id(x): x for each in frontends for x in each.members(model)}
    wrappers = (
        x for x in {id(model): model, **members}.values() if not isinstance(x, FloatWrapper)
    )
    parts = [part for wrapper in wrappers if (part := compiled_of(wrapper))]
    if len(parts) == 1 and compiled_of(model):
        return _timed(parts[0])
    if parts:
        return _joined(list(map(_timed, parts)), _untraced(model, parts))
    raise GraphqError(
        f"Cannot report on a {type(model).__name__}: give what graphq.quantize, convert, fuse or "
        "load returned."
    )


def _timed(compiled: Compiled) -> Report:
    return describe(compiled.graph, compiled.notes, compiled.program)


def _untraced(model: Any, parts: Sequence[Compiled]) -> tuple[Layer, ...]:
    """The layers outside every part. Where their work is not noted, each weight counts once."""
    work: Counter[str] = Counter()
    for name, parameter in model.named_parameters():
        if parameter.ndim >= 2:
            work[name.rpartition(".")[0]] += math.prod(parameter.shape)
    notes = [note for part in parts if part.notes for note in part.notes.layers]
    noted = {note.name: note.multiply_adds for note in notes if note.multiply_adds is not None}
    return tuple(
        Layer(name, "untraced", "float", "it could not be traced", multiply_adds=noted.get(name, n))
        for name, n in work.items()
    )


def describe(graph: Graph, notes: Notes | None = None, program: Program | None = None) -> Report:
    notes = notes or Notes()
    shapes = notes.shapes or usual_shapes(graph)
    seconds = _times(program, shapes) if program and notes.shapes else {}
    kernels = program.kernels if program else ()
    kernel_of = {node: kernel for kernel in kernels for node in kernel.nodes}
    known, passes = _sizes(graph, shapes), _passes(program, shapes)
    waiting: dict[str, deque[LayerNote]] = defaultdict(deque)
    for note in notes.layers:
        waiting[note.name].append(note)
    layers, shown = [], set()
    for node in graph.nodes:
        if node.op in _PRODUCTS or (_is_lookup(node) and waiting[node.layer]):
            queue, kernel = waiting[node.layer], kernel_of.get(node)
            note = queue.popleft() if queue else LayerNote(node.layer, "")
            time = seconds.get(kernel) if kernel and kernel not in shown else None
            layer = _layer(node, note, kernel, time, known)
            work = layer.multiply_adds * passes.get(kernel, 1)
            layers += _rows(replace(layer, multiply_adds=work), note.merged)
            shown.add(kernel)
        elif node.op is ops.host and (work := _host_work(node, known)):
            name, why = node.attrs["call"].name, "it runs in its framework, as a host op"
            layers.append(Layer(node.layer, name, "float", why, multiply_adds=work))
    weights = {id(node.value): node.value.nbytes for node in graph.nodes if node.is_const}
    host_ops = tuple(node.attrs["call"].name for node in graph.nodes if node.op is ops.host)
    in_numpy = counted(
        name for name in (program.host_ops if program else ()) if name not in host_ops
    )
    slow = (f"These ops have no kernel, and run in NumPy: {in_numpy}.",) if in_numpy else ()
    return Report(
        layers=tuple(replace(x, multiply_adds=x.multiply_adds * notes.calls) for x in layers),
        other_kernels=tuple(
            _other_kernel(kernel, seconds.get(kernel)) for kernel in kernels if kernel not in shown
        ),
        host_ops=host_ops,
        rules=dict(notes.rules),
        messages=(*notes.messages, *slow),
        shapes=notes.shapes,
        sqnr_db=notes.sqnr_db,
        seconds=notes.calls * sum(seconds.values()) if seconds else None,
        weight_bytes=sum(weights.values()),
        _before=(notes.before,) if notes.before else (),
        _after=(graph,),
        worst_sqnr_db=notes.worst_sqnr_db,
        measured_on=notes.measured_on,
        speed=notes.speed,
    )


def _times(program: Program, shapes: Shapes) -> dict[KernelInfo, float]:
    """Empty if the model refuses made-up values, as a host op may."""
    try:
        arrays = stand_ins(program.graph, shapes)
        if any(node.op in (ops.host, ops.loop) for node in program.graph.nodes):
            with rehearsal():
                program(arrays)
        runs = [program.profile(arrays) for _ in range(_TIMED_RUNS)]
    except (GraphqError, MemoryError, ValueError):
        return {}
    return {
        timings[0].kernel: min(timing.seconds for timing in timings)
        for timings in zip(*runs, strict=True)
    }


def _passes(program: Program | None, shapes: Shapes) -> dict[KernelInfo | None, int]:
    """How often each kernel in a loop runs on a made-up input. One that does not counts once."""
    if program and any(node.op is ops.loop for node in program.graph.nodes):
        with contextlib.suppress(GraphqError, MemoryError, ValueError), rehearsal():
            counts = program.launches(stand_ins(program.graph, shapes))
            return {kernel: n for kernel, n in zip(program.kernels, counts, strict=True) if n}
    return {}


def _sizes(graph: Graph, shapes: Shapes) -> dict[str, int]:
    """The run-time sizes, those that host ops fix included."""
    known = {
        name: actual
        for node, shape in zip(graph.inputs, shapes, strict=True)
        for size, actual in zip(node.shape, shape, strict=True)
        if (name := symbol_name(size))
    }
    work = [ops.multiply_adds(node) for node in graph.nodes if node.op in _PRODUCTS]
    needed = set().union(*map(symbols, work))
    if not needed <= known.keys():
        given = dict(zip(graph.inputs, stand_ins(graph, shapes), strict=True))
        with contextlib.suppress(GraphqError), rehearsal():
            reference.values_of([n for n in graph.nodes if n.op is ops.item], given, known)
    return dict.fromkeys(needed, 1) | known


def _host_work(node: Node, known: dict[str, int]) -> int:
    """A host op's weights are its float constants of two axes or more."""

    def shapes(tensors: Iterable[Any]) -> list[tuple[int, ...]]:
        floats = [x.shape for x in tensors if x.dtype.kind == "f"]
        unknown = {name: 1 for shape in floats for size in shape for name in symbols(size)}
        return [resolve(shape, unknown | known) for shape in floats]

    inputs = shapes(x for x in node.inputs if not x.is_const)
    outputs = shapes(node.attrs["results"])
    weights = shapes(x for x in node.inputs if x.is_const and x.rank >= 2)
    # A lone constant with the input's own last axes is an operand of an elementwise op.
    if len(weights) == 1 and inputs[:1] == outputs[:1] and inputs:
        weights = [x for x in weights if x != inputs[0][-len(x) :] or len(set(x)) == 1]
    return weight_work(weights, inputs, outputs)


def _is_lookup(node: Node) -> bool:
    """A quantized table is read beside a column of scales, which is not a layer of its own."""
    if node.op is not ops.take or not node.inputs[0].is_const:
        return False
    table = node.inputs[0]
    is_float_table = table.dtype.kind == "f" and table.shape[1:] not in ((), (1,))
    return is_float_table or table.dtype in _TABLE_DTYPES


def _other_kernel(kernel: KernelInfo, seconds: float | None) -> Kernel:
    nodes = [node for node in kernel.nodes if not node.is_const and node.op not in _UNSHOWN]
    kinds = dict.fromkeys(node.op.name for node in nodes)
    layers = dict.fromkeys(node.layer for node in nodes if node.layer)
    return Kernel(kernel.name, tuple(kinds), tuple(layers), seconds)


def _fused(node: Node, kernel: KernelInfo | None) -> tuple[str, ...]:
    """The layers that rules folded into ``node``, then the ops in its kernel's epilogue."""
    after, names = {node}, list(node.origin.fused)
    for other in kernel.nodes if kernel else ():
        if not after.isdisjoint(other.inputs):
            after.add(other)
            names.append(other.op.name)
    return tuple(names)


def _layer(
    node: Node,
    note: LayerNote,
    kernel: KernelInfo | None,
    seconds: float | None,
    known: dict[str, int],
) -> Layer:
    reason, work = note.reason, 0
    activation_bits, weight_bits = _widths(node)
    if node.op is not ops.take:
        work = note.multiply_adds or max(evaluate(ops.multiply_adds(node), known), 0)
        if weight_bits and kernel and not kernel.int8:
            kind = _precision(activation_bits, weight_bits)
            reason = f"quantized, but no {kind} kernel takes this form of the op"
            activation_bits = weight_bits = None
    return Layer(
        name=node.layer,
        op="embedding"
        if node.op is ops.take
        else _CELLS.get(node.attrs.get("cell", ""), node.op.name),
        precision=_precision(activation_bits, weight_bits),
        reason=reason or ("quantized" if weight_bits else "not quantized"),
        scales=note.scales,
        fused=_fused(node, kernel),
        kernel=kernel.name if kernel else "",
        multiply_adds=work,
        seconds=seconds,
        alone_db=note.alone_db,
        accumulated_db=note.accumulated_db,
        clipped=note.clipped,
        histogram=note.histogram,
        activation_bits=activation_bits,
        weight_bits=weight_bits,
    )


def _widths(node: Node) -> tuple[int | None, int | None]:
    """The bits of a layer's input and of its weight. A table's input is only indices."""
    if node.op is ops.take:
        dtype = node.inputs[0].dtype
        return None, Encoding.of_dtype(dtype).bits if dtype in _TABLE_DTYPES else None
    if node.op is ops.recurrent:
        weight, bits = encoding_of(node.inputs[1]), node.attrs["state_bits"]
        return (bits, weight.bits) if weight and bits else (None, None)
    if found := encodings(node):
        return found[0].bits, found[1].bits
    return None, None


def _precision(
    activation_bits: int | None, weight_bits: int | None
) -> Literal["int8", "int16", "float"]:
    if weight_bits is None:
        return "float"
    return "int16" if 16 in (activation_bits, weight_bits) else "int8"


def _rows(layer: Layer, merged: tuple[str, ...]) -> list[Layer]:
    """Layers that a rule made into one op share its work and its time equally."""
    names = (layer.name, *merged)
    work, odd = divmod(layer.multiply_adds, len(names))
    return [
        replace(
            layer,
            name=name,
            fused=tuple(x for x in (layer.name, *layer.fused) if x != name),
            multiply_adds=work + (position < odd),
            seconds=layer.seconds and layer.seconds / len(names),
        )
        for position, name in enumerate(names)
    ]


def _joined(parts: Sequence[Report], untraced: tuple[Layer, ...]) -> Report:
    def every(field: str) -> tuple[Any, ...]:
        return tuple(item for part in parts for item in getattr(part, field))

    whole = max(parts, key=lambda part: part.sqnr_db is not None or part.speed is not None)
    return Report(
        layers=every("layers") + untraced,
        other_kernels=every("other_kernels"),
        host_ops=every("host_ops"),
        rules=dict(sum((Counter(part.rules) for part in parts), Counter[str]())),
        messages=tuple(dict.fromkeys(every("messages"))),
        shapes=(),
        sqnr_db=whole.sqnr_db if whole.measured_on else None,
        seconds=sum(part.seconds or 0 for part in parts) or None,
        weight_bytes=sum(part.weight_bytes for part in parts),
        _before=every("_before"),
        _after=every("_after"),
        worst_sqnr_db=whole.worst_sqnr_db,
        measured_on=whole.measured_on,
        speed=whole.speed,
    )
