"""Options that several commands take, and the types of their values."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path)


class Numbers(click.ParamType[tuple[Any, ...]]):
    """Such as ``1,3,224,224`` or ``48x320``."""

    name = "numbers"

    def __init__(self, kind: Callable[[str], Any], example: str) -> None:
        self.kind, self.example = kind, example

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[Any, ...]:
        if isinstance(value, tuple):
            return value
        try:
            return tuple(map(self.kind, re.split(r"\s*[,x]\s*|\s+", value.strip("[]() "))))
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers such as {self.example}.", param, ctx)


def _html(ctx: click.Context, param: click.Parameter, path: Path | None) -> Path | None:
    """The suffix keeps a slip of the hand from replacing a model with a page."""
    if path and path.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter(f"{path} must end with .html.")
    return path


model = click.argument("model", type=PATH)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
output = click.option(
    "-o", "--output", type=PATH, required=True, help="A .graphq, .onnx, .pdmodel or .json file."
)
overwrite = click.option("--overwrite", is_flag=True, help="Let the output replace MODEL.")
report = click.option(
    "--report", "page", type=PATH, callback=_html, help="Also write the report, as an HTML page."
)
rules = click.option(
    "--rules",
    multiple=True,
    metavar="FILE.py|NAME",
    help="Your own rules, or an installed package's. Can be repeated.",
)
check = click.option(
    "--check", is_flag=True, help="Run each rewrite on values, and name one that changes them."
)
min_sqnr = click.option(
    "--min-sqnr",
    type=click.FloatRange(0),
    metavar="DB",
    help="Give layers more bits until the result is this near float; 20 by default, 0 for none.",
)
threads = click.option("--threads", type=click.IntRange(1), help="The number of threads.")
