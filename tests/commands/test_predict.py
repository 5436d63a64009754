"""`treadle predict`, against a pipeline and against the stock reward model."""

from dataclasses import replace

import classifying
import pytest
import tiny_encoders
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

import treadle
from treadle.cli.main import main
from treadle.errors import InputError

import runs
import tiny

TEXTS = [row["text"] for row in classifying.rows(5, seed=2)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    encoder = tiny_encoders.save(folder / "encoder")
    treadle.train(
        runs.options(treadle.Classify, encoder, folder / "run", classifying.rows(), steps=2, lora={"rank": 2})
    )
    return folder / "run"


def predict(model, data, **options):
    return treadle.predict(model, data, precision="float32", data_options=treadle.DataOptions(**options))


def assert_as_in_a_pipeline(predictions, folder, inputs):
    answers = pipeline("text-classification", model=str(folder), top_k=None)(inputs)
    for prediction, answer in zip(predictions, answers, strict=True):
        assert prediction["label"] == answer[0]["label"]
        expected = {entry["label"]: entry["score"] for entry in answer}
        assert prediction["probabilities"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("part", ["", "model", "adapter", "checkpoints/step-00000002"])
def test_every_result_of_a_run_gives_the_pipelines_answers(run, part):
    assert_as_in_a_pipeline(predict(run / part, TEXTS), run / "model", TEXTS)


def test_pairs_get_the_pipelines_answers(run):
    pairs = [{"text": text, "text_pair": "b dog"} for text in TEXTS]
    assert_as_in_a_pipeline(predict(run, pairs, context_field="text", text_field="text_pair"), run / "model", pairs)


def test_a_decoders_export_reads_a_chat_as_the_run_did(tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Yes."}] for text in TEXTS]
    rows = [{"messages": chat, "safe": number < 2} for number, chat in enumerate(chats)]
    model = tiny.save(tmp_path / "model", num_hidden_layers=1)
    treadle.train(runs.options(treadle.Classify, model, tmp_path / "run", rows, steps=1))
    texts = AutoTokenizer.from_pretrained(tmp_path / "run/model").apply_chat_template(chats, tokenize=False)
    assert texts == tiny.tokenizer().apply_chat_template(chats, tokenize=False)
    assert_as_in_a_pipeline(predict(tmp_path / "run", rows), tmp_path / "run/model", texts)


@pytest.mark.parametrize("name", ["texts.txt", "texts.csv"])
def test_the_command_writes_a_line_for_each_row_and_replaces_only_its_own_file(run, tmp_path, name, capsys):
    data = tmp_path / name
    lines = TEXTS if name.endswith("txt") else ["id,text,category", *(f"7,{text},unknown" for text in TEXTS)]
    data.write_text("\r\n".join(lines))
    notes = tiny.write_jsonl(tmp_path / "notes.jsonl", [{"score": 1}, {"score": 2, "note": "mine"}])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    command = ["predict", "--model", str(run), "--data", str(data), "--precision", "float32", "--to"]
    for refused in (data, notes, tmp_path, tmp_path / "labels.csv"):
        assert main([*command, str(refused)]) == 2
    assert main([*command, str(tmp_path / "labels.jsonl"), "--data.text_field", "missing"]) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before

    for _ in range(2):
        assert main([*command, str(tmp_path / "labels.jsonl")]) == 0
    assert_as_in_a_pipeline(tiny.read_jsonl(tmp_path / "labels.jsonl"), run / "model", TEXTS)


def test_a_run_reads_the_columns_and_the_length_that_it_trained_with(tmp_path):
    rows = [{"title": "red", "body": "a b cat dog a b", "text": "blue", "label": label} for label in "xy"]
    reading = {"context_field": "title", "text_field": "body", "max_length": 7}
    encoder = tiny_encoders.save(tmp_path / "encoder")
    treadle.train(runs.options(treadle.Classify, encoder, tmp_path / "run", rows, steps=1, data=reading))
    model = tmp_path / "run/model"
    assert_as_in_a_pipeline(predict(model, rows[:1]), model, [{"text": "red", "text_pair": "a b cat"}])
    assert_as_in_a_pipeline(predict(model, rows[:1], text_field="text"), model, [{"text": "red", "text_pair": "blue"}])
    assert_as_in_a_pipeline(predict(model, ["a cat"], ignore_columns="title"), model, ["a cat"])


def test_a_skipped_row_keeps_its_place(run):
    texts = ["", TEXTS[0], " ", TEXTS[1], ""]
    with pytest.raises(InputError, match="row 1: the text in 'text' is empty"):
        predict(run, texts)
    predictions = predict(run, texts, skip_bad_rows=True)
    assert predictions[::2] == [{"label": None, "probabilities": None}] * 3
    assert_as_in_a_pipeline(predictions[1::2], run / "model", TEXTS[:2])


def test_a_reward_model_scores_every_row_whatever_its_label(tmp_path):
    model = tiny.save(tmp_path / "model", num_hidden_layers=1)
    with pytest.raises(InputError, match="neither a classifier nor a reward model"):
        predict(model, TEXTS)
    treadle.train(runs.options(treadle.RewardModel, model, tmp_path / "run", steps=2))
    stock = AutoModelForSequenceClassification.from_pretrained(tmp_path / "run/model")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    rows = [{**row, "label": False} for row in runs.chats(3)]
    expected = []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        with torch.no_grad():
            expected.append(stock(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item())
    predictions = predict(tmp_path / "run", [{"text": "No reply."}, *rows], skip_bad_rows=True)
    assert [row["score"] for row in predictions] == pytest.approx([None, *expected], abs=1e-4)
    with pytest.raises(InputError, match=r"--data\.max_length would have no effect"):
        predict(tmp_path / "run", rows, max_length=8)


def test_a_classifier_reads_the_columns_and_the_length_that_it_was_trained_on(tmp_path):
    rows = [{"head": "b dog", "note": row["text"], "label": row["label"]} for row in classifying.rows()]
    flags = {"context_field": "head", "text_field": "note", "max_length": 7}
    run = tmp_path / "run"
    encoder = tiny_encoders.save(tmp_path / "encoder")
    options = runs.options(treadle.Classify, encoder, run, rows, steps=2, lora={"rank": 2})
    treadle.train(replace(options, data=replace(options.data, **flags)))
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    texts = [[row[name] for row in rows] for name in ("head", "note")]
    inputs = tokenizer(*texts, truncation=True, max_length=7, padding=True, return_tensors="pt")
    expected = AutoModelForSequenceClassification.from_pretrained(run / "model")(**inputs).logits.softmax(1)

    def assert_as_trained(predictions):
        found = torch.tensor([list(prediction["probabilities"].values()) for prediction in predictions])
        torch.testing.assert_close(found, expected, atol=2e-6, rtol=0)

    for part in ("", "model", "adapter", "checkpoints/step-00000002"):
        assert_as_trained(predict(run / part, rows))
    renamed = [{"top": row["head"], "note": row["note"], "label": row["label"]} for row in rows]
    assert_as_trained(predict(run, renamed, context_field="top"))
    missing = "trained on the text in 'head'.*none is called 'head'.*--data.context_field"
    for data in (renamed, TEXTS):
        with pytest.raises(InputError, match=missing):
            predict(run, data)
    with pytest.raises(InputError, match=missing):
        treadle.evaluate(treadle.Classify(model=str(run), data=treadle.DataOptions(valid=renamed)))
