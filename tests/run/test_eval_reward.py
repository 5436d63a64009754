"""`--eval.reward`: what it scores, what follows it, and that training does not notice it."""

import json
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM

import treadle
from treadle import DPO, GRPO, KTO, SFT, Distill, InputError
from treadle.cli.main import main
from treadle.data.corpus import open_corpus
from treadle.data.held_out_prompts import held_out_prompts
from treadle.report.html.charts import arrange_charts
from treadle.report.html.stored_run import read_run

import ranks
import runs
import tiny
import tiny_vision
from mock_judge import MockJudge, score_of

SHORT = {"max_new_tokens": 4}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def asked(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def prompts_of(rows, kind="chat", **settings):
    """Return each prompt's text, its form for a reward function, and its answer."""
    tokenizer = tiny.tokenizer()
    corpus = open_corpus(kind, treadle.DataOptions(valid=rows), tokenizer, context=512, seed=0, **settings)
    (prompts,) = held_out_prompts(corpus, "valid", max_examples=None, answer_columns=("answer", "solution")).values()
    return [(tokenizer.decode(p.samples[0].tokens), p.prompt, p.columns.get("answer")) for p in prompts]


def test_a_prompt_is_its_row_without_the_last_reply_which_becomes_the_answer():
    turns = [user("a"), assistant("b"), user("c"), assistant("d")]
    two_turns = asked("a") + "b<|im_end|>\n" + asked("c")
    assert prompts_of([{"question": "q", "answer": "r"}]) == [(asked("q"), "q", "r")]
    assert prompts_of([{"text": "A document."}, {"prompt": "q", "completion": "r"}]) == [(asked("q"), "q", "r")]
    assert prompts_of([{"messages": turns}]) == [(two_turns, turns[:3], "d")]
    assert prompts_of([{"messages": [*turns[:3], assistant("d", weight=0)]}]) == [(asked("a"), turns[:1], "b")]
    assert prompts_of([{"messages": turns, "answer": "7"}]) == [(two_turns, turns[:3], "7")]
    assert prompts_of([{"messages": turns, "solution": "7"}]) == [(two_turns, turns[:3], None)]
    assert prompts_of([{"prompt": turns[:2], "completion": "c"}]) == [(asked("a") + "b", turns[:2], "c")]
    assert prompts_of([{"prompt_ids": [97], "completion_ids": [98, 258]}]) == [("a", "a", "b")]
    assert prompts_of([{"prompt": "q", "chosen": "r", "rejected": "s"}], "pair") == [(asked("q"), "q", "r")]
    labelled = [{"prompt": "q", "answer": "bad", "label": False}, {"prompt": "q", "answer": "r", "label": True}]
    assert prompts_of(labelled, columns=["label"], needs_verdict=True) == [(asked("q"), "q", "r")]


def first_token_and_answer(completion_ids, answer):
    return [ids[0] + len(text) / 100 for ids, text in zip(completion_ids, answer, strict=True)]


def stock_reward(folder, rows):
    """Return the mean of `first_token_and_answer` over the stock model's greedy replies."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    rewards = []
    for row in rows:
        logits = model(torch.tensor([tiny.tokenizer().encode(asked(row["prompt"]))])).logits
        rewards.append(logits[0, -1].argmax().item() + len(row.get("completion") or row["chosen"]) / 100)
    return fmean(rewards)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (SFT, {}),
        (SFT, {"lora": {"rank": 2, "dropout": 0.3}}),
        pytest.param(DPO, {}, marks=pytest.mark.wide),
        pytest.param(KTO, {}, marks=pytest.mark.wide),
        pytest.param(Distill, {}, marks=pytest.mark.wide),
    ],
)
def test_the_reward_is_that_of_the_stock_models_replies_and_training_keeps_its_bits(tmp_path, kind, settings):
    model = tiny.save(tmp_path / "model", attention_dropout=0.2)
    if kind is Distill:
        settings = {"distill": {"teacher": tiny.save(tmp_path / "teacher", seed=1)}}
    rows = runs.pairs(3, seed=1) if kind is DPO else [row | {"label": True} for row in runs.chats(3, seed=1)]
    plain = runs.options(kind, model, tmp_path / "plain", steps=3, **settings)
    evaluation = {"every_steps": 1, "before_training": True, "reward": first_token_and_answer, **SHORT}
    scored = runs.options(kind, model, tmp_path / "run", steps=3, data={"valid": rows}, eval=evaluation, **settings)
    treadle.train(plain)
    treadle.train(replace(scored, stop_after=1))
    treadle.train(scored)
    torch.testing.assert_close(runs.trained(scored.out), runs.trained(plain.out), rtol=0, atol=0)
    rewards = runs.column(scored.out, "eval/reward")
    assert len(rewards) == len(runs.column(scored.out, "eval/loss")) == 4
    assert rewards[0] == pytest.approx(stock_reward(model, rows))
    assert rewards[-1] == pytest.approx(stock_reward(scored.out / "model", rows))


def peaks_at_step_2(completions, trainer_state):
    return [-abs(trainer_state.global_step - 2)] * len(completions)


def test_early_stopping_the_result_and_the_first_chart_follow_the_reward(llama, tmp_path):
    evaluation = {"every_steps": 1, "patience": 2, "reward": peaks_at_step_2, "replies": 1, **SHORT}
    options = runs.options(SFT, llama, tmp_path, steps=9, data={"valid_share": 0.3}, eval=evaluation)
    treadle.train(replace(options, stop_after=3))
    result = treadle.train(options)
    assert (result.step, result.best_step) == (4, 2)
    losses = runs.column(tmp_path, "eval/loss")
    assert min(losses) < losses[1]  # The loss would have chosen another step.
    assert arrange_charts([read_run(tmp_path)]).main == [["eval/reward"], ["loss", "eval/loss"]]
    (reply,) = tiny.read_jsonl(tmp_path / "eval" / "valid-step-00000004.jsonl")
    row = runs.chats()[reply["prompt_id"]]
    assert (reply["prompt"], reply["answer"], reply["reward"]) == (asked(row["prompt"]), row["completion"], -2)


def test_another_reward_at_a_resume_chooses_the_best_anew(llama, tmp_path):
    evaluation = {"every_steps": 1, "reward": first_token_and_answer, **SHORT}
    options = runs.options(SFT, llama, tmp_path, steps=3, data={"valid": runs.chats(1)}, eval=evaluation)
    treadle.train(replace(options, stop_after=1))
    assert treadle.train(replace(options, eval=replace(options.eval, reward=peaks_at_step_2))).best_step == 2


def test_the_eval_command_gives_pass_at_k_and_takes_a_judge(llama, tmp_path, capsys):
    command = ["eval", "sft", "--model", llama, "--device", "cpu", "--out", str(tmp_path / "out")]
    command += ["--data.valid", tiny.write_jsonl(tmp_path / "valid.jsonl", runs.chats(3)), "--eval.samples", "2"]
    command += ["--eval.max_new_tokens", "4", "--eval.pass_reward", "0.5", "--eval.reward", "judge:m"]
    with MockJudge() as judge:
        assert main([*command, "--judge.rubric", "Be good.", "--judge.url", judge.url]) == 0
    metrics = json.loads(capsys.readouterr().out)
    scores = [score_of(row["text"]) / 10 for row in tiny.read_jsonl(tmp_path / "out" / "eval" / "valid.jsonl")]
    assert len(scores) == 6 and metrics["eval/reward"] == pytest.approx(fmean(scores))
    assert metrics["eval/pass@2"] == pytest.approx(fmean(max(scores[start : start + 2]) >= 0.5 for start in (0, 2, 4)))


def test_in_rl_it_scores_only_the_evaluations(llama, tmp_path):
    plain = runs.options(GRPO, llama, tmp_path / "plain", steps=2)
    valid = [{"prompt": row["prompt"], "answer": row["completion"]} for row in runs.chats(3)]
    settings = {"data": {"valid": valid}, "eval": {"every_steps": 1, "reward": first_token_and_answer}}
    scored = runs.options(GRPO, llama, tmp_path / "run", steps=2, **settings)  # Its training rows have no answer.
    treadle.train(plain)
    reward = treadle.train(scored).metrics["eval/reward"]
    assert runs.rollouts(scored.out) == runs.rollouts(plain.out)
    assert reward == pytest.approx(stock_reward(scored.out / "model", runs.chats(3)))

    distill = {"teacher": llama, "on_policy": True}
    metrics = treadle.evaluate(runs.options(Distill, llama, None, distill=distill, rollout={}, **settings))
    assert metrics["eval/reward"] == pytest.approx(stock_reward(llama, runs.chats(3))) and "eval/loss" in metrics


def test_a_run_on_documents_follows_the_first_set_that_has_prompts(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("A document of some length. " * 9)
    notes = str(tmp_path / "notes.txt")
    data = {"train": notes, "valid": {"notes": notes, "chats": runs.chats(1)}}
    evaluation = {"every_steps": 1, "reward": peaks_at_step_2, **SHORT}
    result = treadle.train(runs.options(SFT, llama, tmp_path / "run", steps=3, data=data, eval=evaluation))
    assert result.best_step == 2 and result.metrics["eval/chats/reward"] == -1
    assert "eval/notes/reward" not in result.metrics


@pytest.mark.wide
def test_a_rows_image_is_in_its_prompt_and_reaches_the_reward(tmp_path):
    def redness(images):
        return [pictures[0].getpixel((0, 0))[0] for pictures in images]

    rows = [
        {"prompt": "What?", "completion": "A", "image": Image.new("RGB", (16, 16), (red, 0, 0))} for red in (10, 30)
    ]
    model = tiny_vision.save(tmp_path / "model", "llava")
    options = runs.options(SFT, model, None, data={"valid": rows}, eval={"reward": redness, **SHORT})
    assert treadle.evaluate(options)["eval/reward"] == 20


@pytest.mark.wide
def test_a_sharded_model_gets_the_same_reward(llama, tmp_path):
    settings = {"data": {"valid": runs.chats(3)}, "eval": {"reward": first_token_and_answer, **SHORT}}
    options = ranks.with_layout(runs.options(SFT, llama, None, steps=1, **settings), tmp_path, dp=2)
    reward = treadle.train(options).metrics["eval/reward"]
    assert reward == pytest.approx(stock_reward(tmp_path / "model", runs.chats(3)))


@pytest.mark.parametrize(
    ("kind", "valid", "reward", "message"),
    [
        (treadle.RewardModel, runs.pairs(1), "exact", "reward cannot write any"),
        (treadle.Pretrain, [{"text": "A document."}], "exact", "validate on prompts, use sft"),
        (SFT, None, "exact", "--eval.reward needs held-out data"),
        (SFT, [{"text": "A document."}], "exact", "needs prompts to reply to"),
        (SFT, runs.chats(1), "exact:gold", "needs the column 'gold'.*as in --eval.reward exact:COLUMN"),
    ],
)
def test_a_reward_that_could_score_nothing_is_refused(llama, tmp_path, kind, valid, reward, message):
    with pytest.raises(InputError, match=message):
        treadle.train(runs.options(kind, llama, tmp_path, data={"valid": valid}, eval={"reward": reward}))


def faulty(completions):
    return [len(completion) / 0 for completion in completions]


def test_a_faulty_function_is_found_before_the_first_step(tmp_path):
    rows = [{"prompt": f"q{number}", "completion": "r"} for number in range(8)]
    options = runs.options(SFT, tiny.save(tmp_path / "model"), tmp_path / "run", rows, steps=2)
    options = replace(options, data=replace(options.data, valid=rows), eval=replace(options.eval, reward=faulty))
    with pytest.raises(treadle.TreadleError, match=r"before training, with the reply 'r'.*faulty raised ZeroDivision"):
        treadle.train(options)
    assert not (tmp_path / "run/metrics.jsonl").exists()
