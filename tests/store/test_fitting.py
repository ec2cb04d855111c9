from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

import graphq
from tests.store.state_models import KEPT, X, model_of, overwriting, plain, tensor

both = pytest.mark.parametrize("library", [torch, paddle], ids=["torch", "paddle"])


def load(model, state):
    (model.load_state_dict if isinstance(model, torch.nn.Module) else model.set_state_dict)(state)


def quantized(library, forward, example=None, **options):
    """With its example, as keywords."""
    example = {
        name: tensor(library, value) if isinstance(value, np.ndarray) else value
        for name, value in (example or {"x": X}).items()
    }
    return graphq.quantize(model_of(library, forward, **options), example), example


def two(self, x, y):
    return self.fc(x) - y[:, :4]


def flagged(self, x, negated=False):
    return -self.fc(x) if negated else self.fc(x)


OTHERS = {
    "classes": (r"\[\w+, 10\] for the output", {"forward": plain, "outputs": 10}, {}),
    "order": (
        r"inputs \(y, x\)",
        {"forward": two, "example": {"y": X, "x": X}},
        {"forward": two, "example": {"x": X, "y": X}},
    ),
    "keys": (
        r"outputs \(b, a\)",
        {"forward": lambda self, x: {"b": self.fc(x), "a": -self.fc(x)}},
        {"forward": lambda self, x: {"a": self.fc(x), "b": -self.fc(x)}},
    ),
    "free size": (r"\[2, 4\] for the output", {"forward": lambda self, x: self.fc(x)[::2]}, {}),
    "rank": ("for the input 'x'", {"forward": plain, "example": {"x": X[None]}}, {}),
    "type": ("bool", {"forward": lambda self, x: self.fc(x) > 0}, {}),
    "flag": (
        "negated=True",
        {"forward": flagged, "example": {"x": X, "negated": True}},
        {"forward": flagged},
    ),
    "overwrites": ("x_updated", {"forward": overwriting}, {}),
    "does not overwrite": ("x_updated", {"forward": plain}, {"forward": overwriting}),
}


@both
@pytest.mark.parametrize("difference", OTHERS)
def test_the_state_of_another_model_is_refused_and_changes_nothing(difference, library):
    message, theirs, ours = OTHERS[difference]
    other, _ = quantized(library, seed=1, **theirs)
    model, _ = quantized(library, **ours or {"forward": plain})
    [before] = model.state_dict().values()
    with pytest.raises(graphq.GraphqError, match=message):
        load(model, other.state_dict())
    np.testing.assert_array_equal(*(x.numpy() for x in [before, *model.state_dict().values()]))


@both
def test_the_state_of_the_same_model_loads_whatever_its_examples_size(library):
    def padded(self, x):
        y = self.fc(x)
        return (library.concat([y, y[:1]]) if x.shape[0] % 2 else y)[::2]

    other, example = quantized(library, padded, {"x": X[:3]}, seed=1)
    model, _ = quantized(library, padded)
    load(model, other.state_dict())
    np.testing.assert_array_equal(model(**example).numpy(), other(**example).numpy())


@both
def test_a_loaded_state_goes_on_overwriting_the_input(library):
    other, _ = quantized(library, overwriting, seed=1)
    model, _ = quantized(library, overwriting)
    load(model, other.state_dict())
    model(x := tensor(library, X))
    np.testing.assert_allclose(x.numpy(), np.tanh(X), atol=1e-6)


@pytest.mark.parametrize("name", KEPT)
def test_a_released_state_dict_gives_its_old_answers(name, tmp_path, caplog):
    library, forward, weights, inputs = KEPT[name]
    kept, x = np.load(Path(__file__).parent / "format_1" / "states.npz"), X.astype(inputs)
    model, _ = quantized(library, forward, {"x": x}, dtype=weights)
    load(model, dict.fromkeys(model.state_dict(), tensor(library, kept[f"{name} state"])))
    assert ("left its inputs" in caplog.text) == (forward is overwriting)
    load(model, model.state_dict())
    graphq.save(model, tmp_path / "m.graphq")
    answer = model(given := tensor(library, x)).numpy()
    np.testing.assert_allclose(answer, kept[f"{name} answer"], 1e-5, 1e-6, strict=True)
    np.testing.assert_array_equal(given.numpy(), x)
    np.testing.assert_array_equal(graphq.load(tmp_path / "m.graphq")(x), answer)
