import numpy as np
import pytest

from graphq.ir import ACTIVATION, FLOAT, WEIGHT, Encoding, TensorType, encodings, ops


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_an_encoding_has_the_levels_of_its_type(dtype):
    encoding, limits = Encoding.of_dtype(np.dtype(dtype)), np.iinfo(dtype)
    assert (encoding.dtype, encoding.low, encoding.high) == (dtype, limits.min, limits.max)


def test_a_narrow_encoding_is_symmetric_and_rounds_ties_to_even():
    levels = WEIGHT.levels(np.float32([-300, -2.5, 1.5, 300]), 1, 0)
    assert levels.tolist() == [-127, -2, 2, 127]
    assert (Encoding(4, signed=True).low, ACTIVATION.middle) == (-8, 128)


def test_encodings_are_read_off_a_layer():
    x = ops.input_(name="x", type=TensorType(FLOAT, (2, 4)))
    weight = ops.dequantize(np.ones((3, 4), np.int8), np.ones((3, 1), FLOAT), np.int8(0))

    def layer(scale):
        data = ops.dequantize(ops.quantize(x, scale, np.uint8(128)), scale, np.uint8(128))
        return ops.linear(data, weight, np.zeros(3, FLOAT))

    assert encodings(layer(np.float32(1))) == (ACTIVATION, Encoding(8, True, "channel"))
    assert encodings(layer(ops.row_scale(x)))[0].sharing == "row"
    assert encodings(ops.linear(x, weight, np.zeros(3, FLOAT))) is None
