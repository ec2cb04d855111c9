"""Random Paddle programs. Stock Paddle runs each op as it is drawn, so only valid ones are kept."""

from dataclasses import dataclass

import numpy as np
from paddle.base.proto import framework_pb2 as proto

from graphq.errors import GraphqError
from graphq.frontends.paddle.host import LegacyOps
from graphq.frontends.paddle.saved import fragments
from graphq.frontends.paddle.saved.parameters import parameter_bytes
from graphq.frontends.paddle.saved.source import deserialized, parameter_values
from graphq.frontends.paddle.saved.steps import SCHEMAS
from graphq.frontends.paddle.saved.translation import translation
from graphq.ir import TensorType
from graphq.isolation import rehearsal

OMITTED = 0.2
_TRIES = 30
_FIELDS = {
    **{proto.INT: "i", proto.LONG: "l", proto.FLOAT: "f", proto.FLOAT64: "float64"},
    **{proto.STRING: "s", proto.BOOLEAN: "b", proto.INTS: "ints", proto.LONGS: "longs"},
    proto.FLOATS: "floats",
}
_TYPES = {bool: proto.BOOLEAN, int: proto.INT, float: proto.FLOAT, str: proto.STRING}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A variable, with its value for each of the program's two inputs."""

    name: str
    values: tuple

    @property
    def shape(self):
        return list(self.values[0].shape)

    @property
    def type(self):
        sizes = zip(*(value.shape for value in self.values), strict=True)
        return TensorType(self.values[0].dtype, tuple(a if a == b else -1 for a, b in sizes))


class Drawing:
    """A program that grows. ``x`` is its input, and ``picture()`` that or a later 4-D result."""

    def __init__(self, seed, suffix):
        self.rng, self.suffix = np.random.default_rng(seed), suffix
        shape = np.array([2, 4, self.pick(6, 8), self.pick(6, 10)])
        other = shape + self.pick([0, 0, 0, 0], [1, 0, 0, 0], [1, 0, 4, 2], [1, 0, 4, 2])
        self.x = Tensor("image", (self.floats(*shape), self.floats(*other)))
        self.ops, self.tensors, self.outputs, self.parameters = [], [self.x], [], {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.pick(False, True)

    def ints(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def stored(self, array):
        name = f"layer_{len(self.parameters)}.w_0"
        self.parameters[name] = array = np.asarray(array)
        return Tensor(name, (array, array))

    def weight(self, *shape):
        return self.stored(self.floats(*shape) / np.float32(np.prod(shape[1:]) ** 0.5))

    def picture(self):
        def suits(y):
            sizes, value = y.type.shape, y.values[0]
            is_like = len(sizes) == 4 and sizes[:2] == self.x.type.shape[:2]
            is_tame = value.dtype == np.float32 and 0.1 < value.std() < 10
            return is_like and min(y.shape[2:]) > 3 and value.size < 2000 and is_tame

        return self.pick(self.x, *filter(suits, self.outputs[-3:]))

    def op(self, kind, results=1, exact=False, spare=(), **settings):
        """The first of its ``results``, or a list. Unless ``exact``, attributes may be left out.

        ``spare`` has the lengths of lists of results that nothing reads.
        """
        schema, op = SCHEMAS[kind], proto.OpDesc(type=kind)
        operands = {}
        for slot in (slot.name for slot in schema.inputs):
            if (given := settings.pop(slot, None)) is not None:
                given = given if isinstance(given, list) else [given]
                op.inputs.add(parameter=slot, arguments=[x.name for x in given])
                operands |= {x.name: x for x in given}
        types = {attribute.name: attribute.type for attribute in schema.attrs}
        for name, value in settings.items():
            if value is not None and (exact or self.rng.random() > OMITTED):
                code = types[name] if types.get(name) in _FIELDS else _type_of(value)
                op.attrs.add(name=name, type=code, **{_FIELDS[code]: value})
        names = [f"y_{len(self.ops)}_{index}" for index in range(results)]
        waiting = list(names)
        for slot in schema.outputs:
            count = len(waiting) if slot.duplicable else 1
            taken, waiting = waiting[:count], waiting[count:]
            taken = taken or [x.arguments[0] for x in op.inputs if f"{x.parameter}Out" == slot.name]
            unread = [f"{names[0]}_{slot.name}_{i}" for i in range(dict(spare).get(slot.name, 1))]
            op.outputs.add(parameter=slot.name, arguments=taken or unread)
        call = LegacyOps(kind, _program([op], operands.values(), names).SerializeToString())
        with rehearsal():
            runs = [call([x.values[index] for x in operands.values()]) for index in range(2)]
        if not all(y.size and np.isfinite(y).all() for run in runs for y in run):
            raise GraphqError("The result is empty or not finite.")
        made = [Tensor(name, values) for name, *values in zip(names, *runs, strict=True)]
        if self.suffix == ".json":
            translation(_program([op], operands.values(), names, made).SerializeToString())
        self.ops.append(op)
        self.tensors += made
        return made if results > 1 else made[0]

    def add(self, draw):
        """Whether ``draw`` gave something that Paddle runs."""
        for _ in range(_TRIES):
            counts = len(self.ops), len(self.tensors)
            try:
                found = draw(self)
            except GraphqError as error:
                del self.ops[counts[0] :], self.tensors[counts[1] :]
                self.refusal = error
            else:
                self.outputs += found if isinstance(found, list) else [found]
                return True
        return False

    def write(self, path):
        used = {name for op in self.ops for slot in op.inputs for name in slot.arguments}
        stored = {name: x for name, x in self.parameters.items() if name in used}
        stored = stored or {"spare": np.zeros(1, np.float32)}
        program = _program(self.ops, [self.x], [y.name for y in self.outputs], self.tensors[1:])
        variables = {var.name: var for var in program.blocks[0].vars}
        for name, array in stored.items():
            var = variables.get(name) or program.blocks[0].vars.add(name=name)
            var.persistable = True
            fragments.set_type(var, TensorType(array.dtype, array.shape))
        data = program.SerializeToString()
        if self.suffix == ".json":
            data = translation(data)
            stored = {name: stored[name] for name in parameter_values(deserialized(data))}
        path.write_bytes(data)
        path.with_suffix(".pdiparams").write_bytes(b"".join(parameter_bytes(stored)))
        return path


def _type_of(value):
    if isinstance(value, list):
        return proto.FLOATS if value and isinstance(value[0], float) else proto.INTS
    return _TYPES[type(value)]


def _program(ops, inputs, outputs, known=()):
    program, types = fragments.empty_program(), {x.name: x.type for x in (*inputs, *known)}
    written = (name for op in ops for slot in op.outputs for name in slot.arguments)
    for name in dict.fromkeys((*types, *written)):
        tensor = types.get(name, TensorType(np.dtype(np.float32), (-1,)))
        fragments.set_type(program.blocks[0].vars.add(name=name), tensor)
    for column, x in enumerate(inputs):
        fragments.add_end(program, "feed", x.name, column)
    program.blocks[0].ops.extend(ops)
    for column, name in enumerate(outputs):
        fragments.add_end(program, "fetch", name, column)
    return program
