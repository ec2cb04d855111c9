"""Quantization-aware training in torch, on scikit-learn's handwritten digits."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import graphq


def train(model, images, labels, epochs, rate):
    optimizer = torch.optim.Adam(model.parameters(), rate)
    model.train()
    for _ in range(epochs):
        for x, y in zip(images.split(64), labels.split(64), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    model.eval()


@torch.no_grad()
def make_fragile(first, second):
    """So small a network survives 8 bits. This one computes the same from terms that cancel."""
    size = first.out_features
    mix = torch.linalg.qr(torch.randn(size, size)).Q * torch.logspace(-1.6, 1.6, size)
    first.weight.copy_(mix @ first.weight)
    first.bias.copy_(mix @ first.bias)
    second.weight.copy_(second.weight @ mix.inverse())


def main():
    torch.manual_seed(0)
    digits = load_digits()
    data = torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target)
    images, held_out, labels, truth = train_test_split(*data, train_size=1280, random_state=0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64, 16), nn.Linear(16, 10)),
    )
    train(model, images, labels, epochs=6, rate=1e-2)
    make_fragile(model[-2], model[-1])

    plain = graphq.quantize(model, images[:8], calibration=images.split(256), min_sqnr=0)

    prepared = graphq.prepare_qat(model, images[:8])
    train(prepared, images, labels, epochs=4, rate=3e-3)
    graphq.freeze(prepared)
    train(prepared, images, labels, epochs=2, rate=1e-3)
    trained = graphq.convert(prepared)

    models = {"float": model, "quantize": plain, "prepare_qat": trained}
    return {
        name: (each(held_out).argmax(1) == truth).float().mean().item()
        for name, each in models.items()
    }


if __name__ == "__main__":
    for name, accuracy in main().items():
        print(f"{name:12}{accuracy:.1%}")
