"""Train a small Paddle network on scikit-learn's digits, quantize it, and compare the two."""

import numpy as np
import paddle
from paddle import nn
from sklearn.datasets import load_digits

import graphq

paddle.seed(0)
digits = load_digits()
images = paddle.to_tensor(digits.images[:, None].astype(np.float32) / 16)
labels = paddle.to_tensor(digits.target)
train = paddle.io.TensorDataset([images[:1400], labels[:1400]])
loader = paddle.io.DataLoader(train, batch_size=50)

model = nn.Sequential(
    *(nn.Conv2D(1, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU()),
    *(nn.Conv2D(16, 32, 3, stride=2), nn.BatchNorm2D(32), nn.Hardswish()),
    *(nn.Flatten(), nn.Linear(288, 10)),
)
optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
for _ in range(4):
    for x, y in loader:
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.clear_grad()
model.eval()

quantized = graphq.quantize(model, images[:1], calibration=loader)

print(graphq.report(quantized))
for name, net in (("float", model), ("int8", quantized)):
    right = net(images[1400:]).argmax(1) == labels[1400:]
    print(f"{name}: {right.numpy().mean():.1%} of held-out digits right")
