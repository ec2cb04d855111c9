"""Legacy Paddle programs written op by op, so that they can say what only older versions did."""

import numpy as np
from paddle import inference
from paddle.base import core
from paddle.base.proto.framework_pb2 import ProgramDesc, VarType

from graphq.frontends.paddle.saved.parameters import CODES, parameter_bytes


def op(kind, outputs="Out=y", **settings):
    """Capitalised ``settings`` name the op's inputs, and the others are its attributes."""
    inputs = {key: settings.pop(key) for key in list(settings) if key[0].isupper()}
    return kind, inputs, dict(pair.split("=") for pair in outputs.split()), settings


def write(path, x, steps, like=(), **parameters):
    """A program from ``x`` to ``y``. A result has the rank and dtype of ``like[name]`` or ``x``."""
    parameters = parameters or {"spare": np.zeros(1, np.float32)}
    made = {name: dict(like).get(name, x) for step in steps for name in step[2].values()}
    desc = ProgramDesc()
    block = desc.blocks.add(idx=0, parent_idx=-1)
    block.vars.add(name="feed", persistable=True).type.type = VarType.FEED_MINIBATCH
    block.vars.add(name="fetch", persistable=True).type.type = VarType.FETCH_LIST
    for name, array in {**made, "x": x, **parameters}.items():
        declared = block.vars.add(name=name, persistable=name in parameters).type
        declared.type = VarType.DENSE_TENSOR
        declared.dense_tensor.tensor.data_type = CODES[array.dtype]
        is_free = name in made and name not in parameters
        declared.dense_tensor.tensor.dims.extend([-1] * array.ndim if is_free else array.shape)
    program = core.ProgramDesc(desc.SerializeToString())
    ends = op("feed", "Out=x", X="feed", col=0), op("fetch", "Out=fetch", X="y", col=0)
    for kind, inputs, outputs, attrs in (ends[0], *steps, ends[1]):
        added = program.block(0).append_op()
        added.set_type(kind)
        for slot, name in inputs.items():
            added.set_input(slot, name.split())
        for slot, name in outputs.items():
            added.set_output(slot, [name])
        for name, value in attrs.items():
            added._set_attr(name, value)
    path.write_bytes(program.serialize_to_string())
    path.with_suffix(".pdiparams").write_bytes(b"".join(parameter_bytes(parameters)))
    return path


def plain_predictor(path):
    """Each op as it is written, on Paddle's own kernels."""
    config = inference.Config(str(path), str(path.with_suffix(".pdiparams")))
    config.disable_glog_info()
    config.disable_onednn()
    config.switch_ir_optim(False)
    return inference.create_predictor(config)
