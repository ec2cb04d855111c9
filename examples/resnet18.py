"""Quantize a pretrained ResNet-18, and print its speed, size and agreement with float.

The weights come from the Hugging Face hub. The images are random crops of the two photos that
ship with scikit-learn; with your own model, calibrate on about 100 inputs like those it will see.
"""

import tempfile
import timeit
from pathlib import Path

import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_images

import graphq

torch.manual_seed(0)
torch.set_grad_enabled(False)
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
crop = timm.data.create_transform(224, is_training=True, color_jitter=0)
photos = [Image.fromarray(photo) for photo in load_sample_images().images]
images = [crop(photo)[None] for _ in range(48) for photo in photos]
calibration, held_out = images[:64], torch.cat(images[64:])

quantized = graphq.quantize(model, images[0], calibration=calibration)


def milliseconds(net):
    return 1000 * min(timeit.repeat(lambda: net(images[0]), number=1, repeat=30))


with tempfile.TemporaryDirectory() as folder:
    graphq.save(quantized, Path(folder, "resnet18.graphq"))
    size = Path(folder, "resnet18.graphq").stat().st_size
float_size = sum(parameter.nbytes for parameter in model.parameters())
before, after = milliseconds(model), milliseconds(quantized)
expected, answers = model(held_out), quantized(held_out)
same = (answers.argmax(1) == expected.argmax(1)).sum()
sqnr = 10 * torch.log10(expected.square().sum() / (answers - expected).square().sum())

print(f"Speed:     {before:.1f} ms in float, {after:.1f} ms in int8 ({before / after:.1f}x)")
print(f"Size:      {float_size / 1e6:.1f} MB in float, {size / 1e6:.1f} MB in int8")
print(f"Agreement: the same top class on {same} of {len(held_out)} images; SQNR {sqnr:.1f} dB")
