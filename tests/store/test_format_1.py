"""Files written by the first release. They must never be written again: that is the promise."""

import re
from pathlib import Path

import numpy as np
import pytest

import graphq
from graphq.ir import OPS
from graphq.store.graphs import attribute_types

KEPT = Path(__file__).with_name("format_1")


def test_a_file_with_every_op_loads_and_gives_its_old_answers():
    model, kept = graphq.load(KEPT / "every_op.graphq"), np.load(KEPT / "every_op.npz")
    inputs = {name: kept[f"input {name}"] for name in ("x", "image", "ids", "mask")}
    results = model(**inputs)
    assert len(results) == len(kept) - len(inputs)
    for name, result in results.items():
        np.testing.assert_allclose(result, kept[name], 1e-4, 1e-4, err_msg=name, strict=True)
    assert graphq.report(model).sqnr_db == 30


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_file_with_a_host_op_loads_and_sorts(framework):
    model = graphq.load(KEPT / f"{framework}_sort.graphq")
    assert len(graphq.report(model).host_ops) == 1
    np.testing.assert_array_equal(model(np.float32([[3, 1, 2]])), [[2, 4, 6]])


def test_the_manual_lists_every_attribute():
    manual = Path(__file__).parents[2].joinpath("docs", "file-format.md").read_text("utf-8")
    rows = manual.partition("| Op | Attributes |\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    cells = [[re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3]] for row in rows]
    listed = {name: attributes for names, attributes in cells for name in names}
    assert listed == {name: [*types] for name, op in OPS.items() if (types := attribute_types(op))}
