import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

import graphq
from graphq import GraphqError

IDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
LAYERS |= {"initializer_range": 0.15, **IDS}
GROUPED = {**LAYERS, "intermediate_size": 48, "num_key_value_heads": 2}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 48}
MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**LAYERS, n_positions=40)),
    "mistral": lambda: transformers.MistralForCausalLM(
        transformers.MistralConfig(**GROUPED | {"num_hidden_layers": 2}, sliding_window=9)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            **IDS, d_model=32, d_kv=8, d_ff=48, num_layers=1, num_heads=2, decoder_start_token_id=0
        )
    ),
    "whisper": lambda: transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            **IDS,
            **{f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in SIDES.items()},
            d_model=32,
            num_mel_bins=8,
            max_source_positions=20,
            max_target_positions=40,
            decoder_start_token_id=1,
            begin_suppress_tokens=None,
            init_std=0.15,
        )
    ),
}
TWELVE = {"min_new_tokens": 12, "max_new_tokens": 12}
# With 16 bits, a wrong position or a stale key shows far above the rounding.
FINE = graphq.QConfig(activation_bits=16, weight_bits=16)


def prompts(name, rows=3, seed=0):
    """Row i has i tokens of padding, at the start where the text goes on from the end."""
    random = torch.Generator().manual_seed(seed)
    if name == "whisper":
        return {"input_features": torch.randn(rows, 8, 40, generator=random)}
    mask = (torch.arange(7) >= torch.arange(rows)[:, None] % 4).long()
    mask = mask.flip(1) if name == "t5" else mask
    ids = torch.randint(3, 64, mask.shape, generator=random)
    return {"input_ids": ids * mask, "attention_mask": mask}


def quantize(model, name):
    data = [prompts(name, 8, 1)]
    return graphq.quantize(model, prompts(name, 1), calibration=data, qconfig=FINE)


@functools.cache
def pair(name):
    torch.manual_seed(0)
    return (model := MODELS[name]().eval()), quantize(model, name)


def assert_writes_alike(model, quantized, inputs, **options):
    options |= TWELVE | {"return_dict_in_generate": True, "output_logits": True}
    found = []
    for each in (model, quantized):
        torch.manual_seed(1)
        found.append(each.generate(**inputs, **options))
    assert torch.equal(found[0].sequences, found[1].sequences)
    torch.testing.assert_close(found[1].logits, found[0].logits, atol=0.02, rtol=0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3}, {"do_sample": True}, {"use_cache": False}], ids=str
)
def test_a_padded_batch_gets_the_models_own_tokens(name, options):
    model, quantized = pair(name)
    assert quantized._compiled.notes.has_step
    assert_writes_alike(model, quantized, prompts(name), **options)


@pytest.mark.parametrize("name", ["mistral", "t5"])
def test_a_token_is_one_native_call_with_no_new_schedule(name):
    quantized = pickle.loads(pickle.dumps(pair(name)[1]))
    quantized.generate(**prompts(name, 1), **TWELVE)
    program = quantized._own.generation.decoder(quantized._runner)._run
    assert len(program.executable.stages) == 1
    assert len(program._schedules) <= 2


def test_threads_get_their_own_texts():
    _, quantized = pair("mistral")

    def write(seed):
        return quantized.generate(**prompts("mistral", 1 + seed % 2, seed), **TWELVE).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write, range(16))) == list(map(write, range(16)))


def test_drafts_are_cropped_and_a_copied_cache_carries_on():
    model, quantized = pair("mistral")
    ids = prompts("mistral", 1)["input_ids"].repeat(1, 2)
    expected = model.generate(ids, **TWELVE)
    assert torch.equal(quantized.generate(ids, **TWELVE, prompt_lookup_num_tokens=3), expected)
    key = "cache" if "cache" in model(ids) else "past_key_values"
    cache = quantized(ids[:, :9], use_cache=True)[key]
    for _ in range(2):
        assert torch.equal(
            quantized.generate(ids, **TWELVE, **{key: copy.deepcopy(cache)}), expected
        )
    with pytest.raises(GraphqError, match="serves only that model"):
        model(ids[:, 9:], **{key: cache})
    with pytest.raises(GraphqError, match="serves only that model"):
        quantized(ids[:, 9:], **{key: model(ids[:, :9])[key]})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"min_new_tokens": 40, "max_new_tokens": 40}, "out of range"),
    ],
)
def test_what_a_step_cannot_do_is_refused(options, cause):
    with pytest.raises(GraphqError, match=cause):
        pair("gpt2")[1].generate(**prompts("gpt2"), **TWELVE | options)


def test_a_mask_that_the_model_ignores_may_be_given_though_the_example_had_none():
    mask = (torch.arange(40) < torch.tensor([[40], [30], [9]])).long()
    assert_writes_alike(*pair("whisper"), prompts("whisper") | {"attention_mask": mask})


def test_a_streamer_gets_each_token():
    tokens = []
    streamer = SimpleNamespace(put=lambda x: tokens.extend(x.flatten().tolist()), end=lambda: None)
    assert pair("gpt2")[1].generate(**prompts("gpt2", 1), **TWELVE, streamer=streamer).tolist() == [
        tokens
    ]


def test_a_static_cache_in_the_settings_gives_way_to_the_steps_own():
    model, quantized = pair("gpt2")
    found = quantized.generate(**prompts("gpt2"), **TWELVE, cache_implementation="static")
    assert torch.equal(found, model.generate(**prompts("gpt2"), **TWELVE))


def test_banned_tokens_get_the_librarys_own_scores():
    model, quantized = pair("gpt2")
    options = {"suppress_tokens": [5, 9, 700], "begin_suppress_tokens": [7], "min_new_tokens": 2}
    options |= {"max_new_tokens": 4, "return_dict_in_generate": True, "output_scores": True}
    expected, found = (x.generate(**prompts("gpt2"), **options).scores for x in (model, quantized))
    assert [int(x[0].isinf().sum()) for x in found] == [4, 3, 2, 2]
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0)


def test_a_prepared_model_observes_each_text_once():
    model, _ = pair("gpt2")
    prepared = graphq.prepare(model, prompts("gpt2", 1))
    assert_writes_alike(model, prepared, prompts("gpt2"), num_beams=2)
    assert prepared._preparation.examples == 6
    assert graphq.convert(prepared).generate(**prompts("gpt2"), **TWELVE).shape == (3, 19)


def test_a_step_that_is_not_the_models_own_gives_way_to_reading_the_whole_text():
    model = copy.deepcopy(pair("gpt2")[0])

    def shifted_with_a_cache(module, args, kwargs, result):
        result.logits = result.logits + bool(kwargs.get("use_cache"))

    model.register_forward_hook(shifted_with_a_cache, with_kwargs=True)
    quantized = quantize(model, "gpt2")
    assert any("off the model's own" in text for text in graphq.report(quantized).messages)
    assert_writes_alike(pair("gpt2")[0], quantized, prompts("gpt2"), num_beams=2)


def test_a_layer_that_fills_a_cache_is_no_part_of_a_model_in_parts():
    torch.manual_seed(0)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    config = transformers.LlamaConfig(**GROUPED, max_position_embeddings=12, rope_parameters=rope)
    model = transformers.LlamaForCausalLM(config).eval()
    assert_writes_alike(model, quantize(model, "llama"), prompts("llama"))


@pytest.mark.parametrize("name", ["gpt2", "t5"])
@torch.no_grad()
def test_a_loop_that_hands_the_cache_back_keeps_its_context(name):
    ids, found = prompts("gpt2", 1)["input_ids"], []
    key, fixed = ("decoder_input_ids", prompts(name, 1)) if name == "t5" else ("input_ids", {})
    mask = {} if fixed else {"attention_mask": torch.ones(1, 4, dtype=torch.long)}
    for each in pair(name):
        cache = each(**{key: (start := ids[:, :4].clone())}, **fixed, **mask).past_key_values
        start.zero_()
        copy.deepcopy(cache).crop(-2)
        found.append(each(**{key: ids[:, 4:]}, **fixed, past_key_values=cache).logits.detach())
    torch.testing.assert_close(*found, atol=0.02, rtol=0)


@pytest.mark.parametrize("is_base", [True, False], ids=["base model", "hidden states"])
def test_a_model_with_no_cache_refuses_to_carry_a_text_on(is_base, tmp_path):
    model, ids = pair("gpt2")[0], prompts("gpt2", 1)["input_ids"]
    model, options = (model.transformer, {}) if is_base else (model, {"output_hidden_states": True})
    quantized = graphq.quantize(model, {"input_ids": ids, **options}, qconfig=FINE)
    graphq.save(quantized, path := tmp_path / "m.graphq")
    expected = model(ids, **options)
    fused = [graphq.fuse(model, ids)] if is_base else []
    for each in (quantized, graphq.load(path, into=model), *fused):
        found = each(ids, **options)
        assert list(found) == list(expected)
        torch.testing.assert_close(found[0], expected[0], atol=0.02, rtol=0)
        assert each(ids, **options, use_cache=False).past_key_values is None
        for asked in ({"past_key_values": found.past_key_values}, {"use_cache": True}):
            with pytest.raises(GraphqError, match="keeps no cache"):
                each(ids[:, :1], **options, **asked)


def test_an_encoder_gets_no_placeholder_for_a_cache():
    model = transformers.BertModel(transformers.BertConfig(**LAYERS, intermediate_size=48)).eval()
    ids = prompts("gpt2", 1)["input_ids"]
    assert graphq.quantize(model, ids)(ids).past_key_values is None


def test_texts_that_are_packed_into_one_row_are_refused():
    ids, positions = prompts("gpt2", 1)["input_ids"][:, :6], torch.tensor([[0, 1, 2, 0, 1, 2]])
    with pytest.raises(GraphqError, match="several texts"):
        pair("gpt2")[1](input_ids=ids, position_ids=positions, use_cache=False)
