"""What torch and Paddle each do their own way, when a user's model is copied, watched and run."""

from __future__ import annotations

import copy
import enum
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

from graphq.errors import GraphqError
from graphq.frontend import Marks
from graphq.frontends.twins import Twins
from graphq.ir import Array

if TYPE_CHECKING:
    from graphq.frontends.calls import Call

PLAIN: tuple[type, ...] = (bool, int, float, complex, str, bytes, type(None), enum.Enum)


class Format(NamedTuple):
    """How the user's model takes one of its inputs, which a graph may take in another dtype."""

    dtype: Any
    device: Any = None


class Framework(ABC):
    """``tensors`` are the classes that stand for an input or a result, and ``plain`` constants."""

    twins: Twins
    tensors: tuple[type, ...]
    plain = PLAIN
    host: Any = "cpu"

    @abstractmethod
    def array(self, tensor: Any) -> Array:
        """The values of one of the ``tensors``, with no copy where none is needed."""

    @abstractmethod
    def tensor(self, array: Array, format: Format) -> Any:
        """It shares nothing with ``array``."""

    @abstractmethod
    def typed(self, array: Array, dtype: str) -> Any:
        """A new tensor on the CPU, of the dtype with this name."""

    @abstractmethod
    def refilled(self, tensor: Any, array: Array) -> Any:
        """A new tensor or parameter like ``tensor``, on the CPU and with other values."""

    @abstractmethod
    def formats(self, model: Any, leaves: Sequence[Any]) -> tuple[list[Format], list[Format]]:
        """Of these inputs: as they are, and with float64 in the model's usual float type."""

    @abstractmethod
    def inference(self) -> AbstractContextManager[Any]:
        """Ops run at once and without gradients, whatever the caller has set, and none traces."""

    @abstractmethod
    def seeded(self) -> AbstractContextManager[Any]:
        """Random ops draw the same numbers each time, and then carry on where they were."""

    @abstractmethod
    def layers(self, model: Any, path: str = "", duplicates: bool = False) -> dict[str, Any]:
        """``model`` at ``path`` and all within it, each parent before its children."""

    @abstractmethod
    def parameters(self, layer: Any) -> dict[str, Any]:
        """Its own, without those of its children."""

    @abstractmethod
    def watch(self, layer: Any, enter: Callable[..., None], leave: Callable[..., Any]) -> None:
        """Hook ``enter(layer, args, kwargs)`` first, and ``leave(layer, args, result)`` last."""

    @abstractmethod
    def is_on_host(self, model: Any) -> bool:
        """Whether all its weights are on the CPU."""

    @abstractmethod
    def version(self, tensor: Any) -> int:
        """It goes up with each write in place."""

    @abstractmethod
    def explained(self, error: Exception) -> str:
        """An error of the model's own, to follow a sentence: where, a colon, and why."""

    @abstractmethod
    def marks(self, model: Any, call: Call, arrays: Sequence[Array]) -> Marks: ...

    def uses(self, layers: Iterable[Any]) -> AbstractContextManager[Mapping[Any, int] | None]:
        """The multiply-adds done meanwhile with each layer's weights, if ops can be watched."""
        return nullcontext()

    def forward_signature(self, model: Any) -> inspect.Signature:
        return inspect.signature(self.twins.unwrapped(model.forward))

    def compute_alike(self, hollow: Any, inputs: Sequence[Any], calls: Sequence[Any]) -> bool:
        """Whether each ``call(model, tensors)`` is known to run the same ops."""
        return False

    def is_blank(self, tensor: Any) -> bool:
        """Whether it has a shape, but no values."""
        return False

    def tensor_of(self, array: Array) -> Any:
        """A tensor of the array's type on the CPU, which may keep ``array`` as its memory."""
        return self.typed(array, array.dtype.name)

    def result_array(self, tensor: Any) -> Array:
        """A result may be of a kind that no input may."""
        return self.array(tensor)

    def weights(self, layer: Any) -> list[Any]:
        return [x for x in self.parameters(layer).values() if x.ndim >= 2]

    def classes(self, model: Any, path: str = "") -> dict[str, type]:
        return {name: type(x) for name, x in self.layers(model, path, duplicates=True).items()}

    def learns(self, layer: Any) -> bool:
        """Whether a call may change it, or answer otherwise than at inference."""
        return bool(layer.training)

    def is_plain(self, value: Any) -> bool:
        if type(value) in (tuple, list):
            return all(map(self.is_plain, value))
        if type(value) is dict:
            return self.is_plain(list(value.items()))
        return isinstance(value, self.plain)

    def twin(self, model: Any, same_weights: bool = False) -> Any:
        """A private ``model`` in eval mode. With ``same_weights``, it must not change those."""
        with self.inference():
            shared = {id(x): x for x in model.parameters() if same_weights}
            return self._in_eval_mode(self.twins.of(model, shared))

    def copied(self, model: Any, replacements: Mapping[str, Any] = {}) -> Any:
        """A deep copy, with ``replacements`` for the layers at their paths under every name."""
        layers = self.layers(model)
        memo = {id(layers[path]): new for path, new in replacements.items()}
        with self.inference():
            # A reparametrised weight is a computed tensor, which neither framework will copy.
            for _, value in self.twins.contents(model):
                if issubclass(type(value), self.twins.tensor) and not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
            try:
                return copy.deepcopy(model, memo)
            except Exception as error:
                raise GraphqError(
                    f"Cannot copy the model ({error}); remove that attribute, or give it a "
                    "__deepcopy__."
                ) from error

    def assembled(self, model: Any, replacements: Mapping[str, Any]) -> Any:
        """Such a copy, for inference."""
        return self._in_eval_mode(self.copied(model, replacements))

    def _in_eval_mode(self, model: Any) -> Any:
        for layer in self.layers(model).values():
            layer.training = False
        return model
