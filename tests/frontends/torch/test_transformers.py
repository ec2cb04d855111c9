import inspect
import pickle

import pytest
import torch
import transformers

import graphq
from graphq import GraphqError
from graphq.ir import ops
from tests.support.torch_models import assert_near, assert_same

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "very"]
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": len(WORDS), "bos_token_id": 2, "eos_token_id": 3}


def tokens(batch, length):
    mask = torch.arange(length) < torch.arange(length, length - batch, -1).clamp(1)[:, None]
    return {"input_ids": torch.randint(5, 10, (batch, length)), "attention_mask": mask.long()}


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
    config = transformers.BertConfig(**TEXT, intermediate_size=48, initializer_range=0.2)
    model = transformers.BertForSequenceClassification(config).eval()
    batch = tokenizer(["a good film", "very very bad", "bad"], padding=True, return_tensors="pt")
    example = tokenizer("a good film", return_tensors="pt")
    calibration = [{**batch, "labels": torch.zeros(3)}]
    return model, graphq.quantize(model, example, calibration=calibration), tokenizer


def test_a_pipeline_takes_the_quantized_model_without_complaint(bert, capfd):
    model, quantized, tokenizer = bert
    expected, got = (
        transformers.pipeline("text-classification", each, tokenizer=tokenizer, top_k=None)(
            ["a very good film", "bad"], batch_size=2
        )
        for each in (model, pickle.loads(pickle.dumps(quantized)))
    )
    assert "not supported" not in capfd.readouterr().err
    for wanted, found in zip(expected, got, strict=True):
        scores = [{row["label"]: row["score"] for row in rows} for rows in (wanted, found)]
        assert scores[1] == pytest.approx(scores[0], abs=0.03)


def test_config_keywords_and_result_class_are_kept(bert):
    model, quantized, tokenizer = bert
    inputs = tokenizer("very good", return_tensors="pt")
    assert quantized.config.to_dict() == model.config.to_dict()
    assert list(inspect.signature(quantized.forward).parameters) == list(
        inspect.signature(model.forward).parameters
    )
    assert type(quantized(**inputs, return_dict=True, labels=None)) is type(model(**inputs))
    with pytest.raises(GraphqError, match="output_hidden_states"):
        quantized(**inputs, output_hidden_states=True)
    with pytest.raises(GraphqError, match="512"):
        quantized(**tokenizer("a " * 600, return_tensors="pt"))


def test_padding_does_not_change_a_sentences_answer(bert):
    _, quantized, tokenizer = bert
    short, long = (
        quantized(
            **tokenizer("a good film", padding="max_length", max_length=n, return_tensors="pt")
        )
        for n in (16, 128)
    )
    torch.testing.assert_close(short.logits, long.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "causal"),
    [
        (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**TEXT)), True),
        (lambda: transformers.DistilBertModel(transformers.DistilBertConfig(**TEXT)), False),
        (
            lambda: transformers.LlamaModel(
                transformers.LlamaConfig(**TEXT, intermediate_size=48, num_key_value_heads=1)
            ),
            True,
        ),
    ],
    ids=["gpt2", "distilbert", "llama"],
)
def test_attention_is_one_op_with_a_mask_of_one_row_at_any_length(family, causal):
    model = family().eval()
    fused = graphq.fuse(model, tokens(1, 6))
    graph = fused._compiled.graph
    assert not any(node.op is ops.host for node in graph.nodes)
    (attention,) = (node for node in graph.nodes if node.op is ops.attention)
    assert (attention.inputs[3].shape[1:3], attention.attrs["causal"]) == ((1, 1), causal)
    for inputs in (tokens(3, 9), tokens(1, 1)):
        assert_same(lambda **k: model(**k)[0], lambda **k: fused(**k)[0], **inputs)


def test_a_decoder_with_no_mask_takes_any_batch():
    model = transformers.GPT2Model(transformers.GPT2Config(**TEXT)).eval()
    fused = graphq.fuse(model, tokens(1, 6)["input_ids"])
    assert_same(lambda x: model(x)[0], lambda x: fused(x)[0], tokens(3, 4)["input_ids"])


def test_a_vision_transformer_needs_no_mask_and_no_host_op():
    config = transformers.ViTConfig(**SIZES, intermediate_size=48, image_size=16, patch_size=4)
    model, x = transformers.ViTModel(config).eval(), torch.randn(4, 3, 16, 16)
    quantized = graphq.quantize(model, x[:1], calibration=[x])
    assert not graphq.report(quantized).host_ops
    nodes = quantized._compiled.graph.nodes
    assert [len(node.inputs) for node in nodes if node.op is ops.attention] == [3]
    assert_near(model, quantized, x)


def test_a_file_goes_back_into_a_pipeline_from_the_config_alone(bert, tmp_path):
    model, quantized, tokenizer = bert
    graphq.save(quantized, tmp_path / "m.graphq")
    with torch.device("meta"):
        blank = type(model)(model.config)
    loaded = graphq.load(tmp_path / "m.graphq", into=blank)
    expected, got = (
        transformers.pipeline("text-classification", each, tokenizer=tokenizer)(["a good film"])
        for each in (quantized, loaded)
    )
    assert got == expected
    inputs = tokenizer("very good", return_tensors="pt")
    assert type(loaded(**inputs)) is type(model(**inputs))
    assert torch.equal(loaded(inputs["input_ids"]).logits, quantized(**inputs).logits)
    with pytest.raises(GraphqError, match="float weights"):
        loaded.save_pretrained(tmp_path / "float")
    loaded.config.problem_type = "regression"
    with pytest.raises(GraphqError, match="problem_type' has been changed"):
        loaded(**inputs)
