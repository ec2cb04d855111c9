"""Small graphs, built without a framework, that between them use every op."""

import itertools

import numpy as np

from graphq.errors import GraphqError
from graphq.ir import FLOAT, INT32, INT64, OPS, Graph, Origin, TensorType, const, ops, symbol
from graphq.ir.flow import Pass, branch_results, loop_results
from graphq.ir.ops.nibbles import from_nibbles
from graphq.ir.size import resolve
from graphq.model import Compiled
from graphq.notes import Histogram, LayerNote, Notes
from graphq.plain import Plain
from graphq.signature import flat_signature

N, H, W, T = map(symbol, "nhwt")
SIZES = {"n": 2, "h": 9, "w": 11, "t": 5}


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, FLOAT)


def given(name, *shape, dtype=FLOAT):
    return ops.input_(name=name, type=TensorType(dtype, shape))


def inputs_for(graph, seed=0, **sizes):
    rng = np.random.default_rng(seed)
    shapes = [resolve(node.shape, {**SIZES, **sizes}) for node in graph.inputs]
    return [
        rng.standard_normal(shape, FLOAT) if node.dtype == FLOAT else rng.integers(0, 10, shape)
        for node, shape in zip(graph.inputs, shapes, strict=True)
    ]


def model_of(graph, notes=None):
    return Plain.of(Compiled(graph, flat_signature(graph), notes))


def rounded(x, scale=0.04, zero=120):
    zero = np.asarray(zero, np.uint8)
    return ops.dequantize(ops.quantize(x, np.float32(scale), zero), np.float32(scale), zero)


def weight(*shape, axis=0):
    values = floats(*shape) / np.sqrt(np.prod(shape[1:], dtype=FLOAT))
    others = tuple(i for i in range(len(shape)) if i != axis)
    scale = np.abs(values).max(others, keepdims=True) / 127
    return ops.dequantize(const(np.rint(values / scale).astype(np.int8)), scale, np.int8(0))


def conv(x, channels, window=3, stride=1, groups=1):
    return ops.conv(
        x,
        weight(channels, x.shape[1] // groups, window, window),
        floats(channels) / 4,
        stride=(stride, stride),
        padding=((window // 2, window // 2),) * 2,
        dilation=(1, 1),
        groups=groups,
    )


def linear(x, features):
    return ops.linear(x, weight(features, x.shape[-1]), floats(features) / 4)


def cnn():
    """Static per-tensor scales, as `QConfig.portable()` gives."""
    image = given("image", N, 3, H, W)
    x = rounded(ops.relu(conv(rounded(image), 8, stride=2).at(Origin("stem", ("bn",)))), 0.02, 0)
    y = rounded(ops.hardswish(conv(x, 8, groups=8).named("block.depthwise")))
    y = rounded(ops.relu(conv(y, 8, window=1).named("block.project") + x), 0.03, 0)
    pooled = ops.reshaped(ops.mean(y, axes=(2, 3)), (N, 8))
    return Graph((image,), (linear(rounded(pooled), 4).named("head"),), output_names=("logits",))


def transformer(per_row=True):
    ids, mask = given("ids", N, T, dtype=INT64), given("mask", N, T, dtype=INT64)
    table = np.rint(floats(10, 8) * 30).astype(np.int8)
    scales = np.abs(floats(10, 1)) / 30
    x = ops.dequantize(ops.take(table, ids, axis=0), ops.take(scales, ids, axis=0), np.int8(0))
    y = ops.layer_norm(x, floats(8), floats(8, seed=1), eps=1e-5)
    if per_row:
        scale = ops.row_scale(y)
        y = ops.dequantize(ops.quantize(y, scale, np.uint8(128)), scale, np.uint8(128))
    y = linear(y if per_row else rounded(y), 8).named("attention.qkv")
    heads = ops.transpose(ops.reshaped(y, (N, T, 2, 4)), axes=(0, 2, 1, 3))
    bias = ops.where(ops.equal(mask, 0), np.float32(-np.inf), np.float32(0))
    y = ops.attention(heads, heads, heads, ops.reshaped(bias, (N, 1, 1, T)), scale=0.5)
    x = x + ops.reshaped(ops.transpose(y, axes=(0, 2, 1, 3)), (N, T, 8))
    return Graph((ids, mask), (ops.gelu(linear(rounded(x), 6).named("mlp")), x))


def sixteen_bits():
    """Words for the data, the weights or both, with static scales and with one for each row."""

    def words(x, scale):
        return ops.dequantize(ops.quantize(x, scale, np.uint16(32768)), scale, np.uint16(32768))

    x = given("x", N, 4, H, W)
    y = ops.transpose(conv(words(x, np.float32(2e-4)), 8), axes=(0, 2, 3, 1))
    levels = np.rint(floats(3, 8) * 8000).clip(-32767, 32767).astype(np.int16)
    wide = ops.dequantize(const(levels), np.float32(5e-5), np.int16(0))
    data = words(y, ops.row_scale(y, bits=16)), rounded(ops.floor(y), 0.25)
    return Graph((x,), tuple(ops.linear(each, wide, floats(3)) for each in data))


def four_bits():
    """Two groups of inputs, of which the second is short, with multipliers of either sign."""
    x, multipliers = given("x", N, 40), np.int8([[3, -15], [-1, 7], [15, 2]])
    levels = np.rint(floats(3, 40) * 3).clip(-8, 7).astype(np.int8)
    weight = from_nibbles(levels * multipliers.repeat(32, 1)[:, :40], multipliers)
    weight = ops.dequantize(weight, np.float32(0.004), np.int8(0))
    return Graph((x,), (ops.linear(rounded(x), weight, floats(3)),))


def left_padded_attention():
    """Padding at the lowest float under a causal -inf, and a query that sees no key."""
    x, mask = given("x", N, 2, T, 4), given("mask", T, T)
    values = np.triu(np.full((6, 6), -np.inf, FLOAT), 1)
    values[:, :3] += np.finfo(FLOAT).min
    values[4] = -np.inf
    graph = Graph((x, mask), (ops.attention(x, x, x, mask, scale=0.5),))
    return graph, [floats(2, 2, 6, 4), values]


def integer_ops(dtype):
    """A graph and its inputs, which overflow a byte."""
    x = given("x", N, 4, H, W, dtype=dtype)
    y = ops.take(x, np.int64([1, 2, 3, 0]), axis=1)
    window = {"window": (3, 2), "stride": (2, 2), "padding": ((1, 1), (0, 1)), "dilation": (1, 2)}
    results = [x + y, x - y, x * y, ops.where(ops.less(x, y), x, y)]
    results += [ops.max_pool(x, **window, ceil_mode=ceil) for ceil in (False, True)]
    results += [ops.cast(x, dtype=np.dtype(np.uint8))]
    if dtype.kind == "i":
        results += [ops.reduce_sum(x, axes=(2,)), ops.cumsum(x, axis=3)]
    values = np.random.default_rng(0).integers(-300, 300, (2, 4, 8, 9)).astype(dtype)
    return Graph((x,), tuple(results)), [values]


def recurrent(x, cell, direction="forward", units=3, projected=None):
    """On (batch, channels, time, width), from a state that the data gives, at uneven lengths."""
    count, width = 1 + (direction == "both"), projected or units
    steps = ops.permuted(ops.reshaped(ops.mean(x, axes=(3,)), x.shape[:3]), (2, 0, 1))
    rows = count * ops.recurrence.GATES[cell] * units
    held = floats(count, 1, width + units * (cell == "lstm"))
    state = ops.mean(steps, axes=(0, 2)) + held
    lengths = ops.minimum(ops.arange(count=N) * 7, H)
    projection = [floats(count * width, units) / 2] if projected else []
    operands = linear(steps, rows), floats(rows, width) / 2, floats(rows), state, lengths
    return ops.recurrent(*operands, *projection, cell=cell, direction=direction)


def _takes_floats(op, count):
    """Whether it is elementwise on so many operands, and needs no attribute."""
    try:
        return op.elementwise and op(*[given("x", 2)] * count) is not None
    except GraphqError:
        return False


def fresh_sizes():
    return (symbol(f"found{count}") for count in itertools.count())


def looped(x):
    """A pass for each three lines of ``x``, with the last result and all of them."""

    def body(state):
        count, y = state[0] + 3, ops.tanh(state[1] / 2 + x)
        return Pass(ops.less(count, H), [count, y], [y])

    _, last, every = loop_results(const(True), [const(0), x], body, 0, fresh_sizes())
    return last + ops.reshaped(ops.reduce_sum(every, axes=(0,)), x.shape)


def selections(x):
    corners = ops.reshaped(ops.transpose(x, axes=(0, 2, 3, 1)), (N, H * W, 4))
    boxes = corners + np.float32([0, 0, 3, 3])
    listed, scores = ops.reshaped(boxes, (N * H * W, 4)), ops.reshaped(x, (N, 4, H * W))
    images = ops.floor_div(N * H * W - 1 - ops.arange(count=N * H * W), H * W)
    found, flat = symbol("found"), ops.reshaped(x, (-1,))
    results = [
        TensorType(FLOAT, (found, 6)),
        TensorType(INT32, (found, 1)),
        TensorType(INT32, (N,)),
    ]
    limits = {"least_score": 0.5, "most_tried": 20, "most_kept": 15, "background": 0}
    rule = {"threshold": 0.4, "measure": "checked", "marks_none": False}
    grid = ops.sliced(ops.transpose(x, axes=(0, 2, 3, 1)), 3, 0, 2)
    bins = {"size": (2, 3), "scale": 1.5, "samples": 0, "aligned": False}
    return {
        "argsort": ops.argsort(x, axis=2, descending=True, count=H),
        "top three": ops.sorted_along(x, 3, False, 3)[0],
        "nonzero": ops.take(flat, ops.true_positions(ops.less(1, flat), found), axis=0),
        "nms": ops.cast(ops.nms(listed, threshold=0.4), dtype=FLOAT),
        "multiclass_nms": ops.items(
            ops.multiclass_nms(boxes, scores, **limits, **rule, results=results)
        )[0],
        "roi_align": ops.roi_align(x, ops.absolute(listed), images, **bins),
        "grid_sample": ops.grid_sample(x, grid, mode="linear", padding="zeros", align_corners=True),
    }


def branched(x):
    yes, no = (ops.captured(x, depth=0, body=body) for body in range(2))
    is_tall = ops.less(ops.size(value=W), H)
    return branch_results(is_tall, [ops.softmax(yes, axis=1)], [no * 2], 0, fresh_sizes())[0]


def _cases():
    x = given("x", N, 4, H, W)
    positive, whole = ops.absolute(x) + 0.5, ops.cast(x * 4, dtype=INT64)
    low, high = ops.less(x, 0.5), ops.less_equal(-0.5, x)
    four, row = floats(4), ops.transpose(x, axes=(0, 2, 3, 1))
    window = {"window": (3, 2), "stride": (2, 2), "padding": ((1, 1), (0, 1))}
    scales = np.float32([0.02, 0.03, 0.04, 0.05]).reshape(4, 1, 1)
    cases = {name: op(x) for name, op in OPS.items() if _takes_floats(op, 1)}
    cases |= {name: op(x, positive) for name, op in OPS.items() if _takes_floats(op, 2)}
    cases |= {name: OPS[name](positive) for name in ("sqrt", "rsqrt", "log", "log1p")}
    cases |= {name: OPS[name](positive, base=2) for name in ("exponential", "logarithm")}
    for name in ("reduce_sum", "reduce_max", "reduce_min", "mean"):
        cases[name] = OPS[name](x, axes=(1, 3))
    for name in ("softmax", "log_softmax", "argmax", "cumsum"):
        cases[name] = OPS[name](x, axis=2)
    for mode in ("constant", "reflect", "replicate", "circular"):
        padding = ((0, 0), (0, 0), (1, 2), (W % 2, 3))
        cases[f"pad {mode}"] = ops.pad(x, padding=padding, mode=mode, value=0.5)
    for mode in ("nearest", "linear", "cubic"):
        for rule in ("asymmetric", "half_pixel", "half_pixel_or_first", "align_corners"):
            resized = ops.resize(x, size=(2 * H, W // 2 + 2), mode=mode, coordinates=rule)
            cases[f"resize {mode} {rule}"] = resized
    for ceil in (False, True):
        cases[f"max_pool {ceil}"] = ops.max_pool(x, **window, dilation=(1, 2), ceil_mode=ceil)
        for count in (False, True):
            pooled = ops.avg_pool(x, **window, ceil_mode=ceil, count_padding=count)
            cases[f"avg_pool {ceil} {count}"] = pooled
    same = ((H % 2, 1), (W % 2, 1))
    uneven = {"window": (3, 3), "stride": (2, 2), "padding": same}
    count = ops.reshaped(ops.reduce_max(ops.argmax(x, axis=2), axes=(0, 1, 3)), ()) + 1
    counted = ops.count_to(count, most=H, results=[TensorType(INT64, (symbol("counted"),))])
    cases["count_to"] = ops.take(x, *ops.items(counted), axis=2) * symbol("counted")
    table, bounds = ops.reshaped(x, (-1, W)), np.int64([1, 4, 4, 9])
    cases |= {f"recurrent {cell}": recurrent(x, cell, "both") for cell in ("gru", "relu")}
    steps = {"stride": (2, 1), "dilation": (1, 2), "groups": 2}
    cases |= {
        "clip": ops.clip(x, high=0.5),
        "prelu": ops.prelu(x, scales),
        "power": x**3 + positive**-1.5,
        "floor_div": ops.floor_div(whole, 3),
        "logic": ops.logical_or(ops.logical_and(low, high), ops.logical_not(high)),
        "where": ops.where(ops.equal(whole, 1), x, positive),
        "where on booleans": ops.where(low, high, ops.equal(low, high)),
        "size": x * (H * W // 3) + ops.cast(ops.arange(count=W), dtype=FLOAT),
        "reshape": ops.reshaped(x, (N, 2, -1)),
        "expand": ops.expand(ops.mean(x, axes=(2,)), shape=(3, N, 4, H // 2, W)),
        "slice": ops.sliced(ops.sliced(x, 3, 1, -1, 2), 2, None, 7),
        "concat": ops.concat(x, positive, x, axis=3),
        "take": ops.take(x, np.int64([[3, 0], [1, 1]]), axis=1),
        "batch_norm": ops.batch_norm(x, four, -four),
        "group_norm": ops.group_norm(x, four, -four, groups=2, eps=1e-5),
        "layer_norm": ops.layer_norm(row, four, -four, eps=1e-5),
        "rms_norm": ops.rms_norm(row, four, eps=1e-6),
        "adaptive_avg_pool": ops.adaptive_avg_pool(x, size=(3, 4)),
        "adaptive_max_pool": ops.adaptive_max_pool(x, size=(1, 4)),
        "resize by factors": ops.resize(x, size=(3 * H // 2, 2 * W), factors=(1.5, 2.0)),
        "resize twice as large": ops.resize(x, size=(2 * H, 2 * W)),
        "conv": ops.conv(x, floats(6, 2, 3, 2), floats(6), padding=same, **steps),
        "conv_transpose": ops.conv_transpose(
            x,
            floats(4, 3, 3, 2),
            floats(6),
            padding=((1, 0), (0, 1)),
            output_padding=(1, 0),
            **steps,
        ),
        "conv_transpose padded past its stride": ops.conv_transpose(
            x,
            floats(4, 3, 3, 2),
            floats(3),
            stride=(1, 2),
            padding=((1, 1), (0, 0)),
            output_padding=(2, 3),
            dilation=(3, 4),
        ),
        "quantize": rounded(ops.floor(x), 0.25),
        "max_pool padded at run time": ops.max_pool(x, **uneven, dilation=(1, 1), ceil_mode=True),
        "avg_pool padded at run time": ops.avg_pool(x, **uneven, count_padding=False),
        "conv_transpose cut at run time": ops.conv_transpose(
            x, floats(4, 3, 3, 2), floats(6), padding=same, output_padding=(0, 0), **steps
        ),
        "unit axes": ops.reshaped(ops.mean(x, axes=(1,)), (1, N, H, 1, W)),
        "linear": ops.linear(row, floats(3, 4), floats(3)),
        "matmul": ops.matmul(x, ops.transpose(positive, axes=(0, 1, 3, 2))),
        "recurrent": recurrent(x, "lstm", "both", projected=2),
        "reduce_segments": ops.reduce_segments(table, bounds, reduction="sum"),
        "segments' largest": ops.relu(ops.reduce_segments(table, bounds, reduction="max")),
        **selections(x),
        "loop": looped(x),
        "branch": branched(x),
        "causal attention": ops.attention(row, row, row, scale=0.5, causal=True),
        "per-channel scales": conv(rounded(x, scales, scales * 3000), 4, groups=4),
    }
    return {name: Graph((x,), (node,)) for name, node in cases.items()}


CASES = {**_cases(), "cnn": cnn(), "transformer": transformer(), "four_bits": four_bits()}

_HISTOGRAM = Histogram((-4.0, 4.0), (1, 20, 300, 25, 0, 2), (-3.0, 3.5))
_RANGE = np.float32([[-6] * 8, [6] * 7 + [3]])
NOTES = Notes(
    layers=(
        LayerNote("stem", "by default", "per tensor", 41.5, 41.5, 0.002, _HISTOGRAM, _RANGE),
        LayerNote("block.depthwise", "by default", "per tensor", 22.25, 22.0, 0.0, None, _RANGE),
        LayerNote("block.project", "by default", "per tensor", 38.0, 21.0, 0.0, None, _RANGE),
        LayerNote("head", "by default", "per tensor", float("inf"), 30.0, 0.0, _HISTOGRAM),
    ),
    rules={"fold_batch_norm": 1},
    shapes=((2, 3, 9, 11),),
    sqnr_db=30.0,
    messages=("One example was seen.",),
)
