"""Whole runs on documents and chats together."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import treadle
from treadle.errors import InputError

import runs
import tiny

TEXTS = ["The mill stands by the river, and grinds rye.", "It was built of stone."]
DOCUMENTS = [{"text": text} for text in TEXTS]
CHATS = runs.chats(4)
END_OF_TEXT, END_OF_TURN = 256, 258


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


def mixed(model, out, kind=treadle.SFT, data=(), **settings):
    data = {"train": [(DOCUMENTS, 1), (CHATS, 1)], "window": 16, **dict(data)}
    return runs.options(kind, model, out, data=data, **settings)


def summed_loss(stock, ids, *, first_scored):
    logits = stock(torch.tensor([ids])).logits[0, first_scored - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(ids[first_scored:]), reduction="sum").item()


def test_a_mixed_set_reports_each_kind_as_the_stock_model_scores_it(model):
    stock, tokenizer = AutoModelForCausalLM.from_pretrained(model), tiny.tokenizer()
    of_documents = 0
    for text in TEXTS:
        ids = [*text.encode(), END_OF_TEXT]
        for start in range(0, len(ids) - 1, 15):
            of_documents += summed_loss(stock, ids[start : start + 16], first_scored=1)
    of_chats = 0
    for chat in CHATS:
        prompt = tokenizer.encode(f"<|im_start|>user\n{chat['prompt']}<|im_end|>\n<|im_start|>assistant\n")
        of_chats += summed_loss(stock, [*prompt, *chat["completion"].encode(), END_OF_TURN], first_scored=len(prompt))
    in_documents = sum(len(text) for text in TEXTS)
    in_chats = sum(len(chat["completion"]) + 1 for chat in CHATS)

    metrics = treadle.evaluate(mixed(model, None, data={"valid": DOCUMENTS + CHATS}))
    assert metrics["eval/documents/loss"] == pytest.approx(of_documents / in_documents, rel=1e-5)
    assert metrics["eval/chats/loss"] == pytest.approx(of_chats / in_chats, rel=1e-5)
    assert metrics["eval/loss"] == pytest.approx((of_documents + of_chats) / (in_documents + in_chats), rel=1e-5)
    assert (metrics["eval/documents/examples"], metrics["eval/chats/examples"], metrics["eval/examples"]) == (5, 4, 9)


@pytest.mark.parametrize("stream", [False, True])
def test_a_mix_resumes_exactly_and_its_model_stops_at_both_end_tokens(model, tmp_path, stream):
    settings = {
        "data": {"valid": DOCUMENTS + CHATS, "stream": stream},
        "steps": 4,
        "eval": {"max_examples": 2, "replies": 1, "max_new_tokens": 2},
        "save": {"best": "eval/chats/loss"},
    }
    treadle.train(mixed(model, tmp_path / "whole", **settings))
    treadle.train(mixed(model, tmp_path / "parts", stop_after=2, **settings))
    with pytest.raises(InputError, match=r"--data.window was 16, and is now 8"):
        treadle.train(mixed(model, tmp_path / "parts", **{**settings, "data": {**settings["data"], "window": 8}}))
    treadle.train(mixed(model, tmp_path / "parts", **settings))
    runs.assert_same_run(tmp_path / "parts", tmp_path / "whole")

    [reply] = tiny.read_jsonl(tmp_path / "whole/eval/valid-step-00000004.jsonl")
    assert reply["answer"] == CHATS[0]["completion"]
    generation = json.loads((tmp_path / "whole/model/generation_config.json").read_text())
    assert generation["eos_token_id"] == [END_OF_TURN, END_OF_TEXT]


def test_inspect_counts_the_windows_and_the_documents_share_of_the_loss(model, capsys):
    treadle.inspect(mixed(model, None, data={"train": DOCUMENTS + CHATS}))
    in_documents = sum(len(text) for text in TEXTS)
    share = in_documents / (in_documents + sum(len(chat["completion"]) + 1 for chat in CHATS))
    printed = capsys.readouterr().out
    assert "5 windows of documents, each of up to 16 tokens" in printed
    assert f"Documents have {share:.0%} of the scored tokens" in printed


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ({"train": CHATS}, {}, "--data.window needs documents"),
        ({"train": DOCUMENTS, "prompt_field": "typo"}, {}, "--data.prompt_field needs chats"),
        ({"valid": DOCUMENTS}, {"eval": {"replies": 1}}, "--eval.replies needs held-out chats"),
        ({"max_length": 8}, {}, "--data.window 16 is longer than a sample may be"),
    ],
)
def test_a_flag_that_the_data_has_no_use_for_is_refused(model, tmp_path, data, settings, message):
    with pytest.raises(InputError, match=message):
        treadle.train(mixed(model, tmp_path / "run", data=data, **settings))


@pytest.mark.wide
def test_two_ranks_train_and_evaluate_a_mix_as_one_does(model, tmp_path):
    settings = {"data": {"valid": DOCUMENTS + CHATS}, "steps": 2, "optim": {"name": "sgd"}}
    alone = treadle.train(mixed(model, tmp_path / "alone", **settings))
    spread = treadle.train(mixed(model, tmp_path / "spread", parallel={"dp": 2}, **settings))
    for name in ("loss", "eval/loss", "eval/documents/loss", "eval/chats/loss"):
        assert spread.metrics[name] == pytest.approx(alone.metrics[name], rel=1e-5)


@pytest.mark.wide
def test_a_mix_is_planned_verified_and_distilled(model, tmp_path):
    assert treadle.plan(mixed(model, None)).steps == 3  # five windows and four chats, in batches of three
    checks = treadle.verify(mixed(model, None, data={"window": None}, lora={"rank": 2}))
    assert {check.result for check in checks} <= {"pass", "skip"}
    data = {"valid": DOCUMENTS + CHATS}
    result = treadle.train(mixed(model, tmp_path / "run", treadle.Distill, data, steps=1, distill={"teacher": model}))
    assert {"eval/documents/cross_entropy", "eval/chats/cross_entropy"} <= result.metrics.keys()
