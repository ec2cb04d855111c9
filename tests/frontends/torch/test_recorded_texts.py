"""A model that was prepared with no example, and then only asked to generate."""

import pytest
import torch

import graphq
from tests.frontends.torch.test_generation import FINE, MODELS, TWELVE, assert_writes_alike, prompts


@pytest.mark.parametrize("name", ["mistral", "whisper"])
def test_generate_calibrates_and_the_file_generates_with_no_float_weights(name, tmp_path):
    torch.manual_seed(0)
    prepared = graphq.prepare(model := MODELS[name]().eval(), qconfig=FINE)
    prepared.generate(**prompts(name, 8, 1), **TWELVE, num_beams=2)
    graphq.save(graphq.convert(prepared), path := tmp_path / "m.graphq")
    with torch.device("meta"):
        blank = MODELS[name]()
    loaded = graphq.load(path, into=blank)
    assert loaded._compiled.notes.has_step
    assert_writes_alike(model, loaded, prompts(name))
