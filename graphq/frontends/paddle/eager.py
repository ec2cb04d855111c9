"""Paddle's own ways to copy, watch and run a user's Layer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle
from paddle.base.framework import EagerParamBase
from paddle.jit.dy2static.program_translator import ProgramTranslator, StaticFunction

from graphq.errors import GraphqError
from graphq.frontend import Marks
from graphq.frontends.calls import Call
from graphq.frontends.framework import Format, Framework
from graphq.frontends.paddle import pir
from graphq.frontends.twins import Twins
from graphq.ir import DOUBLE, FLOAT, Array
from graphq.ir.floats import as_input
from graphq.isolation import TURN, python_seeded


def _cloned(tensor: Any) -> Any:
    if not tensor._is_initialized():
        return tensor
    new = tensor.detach().clone()
    if isinstance(tensor, EagerParamBase):
        new = EagerParamBase.from_tensor(new, name=tensor.name)
    new.name, new.stop_gradient = tensor.name, tensor.stop_gradient  # a loaded program asks by name
    return new


def _bytes(tensor: Any) -> Array:
    return np.asarray(tensor.numpy() if tensor._is_initialized() else 0)


def _scramble(tensor: Any) -> None:
    with inference():
        new = tensor + 1000 if tensor.is_floating_point() else (tensor == 0).astype(tensor.dtype)
        tensor.set_value(new)


def _unwrapped(value: Any) -> Any:
    return value.dygraph_function if issubclass(type(value), StaticFunction) else value


@contextmanager
def own_python() -> Iterator[None]:
    """``to_static`` leaves the model's code as it is, and no other thread traces."""
    with TURN:
        was_enabled = ProgramTranslator().enable_to_static
        paddle.jit.enable_to_static(False)
        try:
            yield
        finally:
            paddle.jit.enable_to_static(was_enabled)


@contextmanager
def inference() -> Iterator[None]:
    with own_python(), pir.eager():
        yield


class _Paddle(Framework):
    twins = Twins(
        paddle.nn.Layer,
        paddle.Tensor,
        ("_sub_layers", "_parameters", "_buffers"),
        _cloned,
        _bytes,
        _scramble,
        unwrapped=_unwrapped,
    )
    tensors = (paddle.Tensor, paddle.pir.Value, np.ndarray)
    inference = staticmethod(inference)

    def array(self, tensor: Any) -> Array:
        if isinstance(tensor, paddle.Tensor):
            # Paddle would give bfloat16 as its bits, in uint16.
            widened = tensor.astype("float32") if tensor.dtype == paddle.bfloat16 else tensor
            array: Array = widened.numpy()
            return array
        if isinstance(tensor, paddle.pir.Value):
            raise GraphqError(
                "graphq's kernels need a tensor's values, so a static program cannot hold them; "
                "use graphq.export for a Paddle program, or graphq.save."
            )
        return np.asarray(tensor)

    def is_on_host(self, model: Any) -> bool:
        with inference():  # static mode cannot list a Layer's parameters
            return all(self.is_blank(x) or x.place.is_cpu_place() for x in model.parameters())

    def is_blank(self, tensor: Any) -> bool:
        return not tensor._is_initialized()

    def tensor(self, array: Array, format: Format) -> Any:
        return paddle.to_tensor(as_input(array, format.dtype))

    def typed(self, array: Array, dtype: str) -> Any:
        return paddle.to_tensor(array, place=paddle.CPUPlace()).astype(dtype)

    def refilled(self, tensor: Any, array: Array) -> Any:
        new = paddle.to_tensor(array, place=paddle.CPUPlace()).astype(tensor.dtype)
        return EagerParamBase.from_tensor(new) if isinstance(tensor, EagerParamBase) else new

    def formats(self, model: Any, leaves: Sequence[Any]) -> tuple[list[Format], list[Format]]:
        """These are for floats alone: any other input keeps its dtype."""
        given = [Format(DOUBLE if "float64" in str(x.dtype) else FLOAT) for x in leaves]
        return given, [Format(FLOAT)] * len(given)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        generator = paddle.base.core.default_cpu_generator()
        with python_seeded():
            state = generator.get_state()
            generator.manual_seed(1)
            try:
                yield
            finally:
                generator.set_state(state)

    def layers(self, model: Any, path: str = "", duplicates: bool = False) -> dict[str, Any]:
        return dict(model.named_sublayers(path, include_self=True, remove_duplicate=not duplicates))

    def parameters(self, layer: Any) -> dict[str, Any]:
        return {name: x for name, x in layer._parameters.items() if x is not None}

    def watch(self, layer: Any, enter: Callable[..., None], leave: Callable[..., Any]) -> None:
        layer.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
        layer.register_forward_post_hook(leave)

    def version(self, tensor: Any) -> int:
        return int(tensor.inplace_version)

    def explained(self, error: Exception) -> str:
        return f": {pir.summary(error)}"

    def marks(self, model: Any, call: Call, arrays: Sequence[Array]) -> Marks:
        """Paddle's quantizers leave a layer with ``skip_quant = True`` in float."""
        layers = self.layers(model, duplicates=True)
        return {path: None for path, x in layers.items() if getattr(x, "skip_quant", 0) is True}


PADDLE = _Paddle()
