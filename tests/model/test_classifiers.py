"""Sequence classifiers: packed, they give the stock logits and gradients, and their heads follow their labels."""

import numpy as np
import pytest
import tiny_encoders
import torch
import torch.nn.functional as F
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoModelForTokenClassification

import treadle
from treadle.data.sample import Example, whole_text
from treadle.engine.engine import Engine
from treadle.errors import InputError
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batcher import MicroBatcher, ObjectiveBatch, read_scores
from treadle.model.labels import Labels
from treadle.model.loading.lora import add_lora
from treadle.model.loading.scalar_head import with_labels
from treadle.model.loading.source import find_model
from treadle.model.objective import TokenBatch
from treadle.model.options import LoraOptions
from treadle.model.preparing.build import build_model
from treadle.model.preparing.prepare import Preparation, prepare_model
from treadle.model.preparing.scorer import Scorer
from treadle.tasks.classifier_rate import classifier_rate

import reference
import runs
import tiny

CPU = torch.device("cpu")
COLOURS = Labels(("red", "green", "blue"))
WANTED = torch.tensor([0, 2, 1, 1, 0, 2, 0])
QUICK = ("bert", "modernbert-mean", "roberta", "distilbert", "mpnet", "llama")
KINDS = [
    pytest.param(kind, marks=() if kind in QUICK else pytest.mark.wide)
    for kind in (*tiny_encoders.PACKED, *tiny_encoders.STOCK, "llama", "gpt2", "bloom")
]


class CrossEntropy:
    unit = "sample"

    def loss(self, scores, batch):
        return F.cross_entropy(scores.values, WANTED[scores.index], reduction="sum"), {}


def classifier(kind):
    if kind in tiny.FAST | tiny.PLAIN:
        return with_labels(tiny.model(kind), COLOURS, known=None).eval()
    return tiny_encoders.model(kind, AutoModelForSequenceClassification, num_labels=3)


def examples_for(model):
    """Unequal lengths, two equal ones, a common prefix, a single token, a pad token in a text, and a pair of texts."""
    generator = np.random.default_rng(0)
    rows = [generator.integers(2, tiny_encoders.VOCABULARY, length) for length in (9, 23, 1, 9, 14, 5)]
    rows[1][:6] = rows[0][:6]
    if not hasattr(model, "score"):
        rows[4][3] = model.config.pad_token_id
    types = [0] * 3 + [1] * 4 if getattr(model.config, "type_vocab_size", 0) > 1 else None
    samples = [*(whole_text(row) for row in rows), whole_text(rows[0][:7], types)]
    return [Example(number, (sample,)) for number, sample in enumerate(samples)]


def stock_logits(model, examples):
    logits = []
    for example in examples:
        [sample] = example.samples
        inputs = {"input_ids": torch.tensor(sample.tokens)[None]}
        if sample.token_types is not None:
            inputs["token_type_ids"] = torch.tensor(sample.token_types)[None]
        logits.append(model(**inputs).logits)
    return torch.cat(logits)


def engine_for(model, paths, budget, precision="float32"):
    models = {"policy": LogProbModel(model, paths, dropout=False)}
    batcher = MicroBatcher(models, budget, shift=0)
    return Engine(models, batcher.forward, split=batcher.split, device="cpu", precision=precision)


def gradient_of_step(model, engine, examples):
    engine.run(ObjectiveBatch(TokenBatch.of(examples), {"policy": CrossEntropy()}))
    return reference.gradient(model)


def assert_stock_gradient(model, **preparation):
    examples = examples_for(model)
    logits = stock_logits(model, examples)
    expected = reference.gradient(model, F.cross_entropy(logits, WANTED, reduction="sum"))
    paths = prepare_model(model, Preparation(device=CPU, **preparation))
    for budget in (8, 30, 1000):
        engine = engine_for(model, paths, budget)
        assert reference.relative_error(gradient_of_step(model, engine, examples), expected) < 1e-4
        torch.testing.assert_close(read_scores(engine, "policy", examples), logits, atol=1e-5, rtol=1e-4)
    return paths.capabilities


@pytest.mark.parametrize("kind", KINDS)
def test_any_micro_batch_size_gives_the_stock_classifiers_gradient(kind):
    capabilities = assert_stock_gradient(classifier(kind))
    assert capabilities.packing == (kind not in (*tiny_encoders.STOCK, "bloom")), capabilities.why_not


def test_so_does_a_machine_without_the_kernels(no_kernels):
    assert_stock_gradient(classifier("modernbert"))


@pytest.mark.parametrize("kind", ["bert", "modernbert-mean"])
def test_so_do_lora_and_activation_checkpointing(kind):
    model = classifier(kind)
    add_lora(model, LoraOptions(rank=2))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    whole = {name.rpartition(".")[0] for name, w in model.named_parameters() if w.requires_grad and "lora_" not in name}
    assert whole == (
        {"bert.pooler.dense", "classifier"} if kind == "bert" else {"head.dense", "head.norm", "classifier"}
    )
    assert_stock_gradient(model.eval(), activation_checkpointing=True)


def test_bfloat16_is_about_as_exact_as_the_stock_model_under_autocast():
    model = classifier("bert")
    examples = examples_for(model)

    def stock_gradient():
        return reference.gradient(model, F.cross_entropy(stock_logits(model, examples), WANTED, reduction="sum"))

    exact = stock_gradient()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = stock_gradient()
    paths = prepare_model(model, Preparation(device=CPU, dtype=torch.bfloat16))
    ours = gradient_of_step(model, engine_for(model, paths, 30, "bfloat16"), examples)
    assert 0 < (ours - exact).norm() < 2 * (rounded - exact).norm()


def test_an_encoder_computes_no_padding_and_its_last_feed_forward_block_only_what_the_head_reads():
    model = classifier("bert")
    examples = examples_for(model)
    rows = []
    for layer in model.bert.encoder.layer:
        layer.intermediate.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1].numel()))
    Scorer(model, CPU, torch.float32).score([example.samples[0] for example in examples])
    assert rows == [68, 7]


@pytest.mark.parametrize(
    ("kind", "auto_class"), [("roberta", AutoModelForMaskedLM), ("bert", AutoModelForTokenClassification)]
)
def test_an_encoder_with_another_head_keeps_its_body_and_always_gets_the_same_new_head(tmp_path, kind, auto_class):
    settings = {"num_labels": 5} if kind == "bert" else {}
    source = find_model(tiny_encoders.save(tmp_path, kind, auto_class, **settings))
    assert source.encoder and source.labels is None
    assert source.context == (62 if kind == "roberta" else 64)
    first, second = (build_model(source, LoraOptions(), seed=0, scalar=True, labels=COLOURS) for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    body = tiny_encoders.model(kind, auto_class, **settings).base_model
    torch.testing.assert_close(first.base_model.encoder.state_dict(), body.encoder.state_dict(), rtol=0, atol=0)


def test_a_classifier_keeps_the_logits_of_the_labels_that_it_knows(tmp_path):
    names = dict(enumerate(COLOURS.names))
    source = find_model(tiny_encoders.save(tmp_path, "roberta", AutoModelForSequenceClassification, id2label=names))
    assert source.labels == COLOURS
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    examples = examples_for(stock)
    before = stock_logits(stock, examples)
    samples = [example.samples[0] for example in examples]
    torch.testing.assert_close(Scorer.load(source, CPU, torch.float32).score(samples), before)

    labels = Labels(("blue", "grey", "red", "pink"), multiple=True)
    model = build_model(source, LoraOptions(), seed=0, scalar=True, labels=labels).eval()
    torch.testing.assert_close(stock_logits(model, examples)[:, [0, 2]], before[:, [2, 0]])
    assert model.config.id2label[1] == "grey" and model.config.problem_type == "multi_label_classification"


@pytest.mark.parametrize(
    ("config", "rate"),
    [
        ({"model_type": "bert", "hidden_size": 384, "num_hidden_layers": 6}, 2e-4),
        ({"model_type": "bert", "hidden_size": 96, "num_hidden_layers": 2}, 2e-4),
        ({"model_type": "distilbert"}, 1e-4),
        ({"model_type": "bert"}, 5e-5),
        ({"model_type": "llama"}, 1e-5),
    ],
)
def test_the_default_rate_follows_the_models_size_as_the_docs_say(config, rate):
    assert classifier_rate(find_model(config, weights=False)) == rate


def test_tasks_and_commands_for_decoders_refuse_an_encoder_and_a_classifier(tmp_path):
    encoder = tiny_encoders.save(tmp_path / "encoder")
    labelled = str(tmp_path / "classifier")
    classifier("llama").save_pretrained(labelled)
    for model, message in ((encoder, "not a causal language model"), (labelled, "is a classifier")):
        with pytest.raises(InputError, match=message):
            treadle.train(runs.options(treadle.RewardModel, model, tmp_path / "run"))
        with pytest.raises(InputError, match=message):
            treadle.Generator(model)
