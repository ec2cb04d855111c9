"""A user's module or program as the ``Original`` that its graph is checked against."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from graphq.check.original import Original, Seeding, fastest, seeding
from graphq.errors import GraphqError
from graphq.frontends.state import updated, written_by
from graphq.frontends.torch.calls import Call, filled, split
from graphq.frontends.torch.eager import TWINS, called, inference, twin
from graphq.frontends.torch.private import tree_leaves
from graphq.frontends.torch.tensors import to_array, to_tensor
from graphq.frontends.torch.tracing.exporting import users_line
from graphq.frontends.torch.tracing.fake_quantizers import is_fake_quantizer
from graphq.frontends.torch.tracing.programs import is_user_tensor
from graphq.ir import Array, Graph
from graphq.isolation import python_seeded, quiet
from graphq.model import Runner

Kinds: TypeAlias = Sequence[tuple[torch.device, torch.dtype]]

_TF32 = 2**-10  # what CUDA's convolutions round to by default


def of_module(
    model: nn.Module, call: Call, tensors: Sequence[torch.Tensor], graph: Graph, arrays: list[Array]
) -> tuple[Original, set[str]]:
    """Also what its calls write. A model that carries state between calls is ``Untraceable``."""
    name, pinned = type(model).__name__, seeding(graph, seeded)
    kinds = [(x.device, x.dtype) for x in tensors]

    def repeatably(module: nn.Module, arrays: Sequence[Array]) -> list[Array]:
        with pinned():
            return _answers(call, kinds, module, arrays)

    written = written_by(name, TWINS, partial(twin, model), repeatably, graph, arrays)
    same_weights = not written & dict(model.named_parameters(remove_duplicate=False)).keys()

    def module() -> nn.Module:
        # A twin could differ from the model, so the model itself answers wherever it safely can.
        is_ready = not written and not any(map(_learns, model.modules()))
        return model if is_ready else twin(model, same_weights)

    return _original(name, module, call, kinds, arrays, pinned), written


def of_whole(model: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> Original:
    """A model that is quantized in parts, and so may have any state and change any input."""
    kinds, arrays = [(x.device, x.dtype) for x in tensors], list(map(to_array, tensors))
    whole = _original(type(model).__name__, partial(twin, model), call, kinds, arrays, seeded)
    return replace(whole, start=lambda: partial(results, call, kinds, twin(model)))


def of_program(program: ExportedProgram, call: Call, graph: Graph, arrays: list[Array]) -> Original:
    specs, nodes = program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder")
    examples = [x.meta["val"] for x, spec in zip(nodes, specs, strict=True) if is_user_tensor(spec)]
    kinds, pinned = [(x.device, x.dtype) for x in examples], seeding(graph, seeded)

    @functools.cache
    def module() -> nn.Module:
        with quiet():
            return twin(program.module())

    original = _original("the program", module, call, kinds, arrays, pinned)
    return replace(original, precision=precision_of(program))


def of_fused(model: Any, arrays: list[Array]) -> Original:
    kinds = [(model.device, to_tensor(np.empty(0, x.dtype)).dtype) for x in arrays]
    call, pinned = model._interface.call, seeding(model._graph, seeded)
    original = _original("the model", lambda: model, call, kinds, arrays, pinned)
    floats = [torch.finfo(dtype).eps for dtype in call.result_dtypes if dtype.is_floating_point]
    return replace(original, precision=max([*floats, 0 if model.device.type == "cpu" else _TF32]))


def _original(
    name: str,
    module: Callable[[], nn.Module],
    call: Call,
    kinds: Kinds,
    arrays: list[Array],
    pinned: Seeding,
) -> Original:
    def timed(model: nn.Module | None, arrays: Sequence[Array]) -> float:
        args, kwargs = filled((call.args, dict(call.kwargs)), _tensors(arrays, kinds))
        with inference(), quiet(), pinned():
            return fastest(partial(module() if model is None else model, *args, **kwargs))

    def start() -> Runner:
        return partial(_answers, call, kinds, module())

    return Original(name, start, arrays, seeded=pinned, timed=timed)


def precision_of(program: ExportedProgram) -> float:
    graphs = [m.graph for m in program.graph_module.modules() if hasattr(m, "graph")]
    values = tree_leaves([node.meta.get("val") for graph in graphs for node in graph.nodes])
    kinds = {(x.dtype, x.is_cpu) for x in values if torch.is_tensor(x) and x.is_floating_point()}
    return max((max(torch.finfo(d).eps, 0 if cpu else _TF32) for d, cpu in kinds), default=0)


def _learns(module: nn.Module) -> bool:
    return module.training or is_fake_quantizer(module)


def results(call: Call, kinds: Kinds, model: nn.Module, arrays: Sequence[Array]) -> list[Array]:
    return _results(call, model, _tensors(arrays, kinds))


def _answers(call: Call, kinds: Kinds, model: nn.Module, arrays: Sequence[Array]) -> list[Array]:
    """A graph's outputs: the ``results``, and then the inputs that the model overwrites."""
    tensors = _tensors(arrays, kinds)
    pairs = zip(arrays, tensors, strict=True)
    given = [x if t.dtype == torch.float32 else np.array(to_array(t)) for x, t in pairs]
    with quiet():
        outputs = _results(call, model, tensors)
    return outputs + updated(call.input_names, given, [*map(to_array, tensors)], call.updates)


def _tensors(arrays: Sequence[Array], kinds: Kinds) -> list[torch.Tensor]:
    with inference():
        return [to_tensor(x).to(*kind) for x, kind in zip(arrays, kinds, strict=True)]


def _results(call: Call, model: nn.Module, tensors: Sequence[torch.Tensor]) -> list[Array]:
    try:
        found = split(called(model, call, tensors))[1]
    except GraphqError:
        raise
    except Exception as error:
        raise failure(error, tensors) from error
    return [np.array(to_array(torch.as_tensor(y).to_dense())) for y in found]


def failure(error: Exception, tensors: Sequence[torch.Tensor], on: str = "") -> GraphqError:
    given = ", ".join(f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}" for x in tensors)
    return GraphqError(
        f"The model itself fails on {on or 'this input'} ({given}){users_line(error)}: {error}. "
        "Check its rank, channels and dtype."
    )


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    with python_seeded(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        yield
