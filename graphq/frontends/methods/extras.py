"""Keywords and keys that the example did not have, and that may mean nothing to the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeAlias

from graphq.errors import GraphqError
from graphq.frontends.methods.shell import Shell
from graphq.frontends.methods.spies import Spy, armed, can_be_spied
from graphq.signature import children_of, filled, rebuilt, slots, split

if TYPE_CHECKING:
    from graphq.frontends.calls import Call

Keys: TypeAlias = tuple[Any, ...]


class Extras:
    """The model's own code is asked once for each set of them, on tensors with no values."""

    def __init__(self, call: Call, shell: Shell) -> None:
        self._call, self._shell = call, shell
        self._are_ignored: dict[frozenset[Keys], bool] = {}

    def leaves(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any] | None:
        """Those of the call without its extras, if it has any and the model ignores them all."""
        call, extras = self._call, dict[Keys, Any]()
        given = dict(zip(call.signature.positional, args, strict=False)) | dict(kwargs)
        if len(given) < len(args) + len(kwargs):
            return None
        given = {k: v for k, v in given.items() if k in call.arguments or not call.is_idle(k, v)}

        def dropped(keys: Keys, value: Any) -> tuple[()]:
            extras[keys] = value
            return ()

        bare = _changed(call.arguments, given, dropped)
        if not extras or not all(can_be_spied(call.framework, x) for x in extras.values()):
            return None
        try:
            leaves = call.leaves((), bare)
        except GraphqError:
            return None
        if (key := frozenset(extras)) not in self._are_ignored:
            self._are_ignored[key] = self._ignores(given, bare, len(args))
        return leaves if self._are_ignored[key] else None

    def _ignores(self, given: Mapping[str, Any], bare: Mapping[str, Any], positional: int) -> bool:
        framework, spies = self._call.framework, list[Spy]()

        def spied(keys: Keys, value: Any) -> tuple[Spy]:
            spies.append(Spy())
            return (spies[-1],)

        def results(template: Any, model: Any, tensors: Sequence[Any]) -> list[Any]:
            kwargs = filled(template, tensors)
            names = self._call.signature.positional[:positional]
            args = [kwargs.pop(name) for name in takewhile(bare.__contains__, names)]
            with armed(spies):
                result = model(*args, **kwargs)
            return split(result, framework.tensors)[1]

        without, tensors = split(bare, framework.tensors)
        with_spies, _ = split(_changed(self._call.arguments, given, spied), framework.tensors)
        calls = [partial(results, template) for template in (without, with_spies)]
        try:
            is_alike = framework.compute_alike(self._shell.model, tensors, calls)
        except Exception:  # a spy's refusal, or code that needs a tensor's values
            return False
        return is_alike and not any(spy.uses for spy in spies)


def _changed(
    expected: Any, given: Any, change: Callable[[Keys, Any], Collection[Any]], keys: Keys = ()
) -> Any:
    """``given``, where ``change`` gives one value or none for each key that ``expected`` lacks."""
    wanted, found = children_of(expected), children_of(given)
    if wanted is None or found is None or not slots(expected):
        return given
    children = {}
    for key, child in found.items():
        if key in wanted:
            children[key] = _changed(wanted[key], child, change, (*keys, key))
        elif isinstance(given, Mapping):
            children.update((key, value) for value in change((*keys, key), child))
        else:
            children[key] = child
    return children if isinstance(given, Mapping) else rebuilt(given, children)
