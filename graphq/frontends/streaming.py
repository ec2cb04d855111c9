"""Finding out how a model carries tensors from call to call, so that one graph can do the same.

The model is asked, on a twin. Whatever it can do and a graph could not is ``Unfit``.
"""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypeAlias

import numpy as np

from graphq.caching import cached_property
from graphq.check.inputs import varied
from graphq.check.streams import State, completed, shape_for
from graphq.frontends.calls import Call
from graphq.frontends.eager import dtype_name
from graphq.frontends.framework import Format, Framework
from graphq.frontends.methods.absent import Absent
from graphq.frontends.methods.carried import Attributes
from graphq.frontends.methods.masks import answer, same
from graphq.frontends.methods.shell import joined
from graphq.frontends.methods.tensors import arrays_of
from graphq.ir import Array
from graphq.signature import Carried

_Inputs: TypeAlias = list[Array]
_Axis: TypeAlias = tuple[int, int]  # an input, and an axis of that
_WIDE = (7, 5, 3, 11, 13, 17)  # for each axis of 1, which tracing would take for a fixed one
_MOST_GUESSES = 64


class Unfit(Exception):
    """Why the state stays with the model's own code, to follow "as"."""


@dataclass(frozen=True)
class Functional(Call):
    """A call that takes the ``state`` after its own inputs, and leaves the model as it was.

    It returns a pair: the model's result, and the new state.
    """

    @cached_property
    def input_names(self) -> list[str]:
        return [*as_call(self, Call).input_names, *(f"self.{x.label}" for x in self.state)]

    def bound(self, model: Any, tensors: Sequence[Any]) -> Callable[[], Any]:
        call = super().bound(model, tensors)
        attributes = Attributes(self.framework, model, self.state)

        def run() -> Any:
            before = attributes.get()
            attributes.set([x.clone() for x in tensors[-len(self.state) :]])
            try:
                return call(), attributes.get()
            finally:
                attributes.set(before)

        return run


def as_call(call: Call, kind: type[Call], **changes: Any) -> Call:
    return kind(**{field.name: getattr(call, field.name) for field in fields(call)} | changes)


@dataclass(frozen=True)
class Streaming:
    """``start`` is the state that the model has now. The others are inputs and then a state.

    ``widest`` is the ``example`` with no axis of 1 that could be another size. The model takes all
    the ``others``. Its calls also write the attributes ``unread``, which are no state.
    """

    carried: tuple[Carried, ...]
    start: State
    example: _Inputs
    widest: _Inputs
    others: Sequence[_Inputs]
    unread: set[str]

    def functional(self, call: Call) -> Call:
        host, state = call.framework.host, self.example[-len(self.carried) :]
        formats = [Format(call.framework.tensor_of(x.copy()).dtype, host) for x in state]
        return as_call(call, Functional, state=self.carried, formats=(*call.formats, *formats))


def streaming_of(model: Any, call: Call, arrays: _Inputs) -> Streaming | None:
    """None if calls of ``model`` write no tensor that it holds."""
    framework = call.framework
    twin = framework.twin(model)
    # Zeros may leave a state of zeros, which could not be told from None.
    first, second = varied(arrays, 1, integers=False), varied(arrays, 2, integers=False)
    if answer(twin, call, first) is None:
        return None
    carried, overwrites = _written(twin, call, second)
    unread = {x.name for x in carried if _is_unread(twin, call, first, x)}
    if not (carried := [x for x in carried if x.name not in unread]):
        return None
    attributes = Attributes(framework, twin, carried)
    state = [framework.array(x).copy() for x in attributes.get()]
    probe = _Probe(attributes, twin, call, carried, first, state)
    if not probe.is_steady(first, state):
        raise Unfit("its shape changes from call to call")
    widest, others = probe.find_ties()
    for inputs, values in others:
        probe.find_broadcasts(inputs, values)
    probe.find_nones()
    found = Attributes(framework, model, carried).get()
    if overwrites:
        _check_apart(framework, model, found)
    start = [x if x is None else framework.array(x).copy() for x in found]
    begun = completed(probe.carried, arrays, start)
    if [(x.shape, x.dtype) for x in begun] != [(x.shape, x.dtype) for x in state]:
        raise Unfit("its shape or its type changes with the first call")
    resized = [[*inputs, *values] for inputs, values in others]
    return Streaming(tuple(probe.carried), start, [*arrays, *state], widest, resized, unread)


def _held(framework: Framework, model: Any) -> Iterator[tuple[str, int | None, Any]]:
    """Each tensor that is a layer's attribute or in a tuple there: by name, and its position."""
    tensor = framework.twins.tensor
    for path, layer in framework.layers(model).items():
        own = vars(layer)
        for key, value in {**own, **own[framework.twins.registries[-1]]}.items():
            if isinstance(value, tensor):
                yield joined(path, key), None, value
            elif type(value) is tuple and all(isinstance(x, tensor) for x in value):
                yield from ((joined(path, key), item, x) for item, x in enumerate(value))


def _written(twin: Any, call: Call, arrays: _Inputs) -> tuple[list[Carried], bool]:
    """What one more call writes, even with the same values; and whether any of it in place."""
    framework = call.framework

    def mark(x: Any) -> tuple[Any, int, int]:
        return x, framework.version(x), zlib.crc32(framework.twins.bytes_of(x).tobytes())

    def marks() -> dict[tuple[str, int | None], tuple[Any, int, int]]:
        return {(name, item): mark(x) for name, item, x in _held(framework, twin)}

    before = marks()
    if answer(twin, call, arrays) is None or (after := marks()).keys() != before.keys():
        return [], False
    is_same = {key: after[key][0] is before[key][0] for key in after}
    names = {key[0] for key in after if not is_same[key] or after[key][1:] != before[key][1:]}
    carried = []
    for key, (x, version, _) in after.items():
        if key[0] in names:
            if (dtype := framework.array(x).dtype).name != dtype_name(x):
                raise Unfit(f"a graph has no {dtype_name(x)}")
            in_place = is_same[key] and version != before[key][1]
            carried.append(Carried(*key, dtype, tuple(x.shape), in_place))
    return carried, any(mark(old[0])[1:] != old[1:] for old in before.values())


def _is_unread(model: Any, call: Call, arrays: _Inputs, carried: Carried) -> bool:
    """Whether a call replaces it without a look, as weight norm does with a weight."""
    if carried.in_place or carried.item is not None:
        return False

    def given(value: Any) -> list[Array] | None:
        twin = call.framework.twin(model, same_weights=True)
        Attributes(call.framework, twin, [carried]).set([value])
        return answer(twin, call, arrays)

    found = given(Absent("It is read."))
    return found is not None and same(given(None) or [], found)


def _check_apart(framework: Framework, model: Any, state: Sequence[Any]) -> None:
    """The graph takes them for separate, where the model could see a write through another name."""
    memory = [x for _, x in arrays_of(framework, "", model)]
    for x in (framework.array(x) for x in state if x is not None):
        if sum(np.may_share_memory(x, other) for other in memory) > 1:
            raise Unfit("it shares memory with another of the model's tensors")


def _resized(x: Array, axis: int, size: int) -> Array:
    return x.take(np.arange(size), axis, mode="wrap")


@dataclass
class _Probe:
    """Calls of a ``twin`` from any state. Each ``find`` notes what it learns in ``carried``."""

    attributes: Attributes
    twin: Any
    call: Call
    carried: list[Carried]
    arrays: _Inputs
    state: _Inputs

    def ask(self, arrays: _Inputs, state: State) -> list[Array] | None:
        """The results and then the new state, if the model takes these."""
        framework = self.call.framework
        with framework.inference():
            self.attributes.set([x if x is None else framework.tensor_of(x.copy()) for x in state])
        if (results := answer(self.twin, self.call, arrays)) is None:
            return None
        if any(x is None for x in self.attributes.get()):
            raise Unfit("a call can leave it None")
        return [*results, *(framework.array(x).copy() for x in self.attributes.get())]

    def is_steady(self, arrays: _Inputs, state: _Inputs) -> bool:
        found = self.ask(arrays, state) or []
        return [x.shape for x in found[-len(state) :]] == [x.shape for x in state]

    def axes(self) -> Iterator[tuple[_Axis, int]]:
        """Each axis of the inputs but for repeats, with each other size to try there."""
        seen, wide = set(), itertools.cycle(_WIDE)
        for index, x in enumerate(self.arrays):
            for axis, size in enumerate(x.shape):
                if size and (axis, size) not in seen:
                    seen.add((axis, size))
                    sizes = [next(wide)] if size == 1 else [2 * size, 1]
                    yield from (((index, axis), other) for other in sizes)

    def inputs_with(self, arrays: _Inputs, where: _Axis, size: int) -> _Inputs:
        """Inputs that have one size on an axis keep having one."""
        index, axis = where
        old = self.arrays[index].shape[axis : axis + 1]
        return [
            _resized(x, axis, size) if first.shape[axis : axis + 1] == old else x
            for x, first in zip(arrays, self.arrays, strict=True)
        ]

    def state_for(self, arrays: _Inputs, carried: Sequence[Carried]) -> _Inputs:
        state = []
        for each, x in zip(carried, self.state, strict=True):
            for axis, size in enumerate(shape_for(each, arrays)):
                x = x if x.shape[axis] == size else _resized(x, axis, size)
            state.append(x)
        return state

    def guesses(self, where: _Axis) -> Iterator[list[Carried]]:
        """``carried`` with axes tied to ``where``: first none, then as many as can be."""
        yield self.carried
        size = self.arrays[where[0]].shape[where[1]]
        kinds = list(dict.fromkeys((x.shape, x.ties) for x in self.carried))
        choices = [
            [
                *(
                    [(axis, *where)]
                    for axis, n in enumerate(shape)
                    if n == size and axis not in tied
                ),
                [],
            ]
            for shape, ties in kinds
            for tied in [{tie[0] for tie in ties}]
        ]
        for chosen in itertools.islice(itertools.product(*choices), _MOST_GUESSES):
            more = dict(zip(kinds, chosen, strict=True))
            if any(chosen):
                yield [replace(x, ties=(*x.ties, *more[x.shape, x.ties])) for x in self.carried]

    def find_ties(self) -> tuple[_Inputs, list[tuple[_Inputs, _Inputs]]]:
        """The state's axes that follow an input's. It gives the widest example, and the others."""
        widest, others, settled = self.arrays, [], set[_Axis]()
        for where, size in self.axes():
            arrays = self.inputs_with(self.arrays, where, size)
            guesses = [self.carried] if where in settled else self.guesses(where)
            steady = (x for x in guesses if self.is_steady(arrays, self.state_for(arrays, x)))
            is_one = self.arrays[where[0]].shape[where[1]] == 1
            if found := next(steady, None):
                self.carried = found
                settled.add(where)
                others.append((arrays, self.state_for(arrays, found)))
                widest = self.inputs_with(widest, where, size) if is_one else widest
            elif is_one and where == (0, 0):
                raise Unfit("graphq cannot tell its shape for a larger batch")
            elif size > 1 and self.ask(arrays, self.state) is not None:
                raise Unfit("its shape changes with the input's")
        return [*widest, *self.state_for(widest, self.carried)], others

    def find_broadcasts(self, arrays: _Inputs, state: _Inputs) -> None:
        """Where the model takes a state of another size than these inputs', it must repeat that."""
        for index, each in enumerate(self.carried):
            for axis, _, _ in each.ties:
                size = state[index].shape[axis]
                for other in (1, size + 1) if size > each.shape[axis] else ():
                    given = [*state]
                    given[index] = _resized(state[index], axis, other)
                    if (found := self.ask(arrays, given)) is None:
                        continue
                    given[index] = _resized(given[index], axis, size)
                    if other != 1 or not same(found, self.ask(arrays, given) or []):
                        raise Unfit("the model itself adapts it to another size of input")
                    known = self.carried[index].broadcasts
                    self.carried[index] = replace(each, broadcasts=(*sorted({*known, axis}),))

    def find_nones(self) -> None:
        """Where the model takes None for an attribute, that must stand for zeros, at any size."""
        names = list(dict.fromkeys(each.name for each in self.carried))

        def blanked(arrays: _Inputs, some: Sequence[str]) -> State:
            pairs = zip(self.carried, self.state_for(arrays, self.carried), strict=True)
            return [None if each.name in some else x for each, x in pairs]

        def takes(some: Sequence[str]) -> bool:
            return self.ask(self.arrays, blanked(self.arrays, some)) is not None

        optional = [name for name in names if takes([name])]
        self.carried = [replace(x, may_be_none=x.name in optional) for x in self.carried]
        if optional != names and takes(names):
            raise Unfit("some of it may be None only along with the rest")
        resized = [self.inputs_with(self.arrays, *pair) for pair in self.axes()]
        trials = [(self.arrays, [name]) for name in optional]
        trials += [(arrays, optional) for arrays in (self.arrays, *resized) if optional]
        for arrays, some in trials:
            if (found := self.ask(arrays, state := blanked(arrays, some))) is not None:
                zeros = completed(self.carried, arrays, state)
                if not same(found, self.ask(arrays, zeros) or []):
                    raise Unfit("None means something other than zeros there")
