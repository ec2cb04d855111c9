"""The report as text, and the wording of figures that the page shares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from graphq.notes import Speed
from graphq.report.figures import Figures, Layer


def decibels(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1e3:.3f}"


def percent(share: float | None) -> str:
    """Never rounded to 0 or 100 unless it is exactly that."""
    if share is None:
        return ""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 1e-4), 0.9999):.2%}"


def size_text(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def counted(names: Iterable[str] | Mapping[str, int]) -> str:
    pairs = Counter(names).items()
    return ", ".join(name if count == 1 else f"{name} x{count}" for name, count in pairs)


def printable(text: str) -> str:
    """A layer's name must not move a terminal's cursor."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def label(layer: Layer) -> str:
    return layer.name or f"({layer.op})"


def widths(layer: Layer) -> str:
    """Such as W8A16, for 8-bit weights and 16-bit activations. The precision tells the others."""
    if layer.precision != "int16" and layer.weight_bits != 4:
        return ""
    pairs = (("W", layer.weight_bits), ("A", layer.activation_bits))
    return "".join(f"{letter}{bits}" for letter, bits in pairs if bits)


def integer_kinds(report: Figures) -> str:
    """What the layers that ``int8_fraction`` counts run in."""
    has_wide = any(layer.precision == "int16" for layer in report.layers)
    return "int8 or int16" if has_wide else "int8"


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """A head that starts with ``>`` is aligned right. An empty column is left out."""
    columns = []
    for head, cells in zip(heads, zip(*rows, strict=True), strict=False):
        if any(cells):
            texts = [head.lstrip(">"), *map(printable, cells)]
            align = str.rjust if head.startswith(">") else str.ljust
            width = max(map(len, texts))
            columns.append([align(text, width) for text in texts])
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def fidelity(report: Figures) -> str:
    if report.worst_sqnr_db is None:
        return f"{decibels(report.sqnr_db)} dB"
    return (
        f"{decibels(report.sqnr_db)} dB typically and {decibels(report.worst_sqnr_db)} dB at "
        f"worst, on {printable(report.measured_on)}"
    )


def speed(timed: Speed) -> str:
    shapes = ", ".join("x".join(map(str, shape)) for shape in timed.shapes)
    return (
        f"{timed.float_seconds / timed.seconds:.2f} times, {milliseconds(timed.seconds)} ms "
        f"against {milliseconds(timed.float_seconds)} ms for {shapes}"
    )


def summary(report: Figures) -> list[str]:
    integer = sum(layer.precision != "float" for layer in report.layers)
    lines = [
        f"{integer} of {len(report.layers)} layers and {percent(report.int8_fraction)} of "
        f"multiply-adds in {integer_kinds(report)}; weights take {size_text(report.weight_bytes)}."
    ]
    if report.sqnr_db is not None:
        lines.append(f"Output against float: {fidelity(report)}.")
    if report.speed is not None:
        lines.append(f"Speed against float: {speed(report.speed)}.")
    lines.append(f"Host ops: {printable(counted(report.host_ops)) or 'none'}.")
    return lines


def report_text(report: Figures) -> str:
    figures = (">ms", ">alone dB", ">accumulated dB", ">clipped")
    heads = ("layer", "precision", "widths", "kernel", *figures, "fused", "why")
    rows = [
        (
            label(layer),
            layer.precision,
            widths(layer),
            layer.kernel,
            milliseconds(layer.seconds),
            decibels(layer.alone_db),
            decibels(layer.accumulated_db),
            percent(layer.clipped),
            counted(layer.fused),
            layer.reason,
        )
        for layer in report.layers
    ]
    lines = [*table(heads, rows), "", *summary(report)]
    if report.seconds is not None:
        lines.append(f"Time in kernels: {milliseconds(report.seconds)} ms.")
    if report.other_kernels:
        lines.append(f"Other kernels: {counted(kernel.name for kernel in report.other_kernels)}.")
    if report.rules:
        lines.append(f"Rules applied: {counted(report.rules)}.")
    return "\n".join([*lines, *map(printable, report.messages)]).lstrip("\n")
