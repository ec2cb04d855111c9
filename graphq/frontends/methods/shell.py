"""A user's model without its weights: its classes, its settings, its tokenizer."""

from __future__ import annotations

import contextlib
import gc
import math
import pickle
import types
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

from graphq.frontends.framework import Framework
from graphq.frontends.methods.absent import Absent, AbsentWeight

_LARGEST_BUFFER = 2**15  # values; a larger one is a weight under another name
_SEARCHED_OBJECTS = 10_000
_FRAMEWORKS = ("torch", "paddle")
NO_WEIGHT = (
    "This needs the float weights{}, which a quantized model does not keep. To have a method run "
    "on quantized code, call it on graphq.prepare(model) before convert. Call one that changes "
    "the weights on the float model, before quantizing."
)
_STALE = (
    "The float model's forward stores {!r}, and a graph stores nothing; return that value from "
    "forward, and quantize again."
)
_HOLDS_MODEL = "{!r} holds the float model, so a quantized one does not keep it; use the float one."


@dataclass(frozen=True, eq=False)
class Shell:
    """``model`` never changes: each result runs its methods on a twin of it.

    ``stale`` names what the float model's calls write, such as a stored activation, and
    ``read`` the attributes that they were seen to read.
    """

    framework: Framework
    model: Any
    stale: tuple[str, ...] = ()
    read: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, framework: Framework, model: Any, written: Collection[str], kept: Collection[int] = ()
    ) -> Self:
        """Of the float weights it has only those whose ``id`` is in ``kept``."""
        twins = framework.twins
        with framework.inference():
            hollow = twins.of(model, dict(_replacements(framework, model, kept)))
        for layer in framework.layers(hollow).values():
            layer.training = False
        shell = cls(framework, hollow, tuple(written))
        for holder, key, absent in shell.stale_places(hollow):
            holder[key] = absent
        return shell

    def stale_places(self, model: Any) -> list[tuple[dict[str, Any], str, Absent]]:
        """Where a twin of the shell has each attribute that is, or holds, a stale value."""
        twins, places = self.framework.twins, []
        owners = dict(reversed(list(twins.contents(model)))) if self.stale else {}
        for name in self.stale:
            path, _, key = name.rpartition(".")
            while not hasattr(owners.get(path), "__dict__") or isinstance(owners[path], dict):
                path, _, key = path.rpartition(".")
            if not isinstance(owners[path], types.FunctionType | Absent):
                absent = Absent(_STALE.format(f"{path}.{key}".lstrip(".")))
                places.append((holder_of(self.framework, owners[path], key), key, absent))
        return places

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Where the user's classes do not pickle or load, a result does so without its methods."""
        try:
            return _unpickled, (pickle.dumps((self.framework, self.model, self.stale, self.read)),)
        except Exception:  # a local class, a lambda, or whatever a __getstate__ raises
            return type(None), ()


def _unpickled(data: bytes) -> Shell | None:
    with contextlib.suppress(ImportError, AttributeError):
        return Shell(*pickle.loads(data))
    return None


def is_frameworks_own(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _FRAMEWORKS


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def is_within(path: str, parent: str) -> bool:
    return not parent or f"{path}.".startswith(f"{parent}.")


def holder_of(framework: Framework, owner: Any, key: str) -> dict[str, Any]:
    """The dictionary in which ``owner`` has its attribute ``key``."""
    registries = (vars(owner).get(name, {}) for name in framework.twins.registries)
    holder: dict[str, Any] = next((found for found in registries if key in found), vars(owner))
    return holder


def _replacements(
    framework: Framework, model: Any, kept: Collection[int]
) -> Iterator[tuple[int, Any]]:
    """What the shell has in place of each tensor, and of whatever else leads to the weights."""
    twins = framework.twins
    contents = list(twins.contents(model))
    layers = [x for _, x in contents if issubclass(type(x), twins.layer)]
    layers = [x for x in layers if not isinstance(x, twins.opaque)]
    weights = {id(x) for layer in layers for x in framework.parameters(layer).values()}
    for layer in filter(lambda x: is_frameworks_own(type(x)) and framework.parameters(x), layers):
        weights.update(map(id, vars(layer)[twins.registries[-1]].values()))  # a norm's statistics
    targets = {*map(id, layers), *weights} - {id(None)}
    for name, value in contents:
        if issubclass(type(value), twins.tensor):
            size = 0 if id(value) in kept else math.prod(value.shape)
            if size > (1 if id(value) in weights else _LARGEST_BUFFER) or framework.is_blank(value):
                why = NO_WEIGHT.format(f" {name!r}")
                yield id(value), AbsentWeight(why, value.shape, value.dtype, framework.host)
            else:
                yield id(value), twins.cloned(value.cpu())
    for name, value in twins.shared(model):
        if isinstance(value, twins.opaque):
            yield id(value), (blank := twins.layer())
            vars(blank)["forward"] = Absent(NO_WEIGHT.format(f" of {name!r}"))
        elif gc.is_tracked(value) and _leads_to(value, targets):
            yield id(value), Absent(_HOLDS_MODEL.format(name))


def _leads_to(start: Any, targets: Collection[int]) -> bool:
    """Whether an object that twins share, such as an optimizer, keeps one of these alive."""
    seen, waiting = set[int](), [start]
    while waiting and len(seen) < _SEARCHED_OBJECTS:
        if id(value := waiting.pop()) in targets:
            return True
        is_code = issubclass(type(value), type | types.ModuleType | types.FunctionType)
        if id(value) not in seen and gc.is_tracked(value) and not is_code:
            seen.add(id(value))
            waiting += gc.get_referents(value)
    return False
