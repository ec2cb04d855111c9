"""Small models in either framework. graphq 0.1 wrote format_1/states.npz for those in ``KEPT``."""

import numpy as np
import paddle
import torch

X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)


def model_of(library, forward, outputs=4, seed=0, dtype="float32"):
    """``forward`` has a linear layer, ``self.fc``."""
    base = torch.nn.Module if library is torch else paddle.nn.Layer
    (torch.manual_seed if library is torch else paddle.seed)(seed)
    model = type("Model", (base,), {"forward": forward})()
    model.fc = library.nn.Linear(8, outputs)
    model.to(dtype=getattr(library, dtype)).eval()
    return model


def tensor(library, array):
    return torch.tensor(array) if library is torch else paddle.to_tensor(array)


def plain(self, x):
    return self.fc(x)


def narrowing(self, x):
    return self.fc(x.to(self.fc.weight.dtype))


def overwriting(self, x):
    return self.fc(x.tanh_())


KEPT = {
    "torch double": (torch, plain, "float64", "float64"),
    "paddle double input": (paddle, narrowing, "float32", "float64"),
    "torch overwriting": (torch, overwriting, "float32", "float32"),
    "paddle overwriting": (paddle, overwriting, "float32", "float32"),
}
"""The library, ``forward``, and the types of the weights and the input."""
