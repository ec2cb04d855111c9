"""The names by which transformers calls a model that writes text."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

from graphq.decoding.steps import Roles
from graphq.frontends.calls import Call
from graphq.signature import Slot

CACHES = ("cache", "past_key_values")
ENCODED = "encoder_last_hidden_state"


def can_generate(model: Any) -> bool:
    return any(cls.__name__ == "GenerationMixin" for cls in type(model).__mro__)


@dataclass(frozen=True)
class Keywords:
    """The decoder's own start with ``prefix``. ``inputs`` are the graph's, in order."""

    prefix: str
    cache: str
    inputs: tuple[str, ...]
    roles: Roles

    @classmethod
    def of(cls, call: Call) -> Self | None:
        """For a call that gives the logits of each token, and nothing else of the decoder's."""
        cache = next((name for name in CACHES if name in call.parameters.parameters), None)
        results = list(call.result) if isinstance(call.result, dict) else []
        if cache is None or call.updates or results not in (["logits"], ["logits", ENCODED]):
            return None
        prefix, inputs = "decoder_" * (ENCODED in results), tuple(call.input_names)
        ids, mask = f"{prefix}input_ids", f"{prefix}attention_mask"
        settings = {k: v for k, v in call.signature.arguments.items() if not isinstance(v, Slot)}
        if ids not in inputs or any(v for k, v in settings.items() if k != "return_dict"):
            return None
        others = [name for name in inputs if name.startswith(prefix) and name not in (ids, mask)]
        if not set(others) <= {f"{prefix}position_ids", f"{prefix}token_type_ids"}:
            return None
        tokens = tuple(map(inputs.index, (ids, *others)))
        roles = Roles(tokens, inputs.index(mask) if mask in inputs else None, 1 if prefix else None)
        return cls(prefix, cache, inputs, roles)

    @property
    def ids(self) -> str:
        return f"{self.prefix}input_ids"

    @property
    def mask(self) -> str:
        return f"{self.prefix}attention_mask"

    @property
    def positions(self) -> str:
        return f"{self.prefix}position_ids"

    @property
    def encoders(self) -> list[str]:
        """The inputs that are not the decoder's."""
        return [name for name in self.inputs if not name.startswith(self.prefix)]
