"""Quantization-aware training in Paddle, on scikit-learn's handwritten digits."""

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import graphq


def train(model, images, labels, epochs, rate):
    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    model.train()
    for _ in range(epochs):
        for x, y in zip(images.split(20), labels.split(20), strict=True):
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.clear_grad()
    model.eval()


def make_fragile(first, second):
    """So small a network survives 8 bits. This one computes the same from terms that cancel."""
    size = len(first.bias)
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((size, size))).Q
    mix = (rotation * np.logspace(-1.6, 1.6, size)).T.astype(np.float32)
    first.weight.set_value(first.weight.numpy() @ mix)
    first.bias.set_value(first.bias.numpy() @ mix)
    second.weight.set_value(np.linalg.inv(mix) @ second.weight.numpy())


def main():
    paddle.seed(0)
    digits = load_digits()
    data = (digits.images[:, None] / 16).astype(np.float32), digits.target
    split = train_test_split(*data, train_size=1280, random_state=0)
    images, held_out, labels, truth = map(paddle.to_tensor, split)
    model = nn.Sequential(
        *(nn.Conv2D(1, 16, 3), nn.BatchNorm2D(16), nn.ReLU(), nn.Conv2D(16, 16, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64, 16), nn.Linear(16, 10)),
    )
    train(model, images, labels, epochs=6, rate=1e-2)
    make_fragile(model[-2], model[-1])

    plain = graphq.quantize(model, images[:8], calibration=images.split(5), min_sqnr=0)

    prepared = graphq.prepare_qat(model, images[:8])
    train(prepared, images, labels, epochs=4, rate=3e-3)
    graphq.freeze(prepared)
    train(prepared, images, labels, epochs=2, rate=1e-3)
    trained = graphq.convert(prepared)

    models = {"float": model, "quantize": plain, "prepare_qat": trained}
    return {
        name: float(np.mean((each(held_out).argmax(1) == truth).numpy()))
        for name, each in models.items()
    }


if __name__ == "__main__":
    for name, accuracy in main().items():
        print(f"{name:12}{accuracy:.1%}")
