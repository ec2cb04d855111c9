"""Stand-ins for common calls in which export would freeze a size, spend long or go wrong."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from graphq.frontends.torch import private
from graphq.frontends.torch.converters.sequences import CELLS
from graphq.frontends.torch.tracing.sizes import Inexpressible
from graphq.ir.ops.windows import window_count

_MOST_TERMS = 32
_LIBRARY = torch.library.Library("graphq", "FRAGMENT")

STANDS_FOR: dict[Any, Any] = {}
"""The ATen operator behind each one that exists only while tracing."""


def _recurrent_results(x: torch.Tensor, state: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    states = [state] if isinstance(state, torch.Tensor) else state
    directions = 2 if options[-2] else 1
    output = x.new_empty((*x.shape[:2], directions * states[0].shape[2]))
    return output, *(each.new_empty(each.shape) for each in states)


def _opaque(real: Any, results: Callable[..., Any]) -> Any:
    """An operator with the schema of ``real``, of which export sees only the results' shapes."""
    name = real.overloadpacket.__name__
    _LIBRARY.define(name + "(" + str(private.schema(real)).partition("(")[2])
    torch.library.register_fake(f"graphq::{name}", results, lib=_LIBRARY)
    opaque = getattr(torch.ops.graphq, name).default
    STANDS_FOR[opaque] = real
    return opaque


def _recurrent(name: str) -> Any:
    """Export would unroll the layer over its length. A packed sequence never comes this far."""
    return _opaque(getattr(torch.ops.aten, name).input, _recurrent_results)


def _batch_norm_result(x: torch.Tensor, weight: Any, bias: Any, mean: Any, *_: Any) -> torch.Tensor:
    private.check(x.shape[1] == mean.shape[0])
    return x.new_empty(x.shape)


_BATCH_NORM = _opaque(torch.ops.aten.batch_norm.default, _batch_norm_result)


def _batch_norm(x: torch.Tensor, mean: Any, variance: Any, **options: Any) -> torch.Tensor:
    """Export finds this shape by running a dozen ops, a third of all its time on a ResNet."""
    if options["training"] or mean is None:
        return F.batch_norm(x, mean, variance, **options)
    weight, bias, eps = options["weight"], options["bias"], options["eps"]
    return _BATCH_NORM(x, weight, bias, mean, variance, False, 0.0, eps, False)


def _pool(name: str) -> Callable[..., torch.Tensor]:
    """Export would hold each size to the example's remainder by the stride.

    torch 2.9 does so always, and 2.14 with ``ceil_mode``.
    """
    real, rank = getattr(torch.ops.aten, name).default, int(name[-2])
    defaults = {x.name: x.default_value for x in private.schema(real).arguments[1:]}

    def result(x: torch.Tensor, *args: Any) -> torch.Tensor:
        given = defaults | dict(zip(defaults, args, strict=False))
        window, stride = given["kernel_size"], given["stride"] or given["kernel_size"]
        settings = window, stride, given["padding"], given.get("dilation", [1])
        axes = zip(x.shape[-rank:], *((list(s) * rank)[:rank] for s in settings), strict=True)
        counts = [window_count(n, k, s, (p, p), d, given["ceil_mode"]) for n, k, s, p, d in axes]
        return x.new_empty((*x.shape[:-rank], *counts))

    opaque = _opaque(real, result)

    def pool(x: torch.Tensor, *args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        given["stride"] = given["stride"] or given["kernel_size"]
        return opaque(x, *given.values())

    return pool


_POOLING = {x: _pool(x) for kind in ("max", "avg") for x in (f"{kind}_pool{n}d" for n in "123")}


def _dividing(real: Callable[..., Any]) -> Callable[..., Any]:
    """At free sizes, torch 2.9 takes the quotient of two integer tensors for an integer."""

    def divide(*args: Any, **options: Any) -> Any:
        tensors = [x for x in args if torch.is_tensor(x)]
        are_whole = not any(x.is_floating_point() or x.is_complex() for x in tensors)
        if len(tensors) == 2 and are_whole and options.get("rounding_mode") is None:
            args = tuple(x.to(torch.get_default_dtype()) for x in tensors)
        return real(*args, **options)

    return divide


def _filling(real: Callable[..., Any], position: int) -> Callable[..., Any]:
    """Export would read a number out of a tensor that is given as the value."""

    def full(*args: Any, **options: Any) -> Any:
        value = args[position] if len(args) > position else options.get("fill_value")
        if not isinstance(value, torch.Tensor) or value.ndim:
            return real(*args, **options)
        options.pop("fill_value", None)
        if real is torch.full and options.get("dtype") is None:
            options["dtype"] = torch.get_default_dtype() if value.is_floating_point() else None
        zeros = real(
            *args[:position], fill_value=False if value.dtype == torch.bool else 0, **options
        )
        return zeros + value.to(zeros)

    return full


_FILLS = {torch.full: 1, torch.full_like: 1, torch.Tensor.new_full: 2}
_DIVISIONS = [
    torch.Tensor.__truediv__,
    *(getattr(x, name) for x in (torch, torch.Tensor) for name in ("div", "divide", "true_divide")),
]
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.batch_norm: _batch_norm,
    **{real: _dividing(real) for real in _DIVISIONS},
    **{real: _filling(real, position) for real, position in _FILLS.items()},
    **{getattr(F, name): pool for name, pool in _POOLING.items()},
    **{getattr(torch, name): pool for name, pool in _POOLING.items() if hasattr(torch, name)},
    **{getattr(torch, name): _recurrent(name) for name in CELLS},
}
BY_NAME: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": pool for name, pool in _POOLING.items()},
    **{f"aten::{name}.input": _REPLACEMENTS[getattr(torch, name)] for name in CELLS},
}
"""The same stand-ins, for code that calls ATen's operators themselves."""


class TooIntricate(Inexpressible):
    """Export would go on for many minutes, as with windows over a padded image."""


@functools.lru_cache(1024)
def _terms(formula: Any) -> int:
    return 1 + sum(map(_terms, formula.args))


def _is_intricate(formula: Any) -> bool:
    """A sum of areas, as of a detector's levels, is long but does not grow from layer to layer."""
    is_areas = formula.is_Add and len(formula.free_symbols) > 1
    return max(map(_terms, formula.args if is_areas else [formula])) > _MOST_TERMS


class _Replacing(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = _REPLACEMENTS.get(function, function)(*args, **kwargs or {})
        sizes = result.shape if isinstance(result, torch.Tensor) else ()
        if any(_is_intricate(n.node.expr) for n in sizes if isinstance(n, torch.SymInt)):
            raise TooIntricate("its sizes have very long formulas")
        return result


def _length(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


@contextlib.contextmanager
def symbolic_sizes(model: nn.Module) -> Iterator[None]:
    """Python's ``len`` must give an int, so ``x.view(len(x), -1)`` would freeze the batch.

    Python makes that int before torch sees it, so no mode can help. ``len`` is shadowed instead,
    with the same answers for real tensors, in the files of the model's classes.
    """
    classes = {type(module) for module in model.modules()}
    found = (getattr(inspect.unwrap(cls.forward), "__globals__", None) for cls in classes)
    scopes = {id(scope): scope for scope in found if scope and "len" not in scope}
    own = [s for s in scopes.values() if not str(s.get("__name__")).startswith("torch.")]
    for scope in own:
        scope["len"] = _length
    try:
        with _Replacing():
            yield
    finally:
        for scope in own:
            del scope["len"]
