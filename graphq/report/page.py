"""The report as one HTML page. The template escapes everything but graphq's own drawings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from graphq import rewrite
from graphq.notes import Histogram
from graphq.report import text
from graphq.report.figures import Figures

_LISTED = 5
_DECIBEL_STEP, _MOST_DECIBELS = 10, 70


@dataclass(frozen=True)
class _Axis:
    """A chart's vertical axis."""

    ticks: Sequence[float]

    def height(self, value: float) -> float:
        """From 0 at the lowest tick to 100 at the highest."""
        low, high = self.ticks[0], self.ticks[-1]
        return round(100 * (min(max(value, low), high) - low) / (high - low), 2)


def report_page(report: Figures) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("graphq.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for wording in (text.decibels, text.milliseconds, text.percent, text.size_text, text.counted):
        environment.filters[wording.__name__] = wording
    environment.filters |= {"label": text.label, "widths": text.widths, "spark": _spark}
    numbered = list(enumerate(report.layers, 1))
    noisy = sorted(
        (p for p in numbered if p[1].alone_db is not None), key=lambda p: p[1].alone_db or 0
    )
    timed = sorted((p for p in numbered if p[1].seconds), key=lambda p: -(p[1].seconds or 0))
    drawings = {"Before": report._before, "After": report._after}
    return environment.get_template("page.html").render(
        report=report,
        integer_kinds=text.integer_kinds(report),
        numbered=numbered,
        noisiest=noisy[:_LISTED],
        slowest=timed[:_LISTED],
        error_axis=_error_axis(report),
        time_axis=_time_axis(1e3 * (timed[0][1].seconds or 0)) if timed else None,
        kernels=_kernel_groups(report),
        drawings={
            title: [rewrite.draw(graph).svg for graph in graphs]
            for title, graphs in drawings.items()
            if graphs
        },
    )


def _error_axis(report: Figures) -> _Axis | None:
    ratios = [
        min(max(ratio, -_DECIBEL_STEP), _MOST_DECIBELS) / _DECIBEL_STEP
        for layer in report.layers
        for ratio in (layer.alone_db, layer.accumulated_db)
        if ratio is not None and not math.isnan(ratio)
    ]
    if not ratios:
        return None
    steps = range(math.ceil(min(ratios)) - 1, math.ceil(max(ratios)) + 1)
    return _Axis([_DECIBEL_STEP * step for step in steps])


def _time_axis(longest: float) -> _Axis:
    unit = 10.0 ** math.floor(math.log10(longest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if longest <= 5 * unit * factor)
    return _Axis([step * i for i in range(math.ceil(longest / step) + 1)])


def _kernel_groups(report: Figures) -> list[dict[str, Any]]:
    """The kernels that hold no layer, by what they compute, slowest first."""
    groups: dict[object, dict[str, Any]] = {}
    for kernel in report.other_kernels:
        blank = {"name": kernel.name, "ops": kernel.ops, "count": 0, "seconds": 0.0, "layers": []}
        group = groups.setdefault((kernel.name, kernel.ops), blank)
        group["count"] += 1
        group["seconds"] += kernel.seconds or 0
        group["layers"] += kernel.layers[-1:]
    return sorted(groups.values(), key=lambda group: -group["seconds"])


def _spark(histogram: Histogram) -> dict[str, Any]:
    """A histogram in a box 100 wide and 20 high. The scale is logarithmic, to show outliers."""
    (first, last), (low, high) = histogram.edges, histogram.kept
    start, stop = min(first, low), max(last, high)

    def x(value: float) -> float:
        return round(100 * (value - start) / (stop - start or 1), 1)

    heights = [math.log1p(max(count, 0)) for count in histogram.counts]
    tallest = max(heights, default=0) or 1
    steps = (
        f"V{20 - 20 * height / tallest:.1f}H{x(first + (last - first) * i / len(heights))}"
        for i, height in enumerate(heights, 1)
    )
    return {"path": f"M{x(first)} 20{''.join(steps)}V20Z", "left": x(low), "right": x(high)}
