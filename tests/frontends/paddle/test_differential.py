"""Random legacy and PIR programs: graphq and both of its exports against stock Paddle.

Each round draws every op once in each format. ``GRAPHQ_TEST_ROUNDS=20`` runs that many.
"""

import functools
import itertools
import os
import re
from pathlib import Path

import numpy as np
import paddle
import pytest

import graphq
from graphq.export.paddle.writer import export_program
from graphq.frontends.paddle import pir
from graphq.frontends.paddle.predictors import Predictor
from graphq.frontends.paddle.saved.source import deserialized
from graphq.ir import ops, reference
from graphq.patterns import DEFAULT, rewrite
from tests.support.paddle_models import assert_same, randn, saved, settle
from tests.support.random_ops import DRAWS, LEGACY_ONLY
from tests.support.random_programs import Drawing

ROUNDS = int(os.environ.get("GRAPHQ_TEST_ROUNDS", "1"))
FORMATS = (".pdmodel", ".json")
PROGRAMS = 12  # in a round, for each format


@functools.cache
def drawn(round_, suffix, index):
    order = np.random.default_rng([round_, len(suffix)]).permutation(sorted(DRAWS))
    drawing = Drawing([round_, len(suffix), index], suffix)
    for kind in order[index::PROGRAMS]:
        if suffix == ".pdmodel" or kind not in LEGACY_ONLY:
            assert drawing.add(DRAWS[kind]), f"{kind}: {drawing.refusal}"
    return drawing


def stock(path, tuned, inputs):
    predictor = Predictor((path, path.with_suffix(".pdiparams")), tuned)
    return [predictor({"image": x}) for x in inputs]


def hold_to_paddle(path, inputs):
    """With no check to mend a converter or a rule, and with no host op to hide behind."""
    expected = stock(path, False, inputs)
    graph = rewrite(graphq.trace(path, None), DEFAULT).graph

    assert [node.attrs["call"].name for node in graph.nodes if node.op is ops.host] == []
    for x, answers in zip(inputs, expected, strict=True):
        assert_same(reference.run(graph, [x]), answers)
    for suffix in FORMATS:
        target = path.with_name(f"out_{suffix[1:]}{suffix}")
        for file, data in export_program(graph, target, graph.output_names, trained=True).items():
            file.write_bytes(data)
        for found, answers in zip(stock(target, True, inputs), expected, strict=True):
            assert_same(found, answers)


@pytest.mark.parametrize("index", range(PROGRAMS))
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("round_", range(ROUNDS))
def test_graphq_and_its_exports_agree_with_paddle(round_, suffix, index, tmp_path):
    drawing = drawn(round_, suffix, index)
    hold_to_paddle(drawing.write(tmp_path / f"m{suffix}"), drawing.x.values)


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """The ops that no legacy op is translated to."""

    class Newest(paddle.nn.Layer):
        def forward(self, x):
            counted = paddle.range(1, x.shape[3], 2, dtype="float32") + self.bias
            product = paddle._C_ops.matmul_with_flatten(x, self.weight, 3, 1)
            while (product * product).mean() > 0.2:
                product = product.sin() if product.sum() > 0 else product / 2
            return counted, product, paddle.assign(x.sin(), x.cos())

    model = Newest()
    model.bias, model.weight = model.create_parameter([1]), model.create_parameter([7, 7])
    return saved(settle(model), tmp_path_factory.mktemp("newest") / "m", [None, 4, None, 7])


def test_so_do_the_ops_that_only_paddle_3_writes(newest):
    hold_to_paddle(newest, [randn(2, 4, 5, 7), randn(1, 4, 3, 7)])


def test_every_documented_op_is_drawn(newest, tmp_path):
    page = (Path(__file__).parents[3] / "docs" / "operators.md").read_text()
    cells = re.findall(r"^\| `.*\|(.*)\|.*\|$|^Paddle: (.*)$", page, re.M)
    documented = set(re.findall(r"`(\w+)`", " ".join(itertools.chain(*cells))))
    paths = [drawn(0, ".json", i).write(tmp_path / f"m{i}.json") for i in range(PROGRAMS)]
    read = [deserialized(path.read_bytes()) for path in (newest, *paths)]
    found = {pir.short_name(x) for p in read for op in p.global_block().ops for x in pir.nested(op)}

    assert len(documented) > 150
    missing = documented - found - LEGACY_ONLY
    assert not missing, f"No program has {sorted(missing)}."
