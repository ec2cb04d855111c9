"""Fitting a model of the user's class, which has no weights, for its own ``generate``."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any

from graphq.decoding.observing import observed_at_the_end
from graphq.forking import NO_FORK
from graphq.frontends.methods.live import Live
from graphq.frontends.torch import private
from graphq.frontends.torch.generation.calling import Encoder, Generation, Holder
from graphq.frontends.torch.generation.keywords import CACHES


def equip(live: Live, generation: Generation, holder: Holder) -> None:
    with NO_FORK:
        from graphq.frontends.torch.generation.banning import Processors

    model, kind = live.model, type(live.model)
    usual_call = inspect.getattr_static(kind, "__call__")
    layers = getattr(model.config.get_text_config(decoder=True), "num_hidden_layers", 1)
    if generation.has_encoder:
        live.stand_in(model.get_encoder(), Encoder(generation, model.main_input_name, holder))

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        # After an op on the logits, torch's other threads would spin on the kernels' cores.
        uses_torch = kwargs.get("assistant_model") is not None or generation.has_host_ops(holder)
        with (
            observed_at_the_end(),
            contextlib.nullcontext() if uses_torch else private.one_thread(),
        ):
            return kind.generate(self, *args, **kwargs)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Whether the model has been changed is asked at a text's start, and not for each token."""
        if generation.carries_on(kwargs):
            return holder(*args, **kwargs)
        return usual_call.__get__(self)(*args, **kwargs)

    def processors(self: Any, *args: Any, **kwargs: Any) -> Any:
        return Processors(kind._get_logits_processor(self, *args, **kwargs))

    def cache(self: Any, generation_config: Any, given: Any, *args: Any, **kwargs: Any) -> None:
        generation_config.cache_implementation = None  # of a copy; the step has a cache of its own
        if any(given.get(name) is not None for name in CACHES):
            kind._prepare_cache_for_generation(self, generation_config, given, *args, **kwargs)
        elif generation_config.use_cache is False:
            return
        generation.give_cache(given, holder, layers)

    live.override(
        __call__=call,
        generate=generate,
        _get_logits_processor=processors,
        _prepare_cache_for_generation=cache,
    )
