"""The Layer that runs graphq's kernels."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import paddle

from graphq.errors import explains_no_memory
from graphq.frontends.calls import Call, Interface
from graphq.frontends.methods.result import Result
from graphq.ir import Array
from graphq.model import Compiled, Runner, Wrapper
from graphq.signature import filled, write_back

_CPU = paddle.CPUPlace()
_STATE = "engine"


def result_of(call: Call, outputs: list[Any], inputs: Any) -> Any:
    """The model's result, from the graph's outputs. The last of those go to its ``inputs``."""
    if call.updates and paddle.in_dynamic_mode():
        outputs = [y.clone() for y in outputs]  # one may be a view of an input's old value
        write_back(inputs, outputs, call.updates)
    return filled(call.result, outputs)


class StandIn(paddle.nn.Layer, Wrapper):
    """A Layer that is called like the user's."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self.__dict__.update(interface.attributes, _interface=interface, training=False)


class Forward:
    """A Layer's ``forward``. It does not refer to the Layer, which is so freed when dropped."""

    def __init__(self, interface: Interface, runner: Runner) -> None:
        self.interface, self.runner = interface, runner

    @property
    def __signature__(self) -> inspect.Signature:
        return self.interface.call.parameters

    @explains_no_memory
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = self.interface.call.leaves(args, kwargs)
        results = self.runner(self.interface.arrays(given))
        return result_of(self.interface.call, list(map(_tensor, results)), given)


class QuantizedLayer(Result, StandIn):
    """For inference, in dynamic mode. Its state dict is a .graphq file, as one uint8 tensor."""

    def __init__(self, interface: Interface, runner: Runner) -> None:
        super().__init__(replace(interface, attributes={}) if interface.shell else interface)
        self._start(interface, Forward(interface, runner))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        interface, state = self._state()
        return QuantizedLayer, (interface, self._runner), state

    def _state_dict_impl(
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> dict[str, Any]:
        """Paddle both saves and loads through this, in a parent too. It loads without hooks."""
        destination = {} if destination is None else destination
        if self._compiled and use_hook:
            state = _tensor(np.frombuffer(self._saved(self._compiled), np.uint8))
            destination[structured_name_prefix + _STATE] = state
        elif self._compiled:
            destination[structured_name_prefix + _STATE] = _Receiver(self, self._compiled)
        for name, child in self._sub_layers.items():
            prefix = f"{structured_name_prefix}{name}."
            child._state_dict_impl(destination, structured_name_prefix=prefix, use_hook=use_hook)
        return destination


class _AnyLength:
    def __eq__(self, other: object) -> bool:
        return True


class _Receiver:
    """Takes a parameter's place in ``set_state_dict``, which would skip one of another length."""

    name = _STATE
    shape = (_AnyLength(),)

    def __init__(self, layer: QuantizedLayer, compiled: Compiled) -> None:
        self.layer, self.compiled = layer, compiled

    def set_value(self, state: Any) -> None:
        self.layer._restore(self.compiled, np.asarray(state).tobytes())


def _tensor(y: Array) -> Any:
    """A tensor on the array's own memory."""
    return paddle.Tensor(y if y.flags.carray else y.copy(), _CPU, False, True)
