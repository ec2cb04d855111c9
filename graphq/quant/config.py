"""How one layer is quantized."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from graphq.errors import GraphqError
from graphq.ir import ACTIVATION, WEIGHT, Encoding
from graphq.ir.encoding import NIBBLE
from graphq.quant.observers import BY_NAME, Observer

_CHOICES: dict[str, tuple[Any, ...]] = {
    "activation_bits": (8, 16, None),
    "activation_observer": ("auto", *BY_NAME),
    "activation_granularity": ("auto", "tensor", "channel", "row", "example"),
    "activation_symmetric": (False, True),
    "weight_bits": (4, 8, 16, None),
    "weight_observer": tuple(BY_NAME),
    "weight_granularity": ("channel", "tensor"),
    "weight_symmetric": (True, False),
    "bias_correction": (True, False),
}
_WITH_NIBBLES = {
    "weight_observer": "minmax",
    "weight_granularity": "channel",
    "weight_symmetric": True,
}


@dataclass(frozen=True, kw_only=True)
class QConfig:
    """The settings of a layer that runs in integers. docs/layers.md describes each.

    A width of None is 8 bits, unless accuracy calls for more. One that is given never changes,
    but that weights of 4 bits stay at 8 where they must.
    """

    activation_bits: Literal[8, 16] | None = None
    activation_observer: str | Observer = "auto"
    activation_granularity: Literal["auto", "tensor", "channel", "row", "example"] = "auto"
    activation_symmetric: bool = False
    weight_bits: Literal[4, 8, 16] | None = None
    weight_observer: str | Observer = "minmax"
    weight_granularity: Literal["channel", "tensor"] = "channel"
    weight_symmetric: bool = True
    bias_correction: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if any(type(value) is type(choice) and value == choice for choice in choices):
                continue
            allowed = ", ".join(map(repr, choices))
            if name.endswith("observer"):
                if isinstance(value, Observer) and not isinstance(value, type):
                    continue
                allowed += ", or an instance with observe, merge and range methods"
            raise GraphqError(f"{name} cannot be {value!r}; use one of {allowed}.")
        for name, only in _WITH_NIBBLES.items():
            if self.weight_bits == 4 and getattr(self, name) != only:
                raise GraphqError(
                    f"Weights of 4 bits find a scale for each group of inputs; leave {name} out, "
                    "or use 8 bits."
                )

    @property
    def activation_encoding(self) -> Encoding:
        """What shares a scale is chosen later, for each tensor."""
        return replace(ACTIVATION, bits=self.activation_bits or ACTIVATION.bits)

    @property
    def weight_encoding(self) -> Encoding:
        if self.weight_bits == NIBBLE.bits:
            return NIBBLE
        bits = self.weight_bits or WEIGHT.bits
        return replace(WEIGHT, bits=bits, sharing=self.weight_granularity)

    @classmethod
    def portable(cls, **settings: Any) -> QConfig:
        """One fixed scale for each activation, which is all that other runtimes can fuse."""
        return cls(activation_granularity="tensor", **settings)
