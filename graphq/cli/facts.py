"""What the commands find out, as data for ``--json``."""

from __future__ import annotations

import dataclasses
import math
import statistics
import time
from collections import Counter
from typing import Any

from graphq.check.stand_ins import Shapes, stand_ins
from graphq.errors import GraphqError
from graphq.export.files import output_names
from graphq.ir import Graph, Node, ops
from graphq.isolation import rehearsal
from graphq.lowering import Program
from graphq.model import Compiled
from graphq.report import Report

_WARM_UP = 3


def op_counts(graph: Graph) -> dict[str, int]:
    plumbing = (ops.input_, ops.item, *ops.ARGUMENT_OPS)
    work = (n for n in graph.nodes if not n.is_const and n.op not in plumbing)
    return dict(Counter(node.op.name for node in work).most_common())


def interface(graph: Graph) -> dict[str, Any]:
    def tensor(name: str, node: Node) -> dict[str, Any]:
        shape = [size if isinstance(size, int) else str(size) for size in node.shape]
        return {"name": name, "dtype": node.dtype.name, "shape": shape}

    return {
        "inputs": [tensor(node.attrs["name"], node) for node in graph.inputs],
        "outputs": list(map(tensor, output_names(Compiled(graph)), graph.outputs)),
    }


def report_facts(report: Report) -> dict[str, Any]:
    """JSON has no infinity, so a ratio with no noise in it is null."""

    def finite(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return {
        "int8_fraction": report.int8_fraction,
        "sqnr_db": finite(report.sqnr_db),
        "worst_sqnr_db": finite(report.worst_sqnr_db),
        "measured_on": report.measured_on,
        "float_seconds": report.float_seconds,
        "speed_up": report.speed_up,
        "weight_bytes": report.weight_bytes,
        "host_ops": report.host_ops,
        "rules": report.rules,
        "messages": report.messages,
        "layers": [
            {k: finite(v) for k, v in dataclasses.asdict(layer).items() if k != "histogram"}
            for layer in report.layers
        ],
    }


def latency(graph: Graph, shapes: Shapes, runs: int) -> dict[str, Any]:
    if len(shapes) != len(graph.inputs):
        takes = ", ".join(f"{node.attrs['name']}: {node.type}" for node in graph.inputs)
        raise GraphqError(f"Give --shape once for each input, in order: {takes}.")
    program, times = Program(graph), []
    try:
        arrays = stand_ins(graph, shapes)
        with rehearsal():
            program(arrays)
        for _ in range(_WARM_UP + runs):
            start = time.perf_counter()
            program(arrays)
            times.append(1e3 * (time.perf_counter() - start))
    except (GraphqError, MemoryError, ValueError) as error:
        raise GraphqError(
            f"Cannot run on {list(shapes)}; choose another --shape. {error}"
        ) from None
    times = sorted(times[_WARM_UP:])
    return {
        "shapes": shapes,
        "runs": runs,
        "median_ms": statistics.median(times),
        "min_ms": times[0],
        "p90_ms": times[math.ceil(0.9 * runs) - 1],
    }
