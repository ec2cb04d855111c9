"""What takes the place of a value that a result does not keep, such as a float weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NoReturn, Self

from graphq.errors import GraphqError

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
USES = (
    *(side + name for name in _OPERATORS for side in ("", "r")),
    *("neg", "abs", "invert", "lt", "le", "gt", "ge", "bool", "int", "float", "index"),
    *("array", "dlpack", "call", "iter", "contains", "getitem", "setitem"),
)


class Absent:
    """Any use of it raises a ``GraphqError`` that says ``why``."""

    def __init__(self, why: str) -> None:
        self._why = why

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphqError(self._why)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A model can be moved and cast, which changes nothing."""
        return self

    cpu = float = half = double = bfloat16 = to

    def is_floating_point(self) -> bool:
        return True

    def is_complex(self) -> bool:
        return False

    def dim(self) -> int:
        return 0

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ == "_has_compatible_shallow_copy_type":  # asked by Module.to
            return True
        given = [*args, *(kwargs or {}).values()]
        given += [x for items in given if isinstance(items, list | tuple) for x in items]
        raise GraphqError(next(x for x in given if isinstance(x, Absent))._why)

    def __repr__(self) -> str:
        return f"<absent: {self._why}>"


for _name in USES:
    setattr(Absent, f"__{_name}__", Absent.refuse)


class AbsentWeight(Absent):
    """It still has a shape, a type and a device, which code asks of weights to make its inputs."""

    grad, requires_grad, stop_gradient = None, False, True

    def __init__(self, why: str, shape: Any, dtype: Any, device: Any) -> None:
        super().__init__(why)
        self.shape, self.ndim, self.dtype, self.device = shape, len(shape), dtype, device

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, values: Any) -> None:
        if values is not self:
            self.refuse()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            self.refuse()
        return self

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return int(self.shape[0])

    def is_floating_point(self) -> bool:
        return "float" in str(self.dtype)
