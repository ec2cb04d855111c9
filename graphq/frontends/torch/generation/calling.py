"""The calls that ``generate`` makes of a model and of its encoder, as steps of a decoder."""

from __future__ import annotations

import functools
import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any, Protocol, Self, TypeAlias, cast

import numpy as np
import torch

from graphq.decoding.decoder import Decoder
from graphq.decoding.observing import Observer
from graphq.decoding.rereading import SLOW, Rereader
from graphq.decoding.texts import Text, Tokens
from graphq.errors import GraphqError
from graphq.forking import NO_FORK
from graphq.frontends.calls import Interface
from graphq.frontends.torch.generation.keywords import CACHES, ENCODED, Keywords, can_generate
from graphq.ir import Array
from graphq.model import Compiled, Runner
from graphq.plain import as_array

_log = logging.getLogger("graphq")
_OF_A_STEP = (*CACHES, "encoder_outputs", "logits_to_keep", "use_cache", "cache_position")
_CARRIED = "graphq_"
_Decoder: TypeAlias = Decoder | Rereader | Observer


class Holder(Protocol):
    """Its runner changes when a state dict is loaded."""

    runner: Runner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


class Generation:
    """The decoder is made at the first call that needs it, and again for another runner."""

    def __init__(self, interface: Interface, names: Keywords) -> None:
        self._interface, self._names = interface, names
        self._made: tuple[Runner, _Decoder] | None = None
        self._locks: dict[int, threading.Lock] = {}  # by process, as a fork may find one taken
        self._ignores_mask = False
        self._known = {*_OF_A_STEP, *names.inputs, names.mask, names.positions, "attention_mask"}

    @classmethod
    def of(cls, interface: Interface) -> Self | None:
        is_writer = interface.shell and can_generate(interface.shell.model)
        names = Keywords.of(interface.call) if is_writer else None
        return cls(interface, names) if names else None

    @property
    def has_encoder(self) -> bool:
        return bool(self._names.prefix)

    def has_host_ops(self, holder: Holder) -> bool:
        decoder = self.decoder(holder.runner)
        return not isinstance(decoder, Decoder) or decoder.has_host_ops

    def give_cache(self, given: dict[str, Any], holder: Holder, layers: int) -> None:
        """One of the step's own, before ``generate`` makes masks to suit any other's layers."""
        name = next((name for name in CACHES if given.get(name) is not None), self._names.cache)
        if given.get(name) is None:
            given[name] = _caches().new_cache(self.has_encoder, layers)
        _caches().text_in(given[name], self.decoder(holder.runner))

    def carries_on(self, given: Mapping[str, Any]) -> bool:
        cache = given.get(self._names.cache)
        return cache is not None and _caches().has_text(cache)

    def arguments(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """By name, if this is a call that the graph of a whole text does not take."""
        positional = self._interface.call.signature.positional
        if len(args) > len(positional) or kwargs.keys() & positional[: len(args)]:
            return None
        given = self._given(args, kwargs)
        return given if given.keys() & self._known != set(self._names.inputs) else None

    def _given(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        pairs = [
            *zip(self._interface.call.signature.positional, args, strict=False),
            *kwargs.items(),
        ]
        return {k: v for k, v in pairs if v is not None and v is not False}

    def with_cache(
        self, result: Any, runner: Runner, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        """The ``result`` of a call, with a cache if the float model would have given one.

        Without it, a loop that hands the cache back would lose its context unawares.
        """
        name, config = self._names.cache, self._interface.attributes.get("config")
        is_wanted = kwargs.get("use_cache") is None and getattr(config, "use_cache", False)
        if not is_wanted or getattr(result, name, ...) is not None:
            return result
        given = {
            key: value.clone() if isinstance(value, torch.Tensor) else value
            for key, value in self._given(args, kwargs).items()
        }

        def text() -> Text:
            decoder, cache = self.decoder(runner), _caches().new_cache(self.has_encoder)
            self.step(decoder, {**given, name: cache, "logits_to_keep": 1})
            return cast(Text, _caches().text_in(cache, decoder))

        return replace(result, **{name: _caches().cache_on_demand(self.has_encoder, text)})

    def decoder(self, runner: Runner) -> _Decoder:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._made is None or self._made[0] is not runner:
                self._made = runner, self._new_decoder(runner)
            return self._made[1]

    def _new_decoder(self, runner: Runner) -> _Decoder:
        model: Any = getattr(runner, "compiled", runner)
        names = self._names
        reader = Rereader(runner, names.roles, names.inputs, self._interface.dtypes)
        if answers := getattr(model, "answers", None):  # under calibration
            steps = self._steps(Compiled(model.graph)) if model.has_step else None
            return Observer(steps or replace(reader, runner=answers), reader)
        has_step = isinstance(model, Compiled) and model.notes and model.notes.has_step
        return (self._steps(model) if has_step else None) or reader

    def _steps(self, model: Compiled) -> Decoder | None:
        try:
            return Decoder(model, self._names.roles)
        except GraphqError as error:
            _log.warning("graphq: %s", SLOW.format(error))
            return None

    def step(self, decoder: _Decoder, given: Mapping[str, Any]) -> Any:
        names, call = self._names, self._interface.call
        self._refuse_others(given)
        if names.ids not in given:
            raise GraphqError(f"The input {names.ids!r} is missing; give it, as in the example.")
        cache = next((given[name] for name in CACHES if name in given), None)
        if cache is None and given.get("use_cache"):
            cache = _caches().new_cache(bool(names.prefix))
        text = Text(decoder) if cache is None else _caches().text_in(cache, decoder)
        results = {} if cache is None else {names.cache: cache}
        others: Mapping[str, Array] = {}
        if names.prefix:
            encoded = given.get("encoder_outputs")
            encoded = self.encode(decoder, given) if encoded is None else encoded
            results[ENCODED] = encoded[0]
            others = others if text.length else self._context(encoded, given)
        kept = given.get("logits_to_keep", 0)
        tokens = self._tokens(given, text.length, kept if isinstance(kept, int) else 0, others)
        logits = torch.from_numpy(decoder(text, tokens))
        logits = logits if isinstance(kept, int) else logits[:, kept]
        logits = logits.to(getattr(given[names.ids], "device", "cpu"), call.result_dtypes[0])
        return _output(type(call.result), {"logits": logits, **results})

    def encode(self, decoder: _Decoder, given: Mapping[str, Any]) -> Any:
        """Where each token needs the inputs again, they travel in the result, and so with beams."""
        with NO_FORK:
            from transformers.modeling_outputs import BaseModelOutput

        self._refuse_others(given)
        arrays = self._encoders(given, None)
        hidden = torch.from_numpy(decoder.encode(arrays))
        result = BaseModelOutput(last_hidden_state=hidden.to(self._interface.call.result_dtypes[1]))
        for name, array in () if isinstance(decoder, Decoder) else arrays.items():
            result[_CARRIED + name] = torch.tensor(array)
        return result

    def _refuse_others(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self._known - {"return_dict"}:
            raise GraphqError(
                f"A quantized model takes no {name!r} in this form of call; leave that out, or use "
                "the float model."
            )

    def _array(self, name: str, given: Mapping[str, Any]) -> Array:
        if name not in given:
            raise GraphqError(f"The input {name!r} is missing; give it, as in the example.")
        return self._interface.array(given[name], self._names.inputs.index(name))

    def _tokens(
        self, given: Mapping[str, Any], past: int, kept: int, others: Mapping[str, Array]
    ) -> Tokens:
        names, ids = self._names, self._array(self._names.ids, given)
        mask, positions = given.get(names.mask), given.get(names.positions)
        new = ids.shape[-1] if ids.ndim else 0
        counted = np.arange(past, past + new)
        if "cache_position" in given and not np.array_equal(given["cache_position"], counted):
            raise GraphqError("A quantized model's cache is filled in order; omit cache_position.")
        if mask is None and not past and positions is not None:
            _refuse_packed(as_array(positions))
        if names.positions in names.inputs:
            positions = counted[None] if positions is None else as_array(positions)
            is_shared = positions.shape == (1, new)
            positions = positions.repeat(len(ids), 0) if is_shared else positions
            given, positions = {**given, names.positions: positions}, None
        return Tokens(
            [ids, *(self._array(names.inputs[i], given) for i in names.roles.tokens[1:])],
            min(kept, new) if kept > 0 else new,
            None if mask is None else as_array(mask) != 0,
            None if positions is None else as_array(positions),
            others,
        )

    def _context(self, encoded: Any, given: Mapping[str, Any]) -> dict[str, Array]:
        fields = encoded.items() if isinstance(encoded, Mapping) else ()
        carried = {k.removeprefix(_CARRIED): v for k, v in fields if k.startswith(_CARRIED)}
        hidden = as_array(encoded[0])
        return self._encoders({**given, **carried}, hidden) | {"encoded": hidden}

    def _encoders(self, given: Mapping[str, Any], hidden: Array | None) -> dict[str, Array]:
        """Those of the encoder's inputs that are given. A mask that is not hides nothing."""
        names, mask = self._names.encoders, "attention_mask"
        arrays = {name: self._array(name, given) for name in names if name in given}
        like = next(iter(arrays.values()), hidden)
        if mask in names and mask not in arrays and like is not None:
            arrays[mask] = self._array(mask, {mask: np.ones(like.shape[:2], bool)})
        if mask in given and mask not in names and not as_array(given[mask]).all():
            self._ignores_mask = self._ignores_mask or self._is_ignored(mask, given)
            if not self._ignores_mask:
                raise GraphqError(
                    "The example had no attention_mask, so this model cannot hide padding; "
                    "quantize again with one."
                )
        return arrays

    def _is_ignored(self, name: str, given: Mapping[str, Any]) -> bool:
        """Whether the model's own code never looks at that keyword, as a pipeline may give it."""
        tokens = torch.ones(len(given[name]), 2, dtype=torch.int64)
        whole = {key: tokens for key in self._names.inputs if key not in self._names.encoders}
        whole |= {key: given[key] for key in (*self._names.encoders, name) if key in given}
        try:
            self._interface.leaves((), whole)
        except GraphqError:
            return False
        return True


class Encoder:
    """The ``forward`` of a model's encoder."""

    def __init__(self, generation: Generation, first: str, holder: Holder) -> None:
        self._generation, self._first, self._holder = generation, first, holder

    def __call__(self, first: Any = None, /, **kwargs: Any) -> Any:
        pairs = {self._first: first, **kwargs}.items()
        given = {k: v for k, v in pairs if v is not None and v is not False}
        return self._generation.encode(self._generation.decoder(self._holder.runner), given)


def _output(kind: type[Any], fields: dict[str, Any]) -> Any:
    """The constructor of transformers' outputs takes a tenth of a millisecond to do the same."""
    if not issubclass(kind, OrderedDict):
        return kind(**fields)
    result = kind.__new__(kind)
    vars(result).update(fields)
    for name, value in fields.items():
        OrderedDict.__setitem__(result, name, value)
    return result


def _refuse_packed(positions: Array) -> None:
    """With no mask, transformers takes a break in the positions for the start of another text."""
    if positions.ndim and (np.diff(positions) != 1).any():
        raise GraphqError(
            "These position_ids pack several texts into one row, which a quantized model cannot "
            "keep apart; give each text a row, with an attention_mask."
        )


@functools.cache
def _caches() -> ModuleType:
    with NO_FORK:
        from graphq.frontends.torch.generation import caches
    return caches
