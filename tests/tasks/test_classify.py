"""Whole runs of `treadle classify`, against the stock model, a pipeline, and formulas by hand."""

import html
import json

import classifying
import pytest
import tiny_encoders
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import treadle
from treadle.cli.main import main
from treadle.errors import InputError
from treadle.model.labels import Labels
from treadle.tasks.predictions import Predictions

import runs
import tiny

VALID = classifying.rows(10, seed=1)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return tiny_encoders.save(tmp_path_factory.mktemp("encoder"))


def options(model, out, rows=None, **settings):
    return runs.options(treadle.Classify, model, out, rows or classifying.rows(), **settings)


def stock_logits(folder, rows):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        return torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in rows]), model.config


def f1_by_hand(right, predicted):
    """`right` and `predicted` have a set of labels for each row."""
    scores = []
    for label in set().union(*right, *predicted):
        hits = sum(label in a and label in b for a, b in zip(right, predicted, strict=True))
        precision = hits / max(sum(label in row for row in predicted), 1)
        recall = hits / max(sum(label in row for row in right), 1)
        scores.append(2 * precision * recall / (precision + recall) if hits else 0)
    return sum(scores) / len(scores)


def test_macro_f1_leaves_out_a_label_that_never_occurs():
    logits = torch.eye(4)[[0, 0, 1, 2]]
    f1 = Predictions(Labels(names=tuple("abcd"), multiple=False), logits).macro_f1(torch.tensor([0, 1, 1, 1]))
    assert f1 == pytest.approx((2 / 3 + 1 / 2 + 0) / 3)


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_the_metrics_are_those_of_the_exported_model_in_transformers(kind, encoder, tmp_path):
    model = encoder if kind == "encoder" else tiny.save(tmp_path / "decoder", num_hidden_layers=1)
    metrics = treadle.train(options(model, tmp_path / "run", steps=2, data={"valid": VALID})).metrics
    logits, config = stock_logits(tmp_path / "run/model", VALID)
    assert config.id2label == {0: "blue", 1: "green", 2: "red"}
    targets = torch.tensor([config.label2id[row["label"]] for row in VALID])
    assert metrics["eval/loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item(), rel=1e-4)
    answers = pipeline("text-classification", model=str(tmp_path / "run/model"))([row["text"] for row in VALID])
    predicted = [{answer["label"]} for answer in answers]
    right = [{row["label"]} for row in VALID]
    assert metrics["eval/accuracy"] == pytest.approx(sum(map(set.__eq__, right, predicted)) / len(VALID))
    assert metrics["eval/f1"] == pytest.approx(f1_by_hand(right, predicted))

    again = treadle.evaluate(options(tmp_path / "run", None, batch_size=7, data={"valid": VALID}))
    assert again == pytest.approx(
        {name: value for name, value in metrics.items() if name.startswith("eval/")}, rel=1e-4
    )
    assert "pipeline_tag: text-classification" in (tmp_path / "run/model/README.md").read_text()


def test_several_labels_train_with_binary_cross_entropy(encoder, tmp_path):
    valid = classifying.tagged_rows(9, seed=1)
    settings = options(encoder, tmp_path, classifying.tagged_rows(), steps=3, data={"valid": valid})
    metrics = treadle.train(settings).metrics
    logits, config = stock_logits(tmp_path / "model", valid)
    assert config.problem_type == "multi_label_classification"
    targets = torch.tensor([[float(name in row["labels"]) for name in config.id2label.values()] for row in valid])
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, targets)
    assert metrics["eval/loss"] == pytest.approx(loss.item(), rel=1e-4)
    predicted = [{config.id2label[index] for index in range(3) if row[index] > 0} for row in logits]
    right = [set(row["labels"]) for row in valid]
    assert metrics["eval/accuracy"] == pytest.approx(sum(map(set.__eq__, right, predicted)) / len(valid))
    assert metrics["eval/f1"] == pytest.approx(f1_by_hand(right, predicted))
    assert [set(row["label"]) for row in treadle.predict(tmp_path, valid)] == predicted


def test_a_rows_weight_multiplies_its_loss(encoder, tmp_path):
    rows = [{**row, "weight": 1 + number % 2} for number, row in enumerate(VALID)]
    metrics = treadle.train(options(encoder, tmp_path, rows, steps=1, data={"valid": rows})).metrics
    logits, config = stock_logits(tmp_path / "model", rows)
    losses = [-row["weight"] * logits[i].log_softmax(0)[config.label2id[row["label"]]] for i, row in enumerate(rows)]
    assert metrics["eval/loss"] == pytest.approx(float(sum(losses)) / len(rows), rel=1e-4)


def test_it_learns_and_stops_early_on_f1(encoder, tmp_path):
    stopping = {"eval": {"every_epochs": 1, "patience": 3}, "data": {"valid": VALID}, "optim": {"lr": 2e-3}}
    treadle.train(options(encoder, tmp_path, classifying.rows(30), epochs=30, batch_size=10, **stopping))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["best_metric"], summary["best_value"]) == ("eval/f1", 1)
    assert summary["step"] == summary["best_step"] + 9


def test_a_resume_repeats_every_bit_and_refuses_other_labels(encoder, tmp_path):
    settings = {"steps": 4, "data": {"valid": VALID}}
    treadle.train(options(encoder, tmp_path / "whole", **settings))
    treadle.train(options(encoder, tmp_path / "parts", stop_after=2, **settings))
    renamed = [{**row, "label": row["label"].upper()} for row in classifying.rows()]
    with pytest.raises(InputError, match="the labels"):
        treadle.train(options(encoder, tmp_path / "parts", renamed, **settings))
    treadle.train(options(encoder, tmp_path / "parts", **settings))
    runs.assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.wide
@pytest.mark.parametrize("parallel", [{"dp": 2}, {"replicas": 2}])
def test_two_ranks_give_the_metrics_of_one(encoder, tmp_path, parallel):
    treadle.train(options(encoder, tmp_path, steps=2))
    alone = treadle.evaluate(options(tmp_path, None, data={"valid": VALID}))
    together = treadle.evaluate(options(tmp_path, None, data={"valid": VALID}, parallel=parallel))
    assert together == pytest.approx(alone, rel=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_verify_passes(kind, lora, encoder, tmp_path):
    model = encoder if kind == "encoder" else tiny.save(tmp_path / "decoder")
    rows = [{**row, "text_pair": "b dog"} for row in classifying.rows()]
    checks = treadle.verify(options(model, None, rows, lora={"rank": lora}))
    assert {check.check for check in checks if check.result == "pass"} >= {"gradient", "export", "resume"}
    assert "fail" not in [check.result for check in checks]


def test_a_model_that_is_no_classifier_cannot_be_evaluated(encoder):
    with pytest.raises(InputError, match="not a classifier"):
        treadle.evaluate(options(encoder, None, data={"valid": VALID}))


def test_inspect_and_plan_show_the_labels_and_the_steps(encoder, capsys):
    treadle.inspect(options(encoder, None))
    shown = capsys.readouterr().out
    assert "3 labels, of which a row has one" in shown and "4  green" in shown and "[CLS] red" in shown
    assert treadle.plan(options(encoder, None)).steps == 4


def test_the_report_shows_the_confusions_and_the_worst_mistakes_as_text(encoder, tmp_path):
    rows = [{**row, "label": f"<i>{row['label']}"} for row in classifying.rows(30)]
    markup = "red <script>alert(1)</script>"
    valid = [{"text": text, "label": "<i>blue"} for text in ("blue cat", "red cat", "red dog", "green a", markup)]
    treadle.train(options(encoder, tmp_path / "run", rows, epochs=10, batch_size=10, data={"valid": valid}))
    assert main(["report", str(tmp_path / "run"), "--to", str(tmp_path / "report.html")]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "<i>blue" not in page and markup not in page and html.escape(markup) in page
    assert 'id="replies"' not in page and "blue cat" not in page
    assert "4 of 5 rows are wrong" in page
    assert page.index("&lt;i&gt;red</td>") < page.index("&lt;i&gt;green</td>")
