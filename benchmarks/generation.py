"""Greedy ``generate`` of a decoder-only model at batch 1, in float and quantized.

    python benchmarks/generation.py HuggingFaceTB/SmolLM2-135M-Instruct --threads 2

The model comes from the Hugging Face hub, and calibrates on this project's manual. A token's time
is the median over 21 neighbours, and includes what transformers does between two steps.
"""

import argparse
import statistics
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphq

PROMPT, AROUND = 64, 10
PLACES = (100, 1000)


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def milliseconds(model, prompt, count):
    """For each of so many new tokens."""
    model.generate(**prompt, max_new_tokens=2, do_sample=False)
    lengths, clock = {"min_new_tokens": count, "max_new_tokens": count}, Clock()
    model.generate(**prompt, **lengths, do_sample=False, streamer=clock)
    return (torch.tensor(clock.times, dtype=torch.float64).diff() * 1e3).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--file", type=Path, help="the quantized model, which is made if missing")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    graphq.set_num_threads(args.threads)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()
    pages = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    text = "".join(page.read_text("utf-8") for page in pages)
    ids = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text)["input_ids"][: 32 * PROMPT])
    data = [{"input_ids": x, "attention_mask": torch.ones_like(x)} for x in ids.view(32, 1, -1)]
    if args.file and args.file.exists():
        quantized = graphq.load(args.file, into=model)
    else:
        quantized = graphq.quantize(model, data[0], calibration=data)
        if args.file:
            graphq.save(quantized, args.file)
    print(f"{'ms for':8}{'the prompt':>12}", *(f"{f'token {at}':>12}" for at in PLACES))
    for name, each in (("graphq", quantized), ("float", model)):
        times = milliseconds(each, data[0], PLACES[-1] + AROUND - PROMPT)
        near = (times[at - PROMPT - AROUND - 1 : at - PROMPT + AROUND] for at in PLACES)
        print(f"{name:8}{times[0]:12.1f}", *(f"{statistics.median(x):12.2f}" for x in near))


if __name__ == "__main__":
    main()
