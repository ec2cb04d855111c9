"""Quantize one model of every torchvision family, and five transformers.

    python benchmarks/sweep.py                      # all of them
    python benchmarks/sweep.py --small resnet18 bert

Weights are seeded, not trained, so SQNR shows faults and says little about accuracy. The exit
status is 1 if a model fails, has under 90% of its multiply-adds in integers or climbed to float, is
slower than float, has under 20 dB, or reports over 6 dB more than it has.
Needs torchvision and transformers.
"""

import argparse
import functools
import statistics
import sys
import time

import torch
import torchvision
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import graphq

TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet inception_v3
    maxvit_t mnasnet1_0 mobilenet_v2 mobilenet_v3_large regnet_y_400mf resnet18 resnext50_32x4d
    shufflenet_v2_x1_0 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_32 wide_resnet50_2
    deeplabv3_mobilenet_v3_large fcn_resnet50 lraspp_mobilenet_v3_large
"""
# These take only one size, so --small leaves them as they are.
FIXED_SIDES = {"inception_v3": 299, "maxvit_t": 224, "vit_b_32": 224}
BATCHES = 4
LEAST_DB, MOST_OVERSTATED_DB = 20, 6


def vision(name, small):
    options = {}
    if name in torchvision.models.list_models(torchvision.models.segmentation):
        options = {"weights_backbone": None}
    elif name in ("googlenet", "inception_v3"):
        options = {"init_weights": False, "aux_logits": False}
    model = torchvision.models.get_model(name, **options)
    side = FIXED_SIDES.get(name, 96 if small else 224)
    images = torch.randn(BATCHES + 1, 3, side, side)
    for module in model.eval().modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = None
        elif isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()  # a ViT's head starts at zero
    model(images)  # settles the batch norms
    return model.eval(), [(image[None],) for image in images]


def depth(small, key="num_hidden_layers"):
    return {key: 2} if small else {}


def text(model_class, config_class, small):
    model = model_class(config_class(**depth(small)))
    ids = torch.randint(1000, (BATCHES + 1, 1, 128))
    return model.eval(), [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids]


def whisper(small):
    positions = 100 if small else 1500
    config = transformers.WhisperConfig(max_source_positions=positions, decoder_layers=1)
    features = torch.randn(BATCHES + 1, 1, config.num_mel_bins, 2 * positions)
    return transformers.WhisperModel(config).encoder.eval(), [(x,) for x in features]


def wav2vec2(small):
    model = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**depth(small)))
    return model.eval(), [(x,) for x in torch.randn(BATCHES + 1, 1, 16_000 if small else 48_000)]


MODELS = {
    **{name: functools.partial(vision, name) for name in TORCHVISION.split()},
    "bert": functools.partial(text, transformers.BertModel, transformers.BertConfig),
    "gpt2": functools.partial(text, transformers.GPT2LMHeadModel, transformers.GPT2Config),
    "t5_encoder": functools.partial(text, transformers.T5EncoderModel, transformers.T5Config),
    "whisper_encoder": whisper,
    "wav2vec2": wav2vec2,
}


def call(model, batch):
    result = model(**batch) if isinstance(batch, dict) else model(*batch)
    return tree_leaves(result)[0]


def seconds(model, batch, runs):
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        call(model, batch)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def measure(name, small, runs):
    """The model's row, and whether it meets the targets."""
    torch.manual_seed(0)
    model, (unseen, *calibration) = MODELS[name](small)
    quantized = graphq.quantize(model, calibration[0], calibration=calibration)
    report = graphq.report(quantized)
    exact, near = call(model, unseen), call(quantized, unseen)
    sqnr = 20 * torch.log10(exact.norm() / (exact - near).norm())
    speed_up = seconds(model, unseen, runs) / seconds(quantized, unseen, runs)
    hosts = ", ".join(sorted(set(report.host_ops))) or "none"
    ratios = f"{sqnr:.1f} dB | {report.sqnr_db:.1f} dB"
    row = f"{speed_up:.2f}x | {ratios} | {report.int8_fraction:.1%} | {hosts}"
    is_right = sqnr >= max(LEAST_DB, report.sqnr_db - MOST_OVERSTATED_DB)
    layers = report.layers
    climbed = sum(x.multiply_adds for x in layers if x.reason.startswith("needed in float"))
    is_covered = report.int8_fraction + climbed / sum(x.multiply_adds for x in layers) >= 0.9
    return row, is_right and speed_up >= 1 and is_covered


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("models", nargs="*", help="default: all")
    parser.add_argument(
        "--small", action="store_true", help="96-pixel images, 2-layer transformers"
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runs", type=int, default=9, help="timed calls of each model")
    options = parser.parse_args()
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"no model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    graphq.set_num_threads(options.threads)
    print("| Model | Speed-up | SQNR | Reported | In int8 | Host ops |\n|---|---|---|---|---|---|")
    missed = []
    for name in options.models or MODELS:
        try:
            row, met = measure(name, options.small, options.runs)
        except Exception as error:
            row, met = f"failed: {error!r} | | | |", False
        print(f"| {name} | {row} |", flush=True)
        missed += [] if met else [name]
    return f"Missed: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
