"""What a classifier's run leaves is the trained model, in transformers and in treadle, under every layout."""

import shutil
from dataclasses import replace

import classifying
import pytest
import tiny_encoders
import torch
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, pipeline

import treadle
from treadle import Classify, InputError
from treadle.checkpoint.restore import find_source
from treadle.data.sample import whole_text
from treadle.model.preparing.scorer import Scorer

import ranks
import runs
import tiny

TEXTS = ["red cat a", "blue dog dog b cat a b cat dog"]
LORA = {"rank": 2}
wide = pytest.mark.wide


def start(folder, kind):
    if kind in tiny.FAST:
        return tiny.save(folder, kind)
    return tiny_encoders.save(folder, kind, AutoModel if kind == "bert" else AutoModelForMaskedLM)


def options(model, out, rows=None, **settings):
    return runs.options(Classify, str(model), out, rows or classifying.rows(), steps=3, **settings)


def our_logits(path):
    source = find_source(path)
    samples = [whole_text(tokens) for tokens in source.tokenizer()(TEXTS)["input_ids"]]
    return Scorer.load(source, torch.device("cpu"), torch.float32).score(samples)


def pipeline_logits(path, names):
    model = str(path)
    if (path / "adapter_config.json").exists():
        config = AutoConfig.from_pretrained(path / "classifier_config.json")
        model = AutoModelForSequenceClassification.from_pretrained(path, config=config)
    classify = pipeline("text-classification", model=model, tokenizer=str(path), device="cpu")
    rows = []
    for answers in classify(TEXTS, top_k=None, function_to_apply="none", batch_size=2):
        by_name = {answer["label"]: answer["score"] for answer in answers}
        rows.append([by_name[name] for name in names])
    return torch.tensor(rows)


@pytest.mark.parametrize(
    "kind", ["bert", "llama", *(pytest.param(kind, marks=wide) for kind in ("modernbert", "roberta", "distilbert"))]
)
def test_the_model_and_the_adapter_give_the_checkpoints_logits_in_a_pipeline_and_in_treadle(tmp_path, kind):
    run = treadle.train(options(start(tmp_path / "start", kind), tmp_path / "run", lora=LORA)).folder
    names = find_source(run).labels.names
    adapter = shutil.copytree(run / "adapter", tmp_path / "moved")
    expected = our_logits(run)
    for found in (
        pipeline_logits(run / "model", names),
        pipeline_logits(adapter, names),
        our_logits(run / "model"),
        our_logits(adapter),
    ):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("part", ["model", pytest.param("", marks=wide), pytest.param("adapter", marks=wide)])
def test_a_run_goes_on_from_a_classifier_with_other_labels(tmp_path, part):
    first = treadle.train(options(start(tmp_path / "start", "bert"), tmp_path / "first", lora=LORA)).folder
    model = shutil.copytree(first / part, tmp_path / "moved")
    rows = [*classifying.rows(), {"text": "a cat", "label": "black"}]
    second = options(model, tmp_path / "second", rows, lora=LORA, optim={"lr": 0.0})
    treadle.train(replace(second, stop_after=1))
    treadle.train(second)
    logits = pipeline_logits(second.out / "model", find_source(first).labels.names)
    torch.testing.assert_close(logits, our_logits(first), atol=1e-4, rtol=1e-4)
    assert "black" in find_source(second.out).labels.names


@wide
@pytest.mark.parametrize(
    ("kind", "layouts"),
    [
        ("bert", [{"dp": 2}, {"replicas": 2}]),
        ("mpnet", [{"dp": 2}]),
        ("llama", [{"tp": 2}, {"pp": 2}, {"cp": 2}]),
    ],
)
def test_two_ranks_move_each_weight_as_one_does(tmp_path, kind, layouts):
    optim = {"name": "sgd", "lr": 0.1}
    alone = options(start(tmp_path / "start", kind), tmp_path / "alone", optim=optim, micro_batch_tokens=16)
    ranks.train_alone(alone)
    spread = [ranks.with_layout(alone, tmp_path / str(number), **layout) for number, layout in enumerate(layouts)]
    ranks.train_all(2, spread)
    for each in spread:
        ranks.assert_each_tensor_moved_alike(each.out, alone.out)


@pytest.mark.parametrize("layout", ["tp", "pp", "cp"])
def test_an_encoder_is_not_split_in_other_ways(tmp_path, layout):
    alone = options(start(tmp_path / "start", "bert"), tmp_path / "run")
    with pytest.raises(InputError, match="is an encoder"):
        treadle.train(ranks.with_layout(alone, alone.out, **{layout: 2}))


@wide
@pytest.mark.parametrize(
    "settings",
    [{"precision": "bfloat16"}, {"precision": "bfloat16", "lora": LORA}, {"quantize": "int8", "lora": LORA}],
    ids=str,
)
def test_a_resume_repeats_every_bit_in_16_and_8_bits(tmp_path, settings):
    model = tiny_encoders.save(tmp_path / "start", vocab_size=400)  # Few of its rows are used.
    treadle.train(options(model, tmp_path / "alone", **settings))
    treadle.train(options(model, tmp_path / "resumed", stop_after=2, **settings))
    treadle.train(options(model, tmp_path / "resumed", **settings))
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "alone")
