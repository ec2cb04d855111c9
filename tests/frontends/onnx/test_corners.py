"""Where opsets differ, and where sizes are free, each op means what it does in onnxruntime."""

import itertools

import numpy as np
import pytest

import graphq
from graphq.ir import reference
from tests.support.onnx_models import agreeing, floats, host_ops, model_of, one_op, op_names

ROWS, IMAGES = "float[n, t] x", "float[n, 2, h, w] x"
PICTURES = floats(1, 2, 7, 8), floats(2, 2, 10, 5), floats(1, 2, 6, 6)
HUGE = 2**63 - 1


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("attrs", [{}, {"axis": 0}, {"axis": -2}])
def test_softmax_flattens_only_before_opset_13(op, opset, attrs):
    agreeing(one_op(op, IMAGES, "x", opset=opset, **attrs), *PICTURES)


@pytest.mark.parametrize(
    "model",
    [
        one_op("ReduceSum", IMAGES, "x", opset=11, axes=[-1, 1], keepdims=0),
        one_op("ReduceSum", IMAGES, "x", [-1, 1], opset=13),
        one_op("ReduceSum", IMAGES, "x", None, opset=13, noop_with_empty_axes=1),
        one_op("ReduceMean", IMAGES, "x", opset=17, axes=[2]),
        one_op("ReduceMax", IMAGES, "x", np.zeros(0, int), opset=18),
        one_op("Unsqueeze", IMAGES, "x", opset=11, axes=[-1, 0]),
        one_op("Unsqueeze", IMAGES, "x", [4, -6]),
        one_op("Split", IMAGES, "x", opset=11, outputs=2, axis=1, split=[1, 1]),
        one_op("Split", IMAGES, "x", opset=18, outputs=2, axis=-1, num_outputs=2),
        one_op("Reshape", IMAGES, "x", [0, -1, 2]),
        one_op("Flatten", IMAGES, "x", axis=-1),
        one_op("Clip", IMAGES, "x", None, 0.5),
        one_op("Clip", IMAGES, "x", 0.5, -0.5),
        one_op("Gather", IMAGES, "x", -2, axis=2),
        one_op("Gather", IMAGES, "x", [[-1, 0], [2, -3]], axis=-1),
        one_op("Pad", IMAGES, "x", [0, 0, -1, 2, 0, 1, 3, -2], 1.5),
        one_op("Pad", IMAGES, "x", [1, 2], None, [-1], opset=18, mode="edge"),
        one_op("CumSum", IMAGES, "x", -1, exclusive=1, reverse=1),
        one_op("ArgMin", IMAGES, "x", axis=2, select_last_index=1),
        one_op("Pow", IMAGES, "x", 3),
        one_op("Cast", IMAGES, "x", to=9),
        one_op("Cast", IMAGES, "x", to=6),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_an_op_at_free_sizes(model):
    agreeing(model, *PICTURES)


def test_slices_clamp_their_bounds():
    bounds, rows = [0, 2, -1, -4, HUGE, -HUGE], [floats(2, t) for t in (6, 1, 3)]
    for start, end, step in itertools.product(bounds, bounds, [1, 2, -1, -2]):
        if step > 0 or end != HUGE:
            finds_one = step > 0 and (end == start + 1 or (start, end) == (-1, HUGE))
            model = one_op("Slice", ROWS, "x", [start], [end], [1], [step])
            agreeing(model, *rows[: 1 if finds_one else None])


@pytest.mark.parametrize(("start", "end"), [("less", "far"), ("one", "less"), ("back", "less")])
def test_a_bound_that_follows_from_a_size_may_be_negative(start, end):
    nodes = f"""
        size = Shape <start = 1> (x)
        less = Sub(size, four)
        back = Neg(size)
        y = Slice(x, {start}, {end}, one)
    """
    model = model_of(ROWS, nodes, four=[4], one=[1], far=[HUGE])
    agreeing(model, *(floats(2, t) for t in (9, 1, 2, 3, 4, 5)))


def test_bounds_and_counts_may_be_data():
    nodes = "y = Slice(x, one, end, one)  last = Squeeze(end)  z = Range(minus, last, two)"
    model = model_of(f"{ROWS}, int64[1] end", nodes, "y, z", one=[1], minus=-3, two=2)
    agreeing(model, *((floats(2, 6), np.array([end])) for end in (4, -2, 9, -7)))


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integers_divide_toward_zero_and_mod_follows_its_flag(dtype):
    a, b = np.array(list(itertools.product(range(-7, 8), [-3, -1, 2, 7])), dtype).T
    nodes = "y = Div(a, b)  z = Mod(a, b)  w = Mod <fmod = 1> (a, b)  v = Div(a, three)"
    inputs = f"{dtype}[n] a, {dtype}[n] b"
    agreeing(model_of(inputs, nodes, "y, z, w, v", three=np.array(3, dtype)), (a, b))


def test_a_zero_in_a_shape_is_a_size_only_with_allowzero():
    model = one_op("Reshape", "float[0, 3] x", "x", [3, 0], allowzero=1)
    assert agreeing(model, floats(0, 3)).outputs[0].shape == (3, 0)


def test_windows_with_automatic_padding_and_ceil_mode():
    paddings = [{"auto_pad": way} for way in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    for size, step, padding in itertools.product([1, 2, 3], [1, 2], paddings):
        attrs = {"kernel_shape": [size, 3], "strides": [step, 2], **padding}
        agreeing(one_op("Conv", IMAGES, "x", floats(4, 2, size, 3), **attrs), *PICTURES)
        if size < step:  # onnxruntime refuses the others
            continue
        agreeing(one_op("MaxPool", IMAGES, "x", **attrs), *PICTURES)
        for counts in (0, 1):
            agreeing(
                one_op("AveragePool", IMAGES, "x", count_include_pad=counts, **attrs), *PICTURES
            )
        agreeing(one_op("ConvTranspose", IMAGES, "x", floats(2, 3, size, 3), **attrs), *PICTURES)
    for size, step, opset, counts in itertools.product([2, 3], [2, 3], [11, 19], [0, 1]):
        attrs = {"kernel_shape": [size, 3], "strides": [step, 2], "pads": [1, 0, 1, 1]}
        attrs |= {"ceil_mode": 1, "opset": opset}
        agreeing(one_op("MaxPool", IMAGES, "x", dilations=[1, 1 + counts], **attrs), *PICTURES)
        agreeing(one_op("AveragePool", IMAGES, "x", count_include_pad=counts, **attrs), *PICTURES)


@pytest.mark.parametrize(
    "rule", ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
)
def test_resize_reads_the_same_pixels(rule):
    roundings = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    modes = [{"mode": "linear"}, {"mode": "cubic"}, *({"nearest_mode": way} for way in roundings)]
    targets = [[[1, 1, 2, 3.0]], [[1, 1, 0.5, 1.5]], [None, [1, 2, 5, 12]], [None, [1, 2, 1, 3]]]
    pictures = floats(1, 2, 7, 8), floats(1, 2, 10, 6), floats(1, 2, 6, 4)
    for mode, target in itertools.product(modes, targets):
        attrs = {"coordinate_transformation_mode": rule, **mode}
        model = one_op("Resize", "float[1, 2, h, w] x", "x", None, *target, **attrs)
        is_left = (rule, target) == ("align_corners", targets[1])
        is_left |= (rule, mode, target) == ("pytorch_half_pixel", modes[1], targets[3])
        agreeing(model, *pictures, hosts=["Resize"] * is_left)


def test_resize_takes_channels_last():
    model = one_op("Resize", "float[n, h, w, 3] x", "x", None, [1, 2, 2, 1.0], mode="linear")
    assert "resize" in op_names(agreeing(model, floats(2, 4, 5, 3)))


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers_with_lengths_and_a_state(op, direction):
    count, rows = 1 + (direction == "bidirectional"), {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * 5
    weights = floats(count, rows, 3), floats(count, rows, 5), floats(count, 2 * rows)
    inputs = f"float[t, n, 3] x, int32[n] lengths, float[{count}, n, 5] h"
    attrs = {"direction": direction, "hidden_size": 5, "outputs": 2 + (op == "LSTM")}
    attrs |= {"linear_before_reset": count - 1} if op == "GRU" else {}
    model = one_op(op, inputs, "x", *weights, "lengths", "h", **attrs)
    example = floats(4, 3, 3), np.int32([4, 0, 2]), floats(count, 3, 5)
    assert "recurrent" in op_names(agreeing(model, example))


def test_shape_arithmetic_leaves_no_op():
    nodes = """
        shape = Shape(x)
        first = Gather(shape, zero)
        sides = Slice(shape, two, four)
        real = Cast <to = 1> (sides)
        scaled = Mul(real, factor)
        whole = Floor(scaled)
        larger = Cast <to = 7> (whole)
        area = ReduceProd(larger)
        marked = Concat <axis = 0> (first, minus, larger)
        is_mark = Equal(marked, minus)
        sizes = Where(is_mark, two, marked)
        r = Resize <mode = "linear"> (x, "", "", sizes)
        flat = Concat <axis = 0> (first, minus, area)
        y = Reshape(r, flat)
    """
    model = model_of(IMAGES, nodes, zero=[0], two=[2], four=[4], minus=[-1], factor=1.5)
    graph = agreeing(model, *PICTURES)
    assert (op_names(graph), graph.outputs[0].shape[1]) == (["resize", "reshape"], 2)


def test_a_size_that_the_example_broadcasts_is_held_to_one():
    model = model_of("float[a, 3] x, float[b, 3] z", "y = Add(x, z)")
    graph = agreeing(model, (floats(1, 3), floats(4, 3)), (floats(1, 3), floats(2, 3)))
    with pytest.raises(graphq.GraphqError, match="does not suit layer 'y'"):
        reference.run(graph, [floats(4, 3), floats(4, 3)])


def test_a_squeeze_of_any_axis_refuses_sizes_that_change_its_rank():
    graph = agreeing(one_op("Squeeze", ROWS, "x"), floats(1, 3), floats(1, 5))
    for shape in [(2, 3), (1, 1)]:
        with pytest.raises(graphq.GraphqError):
            reference.run(graph, [floats(*shape)])


def test_a_size_that_data_decides_is_found_even_if_only_it_is_used():
    nodes = "is_high = Greater(x, zero)  found = NonZero(is_high)  y = Shape(found)"
    agreeing(model_of(ROWS, nodes, zero=0.0), floats(2, 5), floats(3, 4), hosts=["Shape"])


@pytest.mark.parametrize(
    "model",
    [
        one_op("LRN", IMAGES, "x", size=3),
        one_op("MaxPool", IMAGES, "x", kernel_shape=[2, 2], outputs=2),
        one_op("Conv", IMAGES, "x", floats(2, 2, 1, 1), strides=[4, 4], auto_pad="SAME_UPPER"),
        one_op("Resize", IMAGES, "x", None, [1, 1, 1.3, 1.3], mode="linear"),
        one_op("BatchNormalization", IMAGES, "x", *[[1, 2.0]] * 4, training_mode=1, outputs=3),
        one_op("Mod", IMAGES, "x", 0.3, fmod=1),
        one_op("TopK", IMAGES, "x", [2], sorted=0, outputs=2),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_a_form_that_graphq_lacks_is_a_host_op(model):
    agreeing(model, *PICTURES, hosts=[model.graph.node[0].op_type])


def test_an_attribute_that_no_converter_knows_is_not_ignored():
    model = one_op("com.microsoft.QuickGelu", ROWS, "x", alpha=1.5, beta=2.0)
    with pytest.raises(graphq.GraphqError, match="beta"):
        graphq.trace(model, None)


TOKENS, VECTOR = "float[n, t, 8] x", floats(8)
MASKED, PROJECTED = f"{TOKENS}, int32[n, t] mask", (floats(8, 24), floats(24))


@pytest.mark.parametrize(
    "model",
    [
        one_op("com.microsoft.Gelu", MASKED, "x"),
        one_op("com.microsoft.BiasGelu", MASKED, "x", VECTOR),
        one_op("com.microsoft.FastGelu", MASKED, "x", VECTOR),
        one_op("com.microsoft.QuickGelu", MASKED, "x"),
        one_op("com.microsoft.FusedMatMul", MASKED, "x", "x", alpha=0.5, transB=1),
        one_op("com.microsoft.SkipLayerNormalization", MASKED, "x", "x", VECTOR, -VECTOR, VECTOR),
        one_op("com.microsoft.SkipSimplifiedLayerNormalization", MASKED, "x", "x", VECTOR, -VECTOR),
        one_op("SimplifiedLayerNormalization", MASKED, "x", VECTOR),
        one_op("LayerNormalization", MASKED, "x", VECTOR, opset=12),
        one_op("com.microsoft.Attention", MASKED, "x", *PROJECTED, "mask", num_heads=2),
        one_op("com.microsoft.Attention", MASKED, "x", *PROJECTED, np.int32([2, 3]), num_heads=2),
        one_op("com.microsoft.MultiHeadAttention", MASKED, *"xxx", floats(24), "mask", num_heads=4),
        one_op(
            *("com.microsoft.EmbedLayerNormalization", MASKED, "mask", "mask"),
            *(floats(5, 8), floats(9, 8), floats(2, 8), VECTOR, VECTOR, "mask"),
            outputs=2,
        ),
    ],
    ids=lambda model: model.graph.node[0].op_type,
)
def test_the_ops_that_onnxruntimes_optimizer_writes(model):
    agreeing(model, (floats(2, 3, 8), np.int32([[1, 1, 0], [1, 1, 1]])))


def test_a_sequence_of_known_length_is_a_list():
    nodes = """
        parts = SplitToSequence <axis = 1, keepdims = 0> (x)
        last = SequenceAt(parts, minus)
        more = SequenceInsert(parts, last, zero)
        y = ConcatFromSequence <axis = -1, new_axis = 1> (more)
    """
    assert not host_ops(agreeing(model_of(IMAGES, nodes, minus=-1, zero=0), *PICTURES))


def test_a_pad_by_a_remainder_is_no_host_op():
    nodes = """
        s = Shape <start = 1> (x)
        r = Mod(s, two)
        p = Concat <axis = 0> (none, r)
        y = Pad <mode = "reflect"> (x, p)
    """
    model = model_of("float[b, n] x", nodes, two=[2], none=[0, 0, 0])
    agreeing(model, floats(1, 4), floats(2, 7))


def test_same_padding_that_is_worked_out_in_floats_is_no_host_op():
    nodes = """
        s = Shape <start = 1> (x)
        f = Cast <to = 1> (s)
        q = Div(f, three)
        c = Ceil(q)
        m = Mul(c, three)
        d = Sub(m, f)
        e = Sub(d, one)
        total = Clip(e, zero)
        w = Cast <to = 7> (total)
        p = Concat <axis = 0> (none, w)
        y = Pad(x, p)
    """
    model = model_of("float[b, n] x", nodes, three=[3.0], one=[1.0], zero=0.0, none=[0, 0, 0])
    agreeing(model, *(floats(2, n) for n in range(1, 8)))


def test_a_pad_that_cuts_only_long_inputs_takes_them_too():
    nodes = """
        s = Shape <start = 1> (x)
        w = Sub(wanted, s)
        p = Concat <axis = 0> (none, w)
        y = Pad(x, p)
    """
    model = model_of("float[b, n] x", nodes, wanted=[3000], none=[0, 0, 0])
    agreeing(model, floats(1, 5), floats(1, 3002))
