"""The op vocabulary. Calling an op builds a node: ``ops.relu(ops.linear(x, weight, bias))``."""

from graphq.ir.ops.activations import *  # noqa: F403
from graphq.ir.ops.boxes import multiclass_nms, nms
from graphq.ir.ops.control import ARGUMENT_OPS, FLOW_OPS, branch, captured, carried, loop
from graphq.ir.ops.elementwise import *  # noqa: F403
from graphq.ir.ops.movement import (
    bordered,
    concat,
    expand,
    pad,
    permuted,
    refitted,
    reshape,
    reshaped,
    slice_,
    sliced,
    swapped,
    take,
    transpose,
    with_size,
)
from graphq.ir.ops.nibbles import from_nibbles, unpack_nibbles
from graphq.ir.ops.norms import batch_norm, group_norm, layer_norm, log_softmax, rms_norm, softmax
from graphq.ir.ops.ordering import argsort, nonzero, picked_along, sorted_along, true_positions
from graphq.ir.ops.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool, resize
from graphq.ir.ops.products import (
    WEIGHT_OPS,
    conv,
    conv_transpose,
    linear,
    matmul,
    multiply_adds,
)
from graphq.ir.ops.quantization import dequantize, quantize, row_scale
from graphq.ir.ops.recurrence import recurrent, recurrent_weights
from graphq.ir.ops.reductions import argmax, cumsum, mean, reduce_max, reduce_min, reduce_sum
from graphq.ir.ops.sampling import grid_sample, roi_align
from graphq.ir.ops.scores import attention, spelled_attention
from graphq.ir.ops.segments import count_to, reduce_segments
from graphq.ir.ops.sources import HostCall, arange, host, host_results, input_, item, items, size
from graphq.ir.ops.spellings import spelled_max_pool, spelled_segments, whole_factors
