"""How to draw each of Paddle's ops, by its legacy name, into a ``Drawing``.

An op that jumps, such as ``floor``, reads the program's input, whose bits are the same for all.
"""

from functools import partial

import numpy as np

BOOL, INT32, INT64, FLOAT = 0, 2, 3, 5
DRAWS = {}
LEGACY_ONLY = {"dequantize_linear", "multiclass_nms"}
"""In PIR, stock Paddle computes something else or nothing."""


def draws(kinds):
    def register(function):
        DRAWS.update({kind: partial(function, kind=kind) for kind in kinds.split()})
        return function

    return register


def cast(d, x, dtype):
    return d.op("cast", X=x, in_dtype=FLOAT, out_dtype=dtype, exact=True)


def positive(d):
    return d.op("scale", X=d.op("abs", X=d.picture()), bias=0.5, exact=True)


def whole(d, dtype=INT64):
    return cast(d, d.op("scale", X=d.x, scale=3.0, exact=True), dtype)


def flags(d):
    return d.op("less_than", X=d.x, Y=d.weight(4, 1, 1))


def reshaped(d, x, *shape):
    return d.op("reshape2", X=x, shape=list(shape), exact=True)


def of_rank(d, rank):
    """With the batch and the four channels first."""
    x = d.picture()
    return x if rank == 4 else reshaped(d, x, *{3: (0, 0, -1), 5: (0, 0, 2, -1, 2)}[rank])


def rows(d, width=4):
    return reshaped(d, d.picture(), -1, width)


def laid_out(d, x, key="data_format"):
    """``x`` with its channels first or last, and the attribute that says so."""
    rank = len(x.shape)
    axes = "DHW" if rank == 5 and (key == "data_format" or d.flag()) else "HW"
    if d.pick(True, True, False):
        return x, {key: f"NC{axes}"}
    return d.op("transpose2", X=x, axis=[0, *range(2, rank), 1], exact=True), {key: f"N{axes}C"}


def numbers(d, values, attribute, tensor=None, tensors=None):
    """As an attribute, in one tensor, or as a list of scalars and tensors of one element."""
    form = d.pick(attribute, attribute, tensor or attribute, tensors or attribute)
    if form == attribute:
        return {attribute: values}
    if form == tensor:
        return {form: d.stored(np.int32(values)), attribute: values}
    parts = [{"shape": d.pick([], [1]), "value": float(n), "dtype": INT32} for n in values]
    return {form: [d.op("fill_constant", exact=True, **x) for x in parts], attribute: values}


def axis(d, rank=4):
    return d.ints(-rank, rank - 1)


_PLAIN = """
    abs assign cos erf exp expm1 hard_swish logsigmoid mean relu relu6 shape shape64 share_data
    sigmoid silu sin size softsign square swish tanh tanh_shrink
"""
_SMOOTH = {
    **{kind: {} for kind in _PLAIN.split()},
    "brelu": {"t_min": [-1.0, 0.5], "t_max": [1.0, 2.0]},
    "celu": {"alpha": [0.5, 2.0]},
    "clip": {"min": [-1.0, 0.0], "max": [0.5, 6.0]},
    "dropout": {"dropout_prob": [0.2], "dropout_implementation": ["upscale_in_train", None]},
    "elu": {"alpha": [0.5, 2.0]},
    "gelu": {"approximate": [False, True]},
    "hard_sigmoid": {"slope": [0.1666667, 0.3], "offset": [0.5, 0.2]},
    "leaky_relu": {"alpha": [0.1, 1.5, -0.2]},
    "log_softmax": {"axis": [-1, 1, 2]},
    "memcpy": {"dst_place_type": [0]},
    "mish": {"threshold": [20.0]},
    "selu": {"scale": [1.05, 2.0], "alpha": [1.67, 0.5]},
    "softmax": {"axis": [-1, 0, 1]},
    "softplus": {"beta": [1.0, 2.0], "threshold": [20.0, 30.0]},
    "softshrink": {"lambda": [0.2, 1.0]},
    "cumsum": {"axis": [-1, 1], "flatten": [False, False, True]},
    "flip": {"axis": [[1], [-1, 2]]},
    "fill_any_like": {"value": [2.0], "dtype": [-1, INT64, FLOAT]},
    "fill_any": {"value": [1.5]},
    "shuffle_channel": {"group": [2, 4]},
    "flatten2": {"axis": [0, 1, 2, 3]},
    "flatten_contiguous_range": {"start_axis": [0, 1, -3], "stop_axis": [1, 2, -1]},
    "p_norm": {"porder": [1.0, 2.0], "axis": [1, -1], "keepdim": [False, True]},
    "repeat_interleave": {"Repeats": [2, 3], "dim": [1, -1]},
    "transpose": {"axis": [[0, 2, 3, 1]]},
    "transpose2": {"axis": [[0, 1, 3, 2], [3, 1, 0, 2]]},
}
_JUMPING = {
    **{kind: {} for kind in ("ceil", "floor", "round", "sign")},
    "cast": {"in_dtype": [FLOAT], "out_dtype": [BOOL, INT32, INT64]},
    "hard_shrink": {"threshold": [0.3, 1.0]},
    **{
        kind: {"axis": [-1, 1], "keepdims": [False, True], "dtype": [INT32, INT64]}
        for kind in ("arg_max", "arg_min")
    },
}


@draws(" ".join([*_SMOOTH, *_JUMPING]))
def _unary(d, kind):
    settings = {name: d.pick(*choices) for name, choices in {**_SMOOTH, **_JUMPING}[kind].items()}
    slot = {"shape": "Input", "shape64": "input", "size": "Input"}.get(kind, "X")
    x = d.x if kind in _JUMPING else d.picture()
    if kind == "fill_any":  # it works in place
        x = d.op("sin", X=x)
    if kind == "dropout":
        settings |= {"is_test": True, "exact": True}
    return d.op(kind, **{slot: x}, **settings)


@draws("tril triu")
def _triangle(d, kind):
    return d.op(
        "tril_triu", X=d.picture(), diagonal=d.ints(-1, 2), lower=kind == "tril", exact=True
    )


@draws("log log10 log1p log2 reciprocal rsqrt sqrt")
def _of_positive(d, kind):
    return d.op(kind, X=positive(d))


@draws("scale")
def _scale(d, kind):
    factor = d.pick(None, d.weight(1))
    x, bias = d.pick((d.picture(), 0.5), (whole(d), 2.0))
    factor = factor if x.values[0].dtype == np.float32 else None
    return d.op(kind, X=x, ScaleTensor=factor, scale=2.0, bias=bias, bias_after_scale=d.flag())


@draws("pow pow_by_tensor")
def _pow(d, kind):
    exponent = None if kind == "pow" else d.stored(np.float32([1.5]))
    return d.op("pow", X=positive(d), FactorTensor=exponent, factor=d.pick(2.0, -1.0, 0.3))


DRAWS["elementwise_pow"] = lambda d: d.op("elementwise_pow", X=positive(d), Y=d.weight(1))
DRAWS["sum"] = lambda d: d.op("sum", X=[d.x, d.op("sin", X=d.x), d.x])


@draws("elementwise_add elementwise_sub elementwise_mul elementwise_max elementwise_min")
@draws("elementwise_div less_than less_equal greater_than greater_equal")
def _binary(d, kind):
    x = d.picture() if kind.startswith("elementwise") else d.x
    shape, start = d.pick(([4], 1), ([4, 1, 1], -1), ([1], -1), ([], -1), ([1, 4], 0), (None, -1))
    y = d.op("cos", X=x) if shape is None else d.stored(d.floats(*shape))
    if kind == "elementwise_div":
        x, y = (d.op("exp", X=d.op("tanh", X=operand)) for operand in (x, y))
    x, y = d.pick((x, y), (y, x))
    return d.op(kind, X=x, Y=y, axis=start, exact=start >= 0)


@draws("elementwise_floordiv elementwise_mod equal not_equal")
def _of_integers(d, kind):
    dtype, code = d.pick((np.int32, INT32), (np.int64, INT64))
    return d.op(kind, X=whole(d, code), Y=d.stored(np.array([2, -3, 1, 5], dtype)[:, None, None]))


@draws("logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_not")
def _logical(d, kind):
    return d.op(kind, X=flags(d), **({} if "not" in kind else {"Y": flags(d)}))


DRAWS["where"] = lambda d: d.op("where", Condition=flags(d), X=d.x, Y=d.op("cos", X=d.x))
DRAWS["masked_fill"] = lambda d: d.op("masked_fill", x=d.x, mask=flags(d), value=d.weight(1))


@draws("reduce_sum reduce_mean reduce_max reduce_min reduce_amax reduce_amin reduce_any reduce_all")
def _reduction(d, kind):
    x = flags(d) if kind.endswith(("any", "all")) else d.picture()
    axes = d.pick([1], [-1], [2, 3], [0, -2])
    # With this set, Paddle leaves most of an amax or an amin unwritten.
    everything = d.pick(False, False, "_am" not in kind)
    return d.op(kind, X=x, dim=axes, keep_dim=d.flag(), reduce_all=everything)


@draws("prelu")
def _prelu(d, kind):
    mode, (x, layout) = d.pick("all", "channel"), laid_out(d, d.picture())
    return d.op(
        kind, X=x, Alpha=d.weight(1 if mode == "all" else 4), mode=mode, exact=True, **layout
    )


def _window(d, rank):
    return {
        "strides": d.ints(1, 2, rank),
        "paddings": d.ints(0, 1, d.pick(rank, 2 * rank)),
        "padding_algorithm": d.pick("EXPLICIT", "EXPLICIT", "SAME", "VALID"),
    }


@draws("conv2d depthwise_conv2d conv3d conv2d_transpose depthwise_conv2d_transpose")
@draws("conv3d_transpose")
def _conv(d, kind):
    rank = 3 if "3d" in kind else 2
    x, layout = laid_out(d, of_rank(d, rank + 2))
    if "transpose" in kind:
        layout["data_format"] = layout["data_format"].replace("D", "")
    groups = 4 if "depthwise" in kind else d.pick(1, 2)
    weight = d.weight(4, 4 // groups, *d.ints(1, 5 - rank, rank))
    settings = {"groups": groups, "dilations": [1] * (rank - 1) + [d.pick(1, 1, 2)], **layout}
    settings["use_mkldnn"] = d.pick(None, True) if d.suffix == ".pdmodel" else None
    exact = groups > 1 or layout["data_format"].endswith("C")
    y = d.op(kind, Input=x, Filter=weight, exact=exact, **settings, **_window(d, rank))
    start = rank + 1 if layout["data_format"].endswith("C") else 1
    return d.op("elementwise_add", X=y, Y=d.weight(4), axis=start, exact=True) if d.flag() else y


@draws("pool2d pool3d")
def _pool(d, kind):
    rank = 3 if "3d" in kind else 2
    x, layout = laid_out(d, of_rank(d, rank + 2))
    form = d.pick({}, {}, {"global_pooling": True}, {"adaptive": True})
    way = "avg" if "adaptive" in form else d.pick("max", "avg")
    window = _window(d, rank) | {"paddings": d.ints(0, 1, rank), "ksize": d.ints(2, 5 - rank, rank)}
    # Uneven padding that counts is left to Paddle.
    exclusive = d.flag() or window["padding_algorithm"] == "SAME"
    return d.op(kind, X=x, pooling_type=way, exclusive=exclusive, **form, **layout, **window)


@draws("max_pool2d_with_index max_pool3d_with_index")
def _indexed_pool(d, kind):
    rank = 3 if "3d" in kind else 2
    window = {"ksize": [2] * rank, "strides": d.ints(1, 2, rank), "paddings": [0] * rank}
    return d.op(kind, X=of_rank(d, rank + 2), adaptive=d.flag(), **window)


@draws("nearest_interp bilinear_interp nearest_interp_v2 bilinear_interp_v2 bicubic_interp_v2")
@draws("linear_interp_v2 trilinear_interp_v2")
def _resize(d, kind):
    method = kind.partition("_")[0]
    rank = {"linear": 1, "trilinear": 3}.get(method, 2)
    x, layout = laid_out(d, of_rank(d, rank + 2), "data_layout")
    size, factor = d.ints(3, 11, rank), d.pick(2.0, 1.5, 3.0)
    source = d.pick(
        dict(zip(("out_d", "out_h", "out_w")[-rank:], size, strict=True)),
        {"OutSize": d.stored(np.int32(size))},
        {"SizeTensor": [d.stored(np.int32([n])) for n in size]},
        {"scale": [factor] * rank if kind.endswith("v2") else factor},
    )
    # With corners aligned, the nearest pixel is often a tie.
    aligned = {"align_corners": d.flag() and method != "nearest", "align_mode": d.ints(0, 1)}
    exact = method == "nearest"
    return d.op(kind, X=x, interp_method=method, exact=exact, **aligned, **source, **layout)


@draws("batch_norm affine_channel group_norm instance_norm")
def _norm(d, kind):
    x = of_rank(d, d.pick(3, 4, 4, 5) if "affine" not in kind else 4)
    x, layout = (x, {}) if "instance" in kind else laid_out(d, x, "data_layout")
    layout = {key: name.replace("D", "") for key, name in layout.items()}
    more = {
        "batch_norm": {"Mean": d.weight(4), "Variance": d.stored(1 + abs(d.floats(4)))},
        "group_norm": {"groups": d.pick(1, 2, 4), "epsilon": 1e-3},
    }.get(kind, {}) | ({"is_test": True, "exact": True} if kind == "batch_norm" else {})
    return d.op(kind, X=x, Scale=d.weight(4), Bias=d.weight(4), **more, **layout)


@draws("layer_norm")
def _layer_norm(d, kind):
    affine = {name: d.weight(8) for name in ("Scale", "Bias") if d.flag()}
    x = reshaped(d, d.x, -1, 2, 4)
    return d.op(kind, X=x, begin_norm_axis=1, epsilon=d.pick(1e-5, 1e-3), **affine)


@draws("matmul matmul_v2")
def _matmul(d, kind):
    x, flipped = d.pick(rows(d), reshaped(d, d.x, 0, -1, 4)), d.flag()
    y = d.pick(d.weight(4, 4), d.weight(4, 4), d.weight(4), x)
    flipped = (flipped or y is x) and len(y.shape) > 1
    if kind == "matmul":
        return d.op(kind, X=x, Y=y, transpose_Y=flipped, alpha=d.pick(1.0, 0.5))
    return d.op(kind, X=x, Y=y, trans_y=flipped)


@draws("mul fc")
def _flat_product(d, kind):
    x, split = reshaped(d, d.x, -1, 2, 4), d.ints(1, 2)
    w = d.weight(8 // split, 3)
    if kind == "mul":
        return d.op(kind, X=x, Y=w, x_num_col_dims=split)
    activation = d.pick("", "relu")
    return d.op(
        kind, Input=x, W=w, Bias=d.weight(3), in_num_col_dims=split, activation_type=activation
    )


DRAWS["mv"] = lambda d: d.op("mv", X=rows(d), Vec=d.weight(4))
DRAWS["bmm"] = lambda d: d.op("bmm", X=of_rank(d, 3), Y=reshaped(d, d.x, 0, -1, 4))
DRAWS["addmm"] = lambda d: d.op(
    "addmm", Input=d.weight(1, 3), X=rows(d), Y=d.weight(4, 3), Alpha=0.5, Beta=2.0
)
DRAWS["einsum"] = lambda d: d.op(
    "einsum", Operands=[d.picture(), d.weight(3, 4)], equation=d.pick("nchw,oc->nohw", "nchw,oc->o")
)


@draws("lookup_table lookup_table_v2")
def _embedding(d, kind):
    ids = reshaped(d, d.op("arg_max", X=d.x, axis=1, dtype=INT64, exact=True), -1, 1)
    return d.op(kind, W=d.weight(4, 5), Ids=ids, padding_idx=d.pick(-1, 2))


@draws("gather index_select gather_nd")
def _gather(d, kind):
    index = d.stored(np.array(d.ints(0, 1, 3), d.pick(np.int32, np.int64)))
    if kind == "gather_nd":
        return d.op(kind, X=d.picture(), Index=reshaped(d, index, -1, 1))
    along = numbers(d, [d.ints(0, 3)], "axis", "Axis" if kind == "gather" else None)
    along["axis" if kind == "gather" else "dim"] = along.pop("axis")[0]
    return d.op(kind, X=d.picture(), Index=index, **along)


@draws("reshape reshape2")
def _reshape(d, kind):
    shape = d.pick([0, -1], [-1, 2, 2], [0, 2, 0, -1], [-1])
    return d.op(kind, X=d.picture(), **numbers(d, shape, "shape", "Shape", "ShapeTensor"))


@draws("unsqueeze2 squeeze2")
def _unit_axes(d, kind):
    axes = d.pick([0], [-1], [1, 3])
    y = d.op("unsqueeze2", X=d.picture(), exact=True, **numbers(d, axes, "axes", "AxesTensor"))
    return y if kind == "unsqueeze2" else d.op(kind, X=y, axes=axes, exact=True)


@draws("expand expand_v2 tile expand_as_v2")
def _expand(d, kind):
    x = d.op("reduce_max", X=d.x, dim=[1], keep_dim=True, exact=True)
    if kind == "expand_as_v2":
        return d.op(kind, X=x, Y=d.x, target_shape=list(d.x.type.shape))
    forms = {
        "expand": ([1, 2, 1, 2], "expand_times", "ExpandTimes", "expand_times_tensor"),
        "expand_v2": ([*d.pick([], [2]), -1, 3, -1, -1], "shape", "Shape", "expand_shapes_tensor"),
        "tile": (
            d.pick([2], [2, 1, 3, 1, 1]),
            "repeat_times",
            "RepeatTimes",
            "repeat_times_tensor",
        ),
    }
    return d.op(kind, X=x, **numbers(d, *forms[kind]))


@draws("concat stack")
def _join(d, kind):
    x, along = d.picture(), axis(d)
    given = {"AxisTensor": d.stored(np.int32([along]))} if kind == "concat" and d.flag() else {}
    return d.op(kind, X=[x, d.op("tanh", X=x)], axis=along, **given)


# The legacy kernel takes any negative axis for none at all.
DRAWS["split"] = lambda d: d.op(
    "split", 2, X=d.picture(), axis=1, sections=d.pick([1, 3], [-1, 1]), exact=True
)
DRAWS["split_evenly"] = lambda d: d.op("split", 2, X=d.x, axis=d.pick(1, 3), num=2, exact=True)
DRAWS["unbind"] = lambda d: d.op("unbind", 4, X=d.picture(), axis=1, exact=True)
DRAWS["unstack"] = lambda d: d.op("unstack", 4, X=d.picture(), axis=-3, num=4, exact=True)
DRAWS["roll"] = lambda d: d.op("roll", X=d.picture(), shifts=[1, -2], axis=[1, -1], exact=True)


@draws("slice strided_slice")
def _slice(d, kind):
    starts, ends = d.pick(([1, 0], [3, -1]), ([-2, 1], [-1, 2**31 - 1]), ([0, -3], [1, 100]))
    bounds = numbers(d, starts, "starts", "StartsTensor", "StartsTensorList")
    bounds |= numbers(d, ends, "ends", "EndsTensor") | {"axes": [1, 3]}
    if kind == "strided_slice":
        bounds["strides"] = [1, d.ints(1, 3)]
    dropped = [1] if ends[0] - starts[0] == 1 and d.flag() else None
    return d.op(kind, Input=d.picture(), decrease_axis=dropped, infer_flags=[1, 1], **bounds)


@draws("crop crop_tensor")
def _crop(d, kind):
    return d.op(kind, X=d.picture(), shape=[1, 2, 3, 2], offsets=d.ints(0, 1, 4))


DRAWS["pad"] = lambda d: d.op("pad", X=d.picture(), paddings=d.ints(0, 1, 8), pad_value=0.5)


@draws("pad3d")
def _pad3d(d, kind):
    x, layout = laid_out(d, of_rank(d, 5))
    mode = d.pick("constant", "reflect", "replicate", "circular")
    widths = numbers(d, d.ints(0, 1, 6), "paddings", "Paddings")
    return d.op(kind, X=x, mode=mode, value=1.5, **widths, **layout)


@draws("pixel_shuffle pixel_unshuffle channel_shuffle")
def _shuffle(d, kind):
    x, layout = laid_out(d, d.x)
    name = {"pixel_shuffle": "upscale_factor", "pixel_unshuffle": "downscale_factor"}.get(kind)
    return d.op(kind, X=x, **{name or "groups": 2}, **layout)


@draws("fill_constant")
def _constant(d, kind):
    shape = numbers(d, [4, 1, 1], "shape", "ShapeTensor", "ShapeTensorList")
    value = d.pick({"value": 2.5}, {"value": 0.0, "str_value": "3"}, {"ValueTensor": d.weight(1)})
    return d.op("elementwise_add", X=d.picture(), Y=d.op(kind, dtype=FLOAT, **shape, **value))


DRAWS["fill_constant_of_a_shape"] = lambda d: d.op(
    "fill_constant", ShapeTensor=d.op("shape", Input=d.picture()), value=1.5, dtype=FLOAT
)
DRAWS["fill_constant_batch_size_like"] = lambda d: d.op(
    "fill_constant_batch_size_like",
    Input=d.picture(),
    shape=[2, 3],
    input_dim_idx=d.ints(0, 3),
    output_dim_idx=d.ints(0, 1),
    value=2.0,
    dtype=d.pick(FLOAT, INT64),
)


@draws("assign_value")
def _values(d, kind):
    y = d.op(kind, shape=[4, 1, 1], dtype=FLOAT, fp32_values=d.floats(4).tolist(), exact=True)
    return d.op("elementwise_mul", X=d.picture(), Y=y)


@draws("range")
def _range(d, kind):
    bounds = {"axes": [0], "starts": [3], "ends": [4], "exact": True}
    width = d.op("slice", Input=d.op("shape", Input=d.picture()), **bounds)
    width = d.op("cast", X=width, in_dtype=INT32, out_dtype=INT64, exact=True)
    first, step = (d.stored(np.int64([n])) for n in (d.ints(-1, 1), d.ints(1, 2)))
    return d.op(kind, Start=first, End=width, Step=step)


@draws("rnn")
def _recurrent(d, kind):
    mode, ways, layers = d.pick("LSTM", "GRU", "RNN_TANH", "RNN_RELU"), d.ints(1, 2), d.ints(1, 2)
    gates = 3 * {"LSTM": 4, "GRU": 3}.get(mode, 1)
    x = d.op("transpose2", X=reshaped(d, d.x, 0, -1, 4), axis=[1, 0, 2], exact=True)
    x = d.op("slice", Input=x, axes=[0], starts=[0], ends=[5], exact=True)
    like = {"Input": x, "input_dim_idx": 1, "output_dim_idx": 1, "value": 0.5, "exact": True}
    state = d.op("fill_constant_batch_size_like", shape=[ways * layers, 1, 3], dtype=FLOAT, **like)
    widths = [4] * ways + [3 * ways] * (ways * layers - ways)
    weights = [d.weight(gates, n) for width in widths for n in (width, 3)]
    return d.op(
        kind,
        Input=x,
        PreState=[state] * (1 + (mode == "LSTM")),
        WeightList=weights + [d.weight(gates) for _ in weights],
        spare={"State": 1 + (mode == "LSTM")},
        **{"mode": mode, "is_bidirec": ways == 2, "num_layers": layers, "is_test": True},
        **{"input_size": 4, "hidden_size": 3, "exact": True},
    )


DRAWS["argsort"] = lambda d: d.op("argsort", 2, X=d.x, axis=axis(d), descending=d.flag())
DRAWS["top_k"] = lambda d: d.op("top_k", 2, X=d.x, k=d.ints(1, 3))
DRAWS["top_k_v2"] = lambda d: d.op("top_k_v2", 2, X=d.x, k=2, axis=axis(d), largest=d.flag())
DRAWS["where_index"] = lambda d: d.op("where_index", Condition=flags(d))
DRAWS["masked_select"] = lambda d: d.op("masked_select", X=d.x, Mask=flags(d))
DRAWS["one_hot_v2"] = lambda d: d.op(
    "one_hot_v2", X=d.op("arg_max", X=d.x, axis=1, dtype=INT64, exact=True), depth=5, exact=True
)


@draws("set_value set_value_with_tensor")
def _set_value(d, kind):
    value = {"fp32_values": [1.5], "shape": [1]} if kind == "set_value" else {}
    place = {"axes": [1], "starts": [d.ints(0, 1)], "ends": [d.pick(3, -1)], "steps": [1]}
    given = value or {"ValueTensor": d.weight(1)}
    return d.op("set_value", Input=d.op("erf", X=d.x), dtype=FLOAT, exact=True, **place, **given)


def corners(d, *shape, reach=1.0):
    low = d.rng.uniform(0, 0.5 * reach, (*shape, 2))
    return np.float32(np.concatenate([low, low + d.rng.uniform(0.2, 0.5, low.shape) * reach], -1))


def moved(d, boxes):
    """By a little, so that they are no constant."""
    least = d.op("reduce_min", X=d.op("abs", X=d.x), dim=[0, 1, 2, 3], exact=True)
    return d.op("elementwise_add", X=d.stored(boxes), Y=reshaped(d, least, 1))


DRAWS["nms"] = lambda d: d.op("nms", Boxes=moved(d, corners(d, 12)), iou_threshold=0.3)


@draws("multiclass_nms multiclass_nms3")
def _detections(d, kind):
    scores = d.op("slice", Input=d.x, axes=[0, 2, 3], starts=[0] * 3, ends=[2, 3, 4], exact=True)
    scores = reshaped(d, d.op("sigmoid", X=scores), 2, 4, 12)
    limits = {"score_threshold": 0.4, "nms_top_k": d.pick(-1, 6), "keep_top_k": d.pick(-1, 9)}
    more = {"normalized": d.flag(), "background_label": d.ints(-1, 1), "nms_threshold": 0.4}
    return d.op(kind, BBoxes=moved(d, corners(d, 2, 12)), Scores=scores, **limits, **more)


@draws("prior_box")
def _priors(d, kind):
    x = d.picture()
    sides = {"min_sizes": [2.0, 3.0], "max_sizes": [4.0, 5.0], "aspect_ratios": [2.0]}
    options = {"flip": d.flag(), "clip": d.flag(), "min_max_aspect_ratios_order": d.flag()}
    spread = [0.1, 0.1, 0.2, 0.2]
    return d.op(kind, 2, True, Input=x, Image=d.x, variances=spread, **sides, **options)[0]


@draws("box_coder")
def _decoded(d, kind):
    priors = {"PriorBox": d.stored(corners(d, 5)), "PriorBoxVar": d.stored(corners(d, 5))}
    way = {"code_type": "decode_center_size", "box_normalized": d.flag()}
    return d.op(kind, TargetBox=moved(d, corners(d, 2, 5)), exact=True, **priors, **way)


@draws("roi_align")
def _regions(d, kind):
    x = d.op("slice", Input=d.picture(), axes=[0], starts=[0], ends=[2], exact=True)
    boxes = {"ROIs": d.stored(corners(d, 3, reach=6)), "RoisNum": d.stored(np.int32([2, 1]))}
    sizes = {"pooled_height": 2, "pooled_width": 3, "sampling_ratio": d.pick(-1, 2)}
    return d.op(kind, X=x, spatial_scale=d.pick(1.0, 0.5), aligned=d.flag(), **boxes, **sizes)


@draws("grid_sampler")
def _sampled(d, kind):
    grid = reshaped(d, d.op("sin", X=d.x), 0, 4, -1, 2)
    outside = d.pick("zeros", "border", "reflection")
    return d.op(kind, X=d.picture(), Grid=grid, padding_mode=outside, align_corners=d.flag())


def _state(d):
    return {name: d.stored(np.float32([1])) for name in ("InAccum", "InState")} | {"is_test": True}


@draws("moving_average_abs_max_scale")
def _observer(d, kind):
    return d.op(kind, X=d.picture(), exact=True, **_state(d))


def untied(d):
    """Sixteenths up to 1.3, none of which lies halfway between two levels."""
    x = d.op("floor", X=d.op("scale", X=d.x, scale=16.0, exact=True))
    return d.op(
        "clip", X=d.op("scale", X=x, scale=1 / 16, exact=True), min=-1.3, max=1.3, exact=True
    )


def _levels(d):
    return {"bit_length": d.pick(8, 8, 4), "round_type": d.ints(0, 1)}


@draws("fake_quantize_dequantize_moving_average_abs_max fake_quantize_moving_average_abs_max")
@draws("fake_quantize_range_abs_max")
def _by_stored_scale(d, kind):
    scale = d.stored(np.float32([1.1]))
    return d.op(kind, X=untied(d), InScale=scale, is_test=True, exact=True, **_levels(d))


@draws("fake_quantize_dequantize_abs_max fake_channel_wise_quantize_dequantize_abs_max")
def _by_own_scale(d, kind):
    along = {"quant_axis": d.ints(0, 1)} if "channel" in kind else {}
    weight = d.op(kind, X=d.weight(4, 4, 1, 1), **along, **_levels(d))
    return d.op("conv2d", Input=d.picture(), Filter=weight, data_format="NCHW", exact=True)


@draws("fake_quantize_abs_max")
def _apart(d, kind):
    levels, scale = d.op(kind, 2, X=untied(d), round_type=d.ints(0, 1))
    return d.op("fake_dequantize_max_abs", X=levels, Scale=scale, max_range=127.0)


@draws("fake_channel_wise_quantize_abs_max")
def _channels_apart(d, kind):
    along = {"quant_axis": d.ints(0, 1), "exact": True}
    levels, scales = d.op(kind, 2, X=d.weight(4, 4), **along)
    w = d.op("fake_channel_wise_dequantize_max_abs", X=levels, Scales=[scales], **along)
    return d.op("matmul_v2", X=rows(d), Y=w)


@draws("fake_dequantize_max_abs fake_channel_wise_dequantize_max_abs")
def _frozen(d, kind):
    scale, is_conv = d.stored(np.float32([1.1])), d.flag()
    x = untied(d) if is_conv else reshaped(d, untied(d), -1, 4)
    x = d.op("fake_quantize_moving_average_abs_max", X=x, InScale=scale, is_test=True, exact=True)
    w = d.stored(np.float32(d.ints(-127, 127, (4, 4, 3, 3) if is_conv else (4, 4))))
    y = d.op("conv2d", Input=x, Filter=w) if is_conv else d.op("mul", X=x, Y=w)
    if "channel" not in kind:
        return d.op(kind, X=y, Scale=scale, max_range=127.0 * 127 / 0.4)
    return d.op(
        kind, X=y, Scales=[d.stored(abs(d.floats(4))), scale], quant_bits=[8, 8], exact=True
    )


@draws("quantize_linear dequantize_linear")
def _linear_levels(d, kind):
    scales = {"Scale": d.stored(np.float32([1.1])), "ZeroPoint": d.stored(np.float32([0]))}
    settings = {"quant_axis": -1, "round_type": d.ints(0, 1), "exact": True, **scales, **_state(d)}
    y = d.op("quantize_linear", X=untied(d), **settings)
    return y if kind == "quantize_linear" else d.op(kind, X=y, **settings)
