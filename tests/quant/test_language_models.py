"""What the defaults do for transformers that write text."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import graphq
from graphq import QConfig
from graphq.ir import FLOAT, TensorType, ops
from graphq.pipeline.climb.costs import Costs
from graphq.pipeline.climb.search import climb
from tests.quant.helpers import batches, in_one_step, sqnr


def test_a_rare_row_is_not_drowned_by_its_spike(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.RMSNorm(1024), nn.Linear(1024, 16)).eval()
    model[1].weight.data[:, 7] /= 5
    model[1].weight.data[:, :4] *= 3
    data = batches(1, 512, 1024, count=20)
    for text in data:
        text[:, 0, 7] = 300

    def on_first_tokens():
        quantized = in_one_step(model, data[:16], min_sqnr=0)
        return sqnr(model, quantized, torch.cat(data[16:])[:, :1]), sqnr(model, quantized, data[-1])

    first, every = on_first_tokens()
    monkeypatch.setattr("graphq.quant.choice.run_time._TALLEST_SPIKES", ())
    untamed_first, untamed_every = on_first_tokens()
    assert first > untamed_first + 1
    assert every > untamed_every - 1  # the most that taming may cost


def test_the_climb_aims_higher_for_text():
    def ranked():
        raise LookupError

    assert climb(lambda steps: 31, ranked, None) == ({}, ())
    with pytest.raises(LookupError):
        climb(lambda steps: 31, ranked, None, writes_text=True)


def test_a_wide_input_costs_the_head_one_row():
    x = ops.input_(name="x", type=TensorType(FLOAT, (100, 8)))
    head = ops.linear(x, np.ones((50, 8), FLOAT), np.zeros(50, FLOAT))
    both = Costs({}, 1, head=head), Costs({}, 1)
    assert [x.of_layer(head, 2, 1) - x.of_layer(head, 1, 1) for x in both] == [400, 40_000]


def test_four_bit_weights_generate_with_a_cache():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 99}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=1, initializer_range=0.2, tie_word_embeddings=True
    )
    model, data = transformers.LlamaForCausalLM(config), {"input_ids": torch.randint(99, (8, 24))}
    quantized = graphq.quantize(model.eval(), data, qconfig=QConfig(weight_bits=4), min_sqnr=0)
    assert [x.weight_bits for x in graphq.report(quantized).layers] == [8, *[4] * 7, 8]
    text = quantized.generate(data["input_ids"][:1, :5], min_new_tokens=8, max_new_tokens=8)
    assert torch.equal(quantized(input_ids=text).logits[0, 4:-1].argmax(1), text[0, 5:])
