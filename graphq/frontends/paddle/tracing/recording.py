"""Running a Layer's own Python code so that it builds a static program.

Paddle's static tensors tell of a run-time size as -1, which Python code would take for a number.
Here the user's code gets the size as a tensor, and whatever it decides from one becomes a guard.
"""

from __future__ import annotations

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle.base.dygraph.base import to_static_mode_guard
from paddle.jit.pir_translated_layer import PirTranslatedLayer
from paddle.pir import Value
from paddle.utils import inplace_utils

from graphq.check.original import Hosted
from graphq.errors import GraphqError, Untraceable
from graphq.frontends.calls import Call
from graphq.frontends.converting.values import symbolic
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.eager import PADDLE, own_python
from graphq.frontends.paddle.marks import STUBS, static_forward
from graphq.frontends.paddle.tracing.blocks import BlockReader
from graphq.frontends.paddle.tracing.cells import recurrent_layers
from graphq.frontends.paddle.tracing.names import layer_of
from graphq.frontends.paddle.tracing.scalars import EXACT_OPS
from graphq.ir import Array, Dim, Graph, Guard, Node, TensorType, ancestors, ops
from graphq.ir.reference import values_of
from graphq.ir.size import symbol, symbols
from graphq.isolation import patched, quiet
from graphq.signature import split

_STATIC_SHAPE, _STATIC_HASH = Value.shape, Value.__hash__
_KNOWS_STATIC_MODE = ("paddle.", "graphq.frontends.", "graphq.export.", "graphq.training.")
_ONE_RESULT_A_ROW = ("unbind", "unstack")
_EXCEPT = "paddle.vision.models"
_WHY = (
    "The model's Python code decided something from a size, and this input would decide "
    "otherwise; quantize again with an example of this size"
)


@dataclass(frozen=True)
class Recording:
    """``result`` has a slot for each output, and ``stubbed`` the stub that a node passed.

    The graph's last outputs are the new values of the inputs at ``updates``.
    """

    graph: Graph
    result: Any
    stubbed: Mapping[Node, str]
    updates: tuple[int, ...]


def record(
    model: Any, path: str, call: Call, inputs: list[Node], known: dict[str, int], hosted: Hosted
) -> Recording:
    """``model``, which its parent knows as ``path``, on ``inputs``."""
    recorder, model = _Recorder(inputs, known), PADDLE.twin(model, same_weights=True)
    with own_python(), quiet(), pir.building(recorder.program), recorder.listening():
        values = [pir.data(node.attrs["name"], node.type) for node in inputs]
        for name, layer in model.named_sublayers(path, include_self=True):
            recorder.enter(name, layer)
        result, leaves = split(call.bound(model, values)(), PADDLE.tensors)
        outputs = [recorder.as_value(leaf) for leaf in leaves]
        for index, value in enumerate(outputs):
            paddle._C_ops.fetch(value, f"output_{index}", index)
    reader = BlockReader(inputs, recorder.parameters, known, hosted=hosted)
    reader.paths = recorder.paths
    for op, layer in recorder.ops():
        reader.read(op, layer or layer_of(op))
    guards = tuple(dict.fromkeys(recorder.guards))
    updates = tuple(i for i, value in enumerate(values) if reader.node(value) is not inputs[i])
    outputs += [values[index] for index in updates]
    graph = Graph(tuple(inputs), tuple(map(reader.node, outputs)), guards)
    return Recording(graph, result, {reader.node(x): name for x, name in recorder.stubs}, updates)


class _Recorder:
    def __init__(self, inputs: list[Node], known: dict[str, int]) -> None:
        self.program = paddle.pir.Program()
        self.block = self.program.global_block()
        self.parameters: dict[str, Array] = {}
        self.paths: dict[str, str] = {}
        self.guards: list[Guard] = []
        self.stubs: list[tuple[Any, str]] = []
        self._reader = BlockReader(inputs, self.parameters, known, growing=True)
        self._read = 0
        self._reading = False
        self._tensors: dict[int, tuple[Any, Any]] = {}
        self._path = [""]
        self._starts: dict[int, str] = {}

    def ops(self) -> Iterator[tuple[Any, str]]:
        layer = ""
        for index, op in enumerate(self.block.ops):
            layer = self._starts.get(index, layer)
            yield op, layer

    def enter(self, path: str, layer: Any) -> None:
        """Give ``layer`` static parameters, and its ops its name."""
        if isinstance(layer, PirTranslatedLayer):  # its program asks for them by name
            self.parameters.update({x.name: x.numpy() for x in layer.state_dict().values()})
        for tensors in (layer._parameters, layer._buffers):
            tensors.update({name: self.as_value(tensor) for name, tensor in tensors.items()})
        self.paths.update(dict.fromkeys(self.parameters.keys() - self.paths.keys(), path))

        def named(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            self._path.append(path)
            self._starts[self.block.num_ops()] = path
            try:
                result = function(*args, **kwargs)
                if isinstance(layer, STUBS):
                    self.stubs.append((result, path))
                return result
            finally:
                self._path.pop()
                self._starts[self.block.num_ops()] = self._path[-1]

        # The second runs the hooks around the first, which may also be called directly.
        vars(layer).update(
            forward=partial(named, static_forward(layer)),
            _dygraph_call_func=partial(named, layer._dygraph_call_func),
        )

    def as_value(self, tensor: Any) -> Any:
        if not isinstance(tensor, paddle.Tensor) or not tensor._is_initialized():
            return tensor
        if id(tensor) not in self._tensors:
            name, array = f"graphq.parameter.{len(self._tensors)}", tensor.numpy()
            array.flags.writeable = False
            self.parameters[name] = array
            tensor_type = TensorType(pir.numpy_dtype(tensor.dtype), array.shape)
            self._tensors[id(tensor)] = tensor, pir.data(name, tensor_type)
        return self._tensors[id(tensor)][1]

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Paddle has no hook on a static tensor or its ops, so its own classes are patched."""
        methods: Mapping[str, Any] = {
            "shape": property(self._shape),
            "__bool__": lambda value: self._truth(self._node(value)),
            "__hash__": lambda value: self._hash(value, _called_by_user()),
            "__int__": lambda value: int(self._fixed(self._node(value)).item()),
            "__index__": lambda value: self._fixed(self._node(value)).item().__index__(),
            "__float__": lambda value: float(self._fixed(self._node(value)).item()),
            "item": lambda value, *at: self._fixed(self._node(value)).item(*at),
            "numpy": lambda value: self._fixed(self._node(value)).copy(),
            "tolist": lambda value: self._fixed(self._node(value)).tolist(),
            "view": lambda value, *shape: value.reshape(*shape),
        }
        counted = {x: partial(self._counted, getattr(paddle._C_ops, x)) for x in _ONE_RESULT_A_ROW}
        with (
            patched(Value, **methods),
            # In static mode Paddle looks up `add` for `add_` with eval, and loses the change.
            patched(inplace_utils, eval=_in_place, check_view_value=lambda x: False),
            patched(paddle._C_ops, **counted, **EXACT_OPS),
            recurrent_layers(self.as_value),
            to_static_mode_guard(True),
            paddle.pir.core.static_op_arg_cast_guard(self.as_value),
        ):
            yield

    def _node(self, value: Any) -> Node:
        if self._read < self.block.num_ops():
            fresh, self._read = self.block.ops[self._read :], self.block.num_ops()
            with patched(self, _reading=True):
                for op in fresh:
                    self._reader.read(op)
        return self._reader.node(value)

    def _shape(self, value: Any) -> list[Any]:
        static: list[Any] = _STATIC_SHAPE.__get__(value)
        if -1 not in static or self._reading:
            return static
        if _called_by_user():
            return self._sizes(value)
        # After a reshape to run-time sizes, Paddle may have lost the channels that it needs.
        if len(static) > 1 and static[1] == static[-1] == -1:
            return [size if isinstance(size, int) else -1 for size in self._node(value).shape]
        return static

    def _hash(self, value: Any, by_user: bool) -> int:
        """A size that is looked up in a table must be a number, so the trace starts again."""
        is_scalar = value.is_dense_tensor_type() and not _STATIC_SHAPE.__get__(value)
        if by_user and is_scalar and symbolic(self._node(value)) is not None:
            raise GraphqError("its Python code uses a size as a key")
        return int(_STATIC_HASH(value))

    def _sizes(self, value: Any) -> list[Any]:
        shape = self._node(value).shape
        sizes = paddle.shape(value)
        return [size if isinstance(size, int) else sizes[i] for i, size in enumerate(shape)]

    def _counted(self, op: Callable[..., Any], x: Any, axis: int, *count: int) -> Any:
        """``op`` has a result for each row, and aborts the process if their number is unknown."""
        if not isinstance(x, Value):  # another thread's call
            return op(x, axis, *count)
        shape = _STATIC_SHAPE.__get__(x := paddle.assign(x))
        shape[axis] = int(self._sizes(x)[axis])
        pir.set_shape(x, shape)
        return op(x, axis, *[shape[axis]] * len(count))

    def _example(self, size: Dim) -> int:
        value = self._reader.example(size)
        if value is None:
            raise GraphqError("its Python code reads the size of an op that graphq does not know")
        return value

    def _holds(self, left: Dim, relation: str, right: Dim) -> None:
        if not isinstance(left - right, int):
            self.guards.append(Guard(left, relation, right, _WHY))

    def _truth(self, node: Node) -> bool:
        if node.op is ops.logical_not:
            return not self._truth(node.inputs[0])
        compared = node.op in (ops.equal, ops.less, ops.less_equal)
        sides = [symbolic(x) for x in (node.inputs if compared else [node])]
        pair = [side.item() for side in sides if side is not None and side.size == 1]
        if len(pair) != len(sides):
            return bool(self._fixed(node))
        a, b = pair if compared else (pair[0], 0)
        if node.op in (ops.less, ops.less_equal):
            a = a + 1 if node.op is ops.less else a
            ordered = self._example(a) <= self._example(b)
            self._holds(*((b, ">=", a) if ordered else (a, ">=", b + 1)))
            return ordered
        same = self._example(a) == self._example(b)
        self._holds(a, "==" if same else "!=", b)
        return same == compared

    def _fixed(self, node: Node) -> Array:
        """The value that ``node`` has for the example, which it must then always have."""
        if (values := symbolic(node)) is not None:
            example: Callable[[Any], Any] = np.vectorize(self._example, [node.dtype])
            for size in values.flat:
                self._holds(size, "==", self._example(size))
            return np.asarray(example(values))
        needed = ancestors([node])
        if any(x.op is ops.input_ for x in needed):
            where = f"layer {self._path[-1]!r}" if self._path[-1] else "the model"
            raise Untraceable(
                f"The Python code of {where} reads the values of a tensor, so it is not one graph."
            )
        sizes = [*(n for x in needed for n in x.shape), *_size_values(needed)]
        for name in sorted(set().union(*map(symbols, sizes))):
            self._holds(symbol(name), "==", self._example(symbol(name)))
        return np.asarray(values_of([node], {}, self._reader.known)[0])


def _called_by_user() -> bool:
    """Whether the caller's caller is code that was written for dynamic mode.

    Paddle's own code reads the same properties and needs their static answers, and nothing but the
    stack tells the two apart.
    """
    frame: Any = inspect.currentframe()
    module: str = frame.f_back.f_back.f_globals.get("__name__", "")
    return not module.startswith(_KNOWS_STATIC_MODE) or module.startswith(_EXCEPT)


def _in_place(name: str) -> Callable[..., Any]:
    function = pkgutil.resolve_name(name)

    def run(x: Any, *args: Any, **kwargs: Any) -> Any:
        paddle._C_ops.assign_out_(function(x, *args, **kwargs), x)
        return x

    return run


def _size_values(nodes: list[Node]) -> list[Dim]:
    return [node.attrs["value"] for node in nodes if node.op is ops.size]
