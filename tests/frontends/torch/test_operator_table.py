import runpy
from pathlib import Path

import torch

from graphq.frontends.torch.converters import CONVERTERS

DOCS = Path(__file__).parents[3] / "docs"


def test_the_page_of_operators_is_current():
    page = runpy.run_path(str(DOCS / "operators.py"))["page"]()
    assert (DOCS / "operators.md").read_text("utf-8") == page, "run python docs/operators.py"


def test_every_converter_is_for_a_real_operator():
    assert [
        name for name in CONVERTERS if "." not in name and not hasattr(torch.ops.aten, name)
    ] == []
