"""Chat with a quantized language model. An empty line ends it.

    python examples/chat.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--file chat.graphq]

The first run downloads the model, quantizes it and saves the file. Later runs need only that file,
the configuration and the tokenizer.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    TextStreamer,
)

import graphq

TOPICS = ["rainbows", "sorting a list in Python", "baking bread", "the Roman empire"]
REQUESTS = ["Explain {} to a child.", "Write a short poem about {}.", "List three facts on {}."]


def prompt(tokenizer, messages):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )


def quantize(name, tokenizer, file):
    """The model calibrates on its own answers."""
    prepared = graphq.prepare(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    for question in (request.format(topic) for topic in TOPICS for request in REQUESTS):
        messages = [{"role": "user", "content": question}]
        prepared.generate(**prompt(tokenizer, messages), max_new_tokens=64)
    graphq.save(graphq.convert(prepared), file)


def load(name, file):
    with torch.device("meta"):
        blank = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    blank.generation_config = GenerationConfig.from_pretrained(name)
    return graphq.load(file, into=blank)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--file", type=Path, default=Path("chat.graphq"))
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    if not args.file.exists():
        quantize(args.model, tokenizer, args.file)
    model, messages = load(args.model, args.file), []
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    while question := input("> ").strip():
        messages.append({"role": "user", "content": question})
        inputs = prompt(tokenizer, messages)
        written = model.generate(**inputs, max_new_tokens=256, streamer=streamer)
        answer = written[0, inputs["input_ids"].shape[1] :]
        messages.append(
            {"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)}
        )


if __name__ == "__main__":
    main()
