"""inspect, optimize, quantize and bench."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from graphq import api, frontend, lowering
from graphq.check.stand_ins import Shapes, usual_shapes
from graphq.cli import facts, models, options
from graphq.cli.data import Batches
from graphq.cli.images import Images
from graphq.errors import GraphqError
from graphq.notes import Notes
from graphq.patterns import DEFAULT, PASSES, load_rules, rewrite
from graphq.patterns.loading import chosen
from graphq.pipeline import steps
from graphq.quant.config import QConfig
from graphq.quant.config_file import read_qconfig
from graphq.report import report
from graphq.report.gather import describe
from graphq.report.text import counted, printable, size_text, summary
from graphq.version import __version__


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="graphq")
def command() -> None:
    """Make trained models small and fast on CPUs.

    MODEL is an .onnx file, a saved Paddle inference program (its file, prefix or folder) or a
    .pt2 exported program. inspect and bench also take a .graphq file.
    """


def _show(as_json: bool, found: Mapping[str, Any], lines: Iterable[str]) -> None:
    text = json.dumps(found, indent=2) if as_json else "\n".join(map(printable, lines))
    click.echo(text)


def _portable(config: QConfig | None) -> QConfig | None:
    """A granularity that the user chose is kept, for export to refuse if it must."""
    automatic = config is not None and config.activation_granularity == "auto"
    return replace(config, activation_granularity="tensor") if config and automatic else config


def _in_nibbles(config: QConfig | None) -> QConfig | None:
    """A width that the user chose is kept."""
    return replace(config, weight_bits=config.weight_bits or 4) if config else None


@command.command()
@options.model
@click.option("--graph", "whole", is_flag=True, help="Also print the graph, an op to a line.")
@options.report
@options.as_json
def inspect(model: Path, whole: bool, page: Path | None, as_json: bool) -> None:
    """Show a model's inputs, outputs, ops and layers."""
    graph, notes, files = models.open_graph(model)
    compiled = models.is_graphq(model)
    layers = describe(graph, notes, lowering.Program(graph) if compiled else None)
    if page:
        layers.save(page)
    found = {**facts.interface(graph), "ops": facts.op_counts(graph)}
    lines = [
        f"{kind[:-1].capitalize()} {x['name']}: {x['dtype']}[{', '.join(map(str, x['shape']))}]"
        for kind in ("inputs", "outputs")
        for x in found[kind]
    ]
    lines.append(f"{sum(found['ops'].values())} ops: {counted(found['ops'])}.")
    lines += ["", *str(layers).splitlines()] if compiled else summary(layers)
    found |= {"file_bytes": models.size_of(files), **facts.report_facts(layers)}
    if whole:
        found["graph"] = str(graph)
        lines += ["", *found["graph"].splitlines()]
    _show(as_json, found, lines)


@command.command(epilog=f"Passes: {', '.join(PASSES)}.")
@options.model
@options.output
@click.option(
    "--passes",
    multiple=True,
    metavar="NAME,...",
    help="Run only these passes, and not every built-in rule. Can be repeated.",
)
@options.rules
@options.check
@options.overwrite
@options.report
@options.as_json
def optimize(
    model: Path,
    output: Path,
    passes: tuple[str, ...],
    rules: tuple[str, ...],
    check: bool,
    overwrite: bool,
    page: Path | None,
    as_json: bool,
) -> None:
    """Rewrite a model in float: fold batch norms, constants and scales, and drop dead ops."""
    names = [name for group in passes for name in group.replace(",", " ").split()]
    if unknown := [name for name in names if name not in PASSES]:
        raise GraphqError(f"There is no pass {unknown[0]!r}; the passes are {', '.join(PASSES)}.")
    rule_set = load_rules([*rules, *names]) if names else chosen(rules)
    source = models.open_source(model)
    models.check_output(output, source, overwrite)
    traced = source.trace()
    fused = steps.fused(traced, rule_set.checked() if check else rule_set)
    # Weights that an ONNX file has in 8 bits stay as they are.
    bits = 8 if frontend.is_onnx_file(model) else None
    size, compiled = models.write(fused, output, overwrite, bits), fused._compiled
    graph, notes = compiled.graph, compiled.notes or Notes()
    if page:
        describe(graph, replace(notes, shapes=(), before=traced.graph)).save(page)
    before, after = (sum(facts.op_counts(g).values()) for g in (traced.graph, graph))
    found = {"output": str(output), "file_bytes": size, "ops_before": before, "ops_after": after}
    lines = [
        f"Rules applied: {counted(notes.rules) or 'none'}.",
        f"Wrote {output}: {size_text(size)}, {after} ops where there were {before}.",
    ]
    _show(as_json, {**found, "rules": dict(notes.rules)}, lines)


@command.command()
@options.model
@click.option(
    "--calibration",
    type=options.PATH,
    required=True,
    help="A .npy or .npz file, or a folder of those or of images.",
)
@options.output
@click.option("--qconfig", type=options.PATH, help="A TOML file of settings by layer.")
@click.option("--portable", is_flag=True, help="Static per-tensor scales, also for .graphq.")
@click.option(
    "--weight-bits",
    type=click.Choice([4, 7, 8]),
    help="4 for linear layers. ONNX: 7, or 8 for VNNI and Arm.",
)
@click.option("--skip", multiple=True, metavar="LAYER", help="Keep in float. Can be repeated.")
@options.min_sqnr
@click.option("--size", type=options.Numbers(int, "48x320"), default=(), help="Images: HxW.")
@click.option("--mean", type=options.Numbers(float, "0.5,0.5,0.5"), default=(), help="Images: 0-1.")
@click.option("--std", type=options.Numbers(float, "0.5,0.5,0.5"), default=(), help="Images: 0-1.")
@click.option("--bgr", is_flag=True, help="Images: the model takes blue, green, red.")
@options.rules
@options.check
@options.threads
@options.overwrite
@options.report
@options.as_json
def quantize(
    model: Path,
    calibration: Path,
    output: Path,
    qconfig: Path | None,
    portable: bool,
    weight_bits: int | None,
    skip: tuple[str, ...],
    min_sqnr: float | None,
    rules: tuple[str, ...],
    check: bool,
    threads: int | None,
    overwrite: bool,
    page: Path | None,
    as_json: bool,
    **images: Any,
) -> None:
    """Quantize a model to int8. For ONNX and Paddle, the scales are portable ones."""
    if threads:
        lowering.set_num_threads(threads)
    if weight_bits == 7 and output.suffix.lower() != ".onnx":
        raise GraphqError("--weight-bits 7 is only for an .onnx output.")
    settings = read_qconfig(qconfig) if qconfig else None
    if weight_bits == 4:
        settings = {name: _in_nibbles(one) for name, one in (settings or {"": QConfig()}).items()}
        weight_bits = None
    if portable or not models.is_graphq(output):
        settings = {name: _portable(one) for name, one in (settings or {"": QConfig()}).items()}
    rule_set = chosen(rules).checked() if check else chosen(rules)
    source = models.open_source(model)
    models.check_output(output, source, overwrite)
    traced = source.trace()
    pictures = Images(**images, declared=traced.declared_sizes)
    batches = Batches(calibration, traced.graph.inputs, pictures)
    del traced  # it holds the weights, which are read again
    if (example := next(iter(batches), None)) is None:
        raise GraphqError(f"{calibration} holds no samples.")
    before = models.size_of(source.files)
    quantized = api.quantize(
        source.model,
        example,
        calibration=batches,
        qconfig=settings,
        skip=skip,
        rules=rule_set,
        min_sqnr=min_sqnr,
    )
    size, layers = models.write(quantized, output, overwrite, weight_bits), report(quantized)
    if page:
        layers.save(page)
    found = {"output": str(output), "file_bytes": size, "source_bytes": before}
    lines = [*summary(layers), f"Wrote {output}: {size_text(size)}, from {size_text(before)}."]
    _show(as_json, found | facts.report_facts(layers), lines)


@command.command()
@options.model
@click.option(
    "--shape",
    "shapes",
    type=options.Numbers(int, "1,3,224,224"),
    multiple=True,
    help="An input's shape, once for each input. By default, the example's.",
)
@click.option("--runs", type=click.IntRange(1), default=50, show_default=True, help="Timed calls.")
@options.threads
@options.as_json
def bench(model: Path, shapes: Shapes, runs: int, threads: int | None, as_json: bool) -> None:
    """Time a model on graphq's kernels. A model that is not a .graphq file runs in float."""
    if threads:
        lowering.set_num_threads(threads)
    graph, notes, _ = models.open_graph(model)
    if not models.is_graphq(model):
        graph = rewrite(graph, DEFAULT).graph
    found = facts.latency(graph, shapes or notes.shapes or usual_shapes(graph), runs)
    line = "{median_ms:.3f} ms a call (fastest {min_ms:.3f}, 90th percentile {p90_ms:.3f})"
    sizes = ", ".join("x".join(map(str, shape)) for shape in found["shapes"])
    _show(as_json, found, [f"{line.format(**found)} on {sizes}."])
