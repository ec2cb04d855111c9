"""Running a graph's step against the user's model with its own cache."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from graphq.check.agreement import TOLERANCE, distance
from graphq.check.original import Original
from graphq.decoding.decoder import Decoder
from graphq.frontends.calls import Interface
from graphq.frontends.torch.generation.calling import Generation
from graphq.frontends.torch.generation.keywords import Keywords
from graphq.ir import Array, Graph, reference
from graphq.isolation import quiet
from graphq.model import Compiled

_CALLS = (0, 5), (5, 6), (6, 8)  # a prompt, one token, and two at once
_PADDING, _ROUNDINGS = 2, 16


def step_fault(model: Any, interface: Interface, original: Original, graph: Graph) -> str | None:
    """Why the step of the float ``graph`` cannot stand for the model with its cache; or nothing."""
    if (names := Keywords.of(interface.call)) is None:
        return None
    framework = interface.call.framework
    try:
        decoder = Decoder(Compiled(graph), names.roles, lambda part: partial(reference.run, part))
        ours = partial(Generation(interface, names).step, decoder)
        with framework.inference(), quiet():
            twin = framework.twin(model, same_weights=True)
            calls = _calls(twin, interface, names, graph, original.example or ())
            expected = _logits(lambda given: twin(**given), calls, names)
            off = distance(expected, _logits(ours, calls, names))
    except Exception as error:  # the user's code may raise anything at a cache
        return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    is_right = off <= max(TOLERANCE, _ROUNDINGS * original.precision)
    return "" if is_right else f"a cached step is {off:.2%} off the model's own"


def _calls(
    model: Any, interface: Interface, names: Keywords, graph: Graph, example: Sequence[Array]
) -> list[dict[str, Any]]:
    """As ``generate`` makes them for a batch whose first row has padding at its start."""
    length, batch = _CALLS[-1][1], graph.inputs[names.roles.tokens[0]].shape[0]
    rows = batch if isinstance(batch, int) else 2
    arrays = [
        np.resize(x, (rows, length) if name.startswith(names.prefix) else (rows, *x.shape[1:]))
        for name, x in zip(names.inputs, example, strict=True)
    ]
    tensors = dict(zip(names.inputs, interface.call.tensors(arrays), strict=True))
    tensors[names.mask] = mask = torch.ones_like(tensors[names.ids])
    mask[0, : 0 if names.prefix else _PADDING] = 0
    if names.positions in interface.call.parameters.parameters:
        tensors[names.positions] = (mask.cumsum(1) - 1).clamp(min=0)
    fixed = {name: tensors.pop(name) for name in names.encoders}
    if names.prefix:
        fixed["encoder_outputs"] = model.get_encoder()(**fixed, return_dict=True)
    return [
        {k: x[:, 0 if k == names.mask else start : stop] for k, x in tensors.items()} | fixed
        for start, stop in _CALLS
    ]


def _logits(forward: Any, calls: Sequence[dict[str, Any]], names: Keywords) -> list[Array]:
    found: list[Array] = []
    cache = None
    for given in calls:
        result = forward(given | {"use_cache": True} | ({names.cache: cache} if found else {}))
        cache, real = result[names.cache], given[names.mask][:, -result.logits.shape[1] :]
        found.append(result.logits[real.to(result.logits.device) != 0].float().numpy(force=True))
    return found
