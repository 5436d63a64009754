"""A run finds again what it started from, and what it leaves behind says the truth."""

import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import constants
from peft import PeftModel
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import treadle
from treadle import DPO, GRPO, SFT, Fit, InputError, Pretrain, RewardModel
from treadle.cli.main import main

import runs
import tiny

TOKENS = torch.tensor([[5, 9, 2, 7]])


def with_adapter(folder, kind=AutoModelForCausalLM, **settings):
    base = json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]
    return PeftModel.from_pretrained(kind.from_pretrained(base, **settings), folder)(TOKENS).logits


def test_a_run_started_from_another_no_longer_needs_it(llama, tmp_path):
    treadle.train(runs.options(SFT, llama, tmp_path / "parent", steps=2))
    child = runs.options(SFT, tmp_path / "parent", tmp_path / "child", steps=3, lora={"rank": 2})
    treadle.train(replace(child, out=tmp_path / "alone"))
    treadle.train(replace(child, stop_after=1))
    shutil.rmtree(tmp_path / "parent")
    treadle.train(child)
    runs.assert_same_run(child.out, tmp_path / "alone")
    merged = AutoModelForCausalLM.from_pretrained(treadle.export(child.out, tmp_path / "to"))(TOKENS).logits
    torch.testing.assert_close(with_adapter(child.out / "adapter"), merged, atol=1e-4, rtol=0)


def test_a_reward_models_adapter_names_the_base_that_it_was_trained_on(llama, tmp_path):
    treadle.train(runs.options(SFT, llama, tmp_path / "sft", steps=2, lora={"rank": 2}))
    treadle.train(runs.options(RewardModel, tmp_path / "sft" / "adapter", tmp_path / "rm", steps=2, lora={"rank": 2}))
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "rm" / "model")(TOKENS).logits
    adapted = with_adapter(tmp_path / "rm" / "adapter", AutoModelForSequenceClassification, num_labels=1)
    torch.testing.assert_close(adapted, merged, atol=1e-5, rtol=0)


def test_a_hub_model_is_pinned_in_the_adapter_and_another_is_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    for name, branch, commit in (("a", "main", "1"), ("a", "v2", "2"), ("b", "main", "3")):
        repository = tmp_path / "hub" / f"models--some--{name}"
        tiny.save(repository / "snapshots" / (commit * 40), seed=int(commit))
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit * 40)
    options = runs.options(SFT, "some/a", tmp_path / "run", steps=1, revision="v2", lora={"rank": 2})
    treadle.train(options)
    assert json.loads((options.out / "adapter" / "adapter_config.json").read_text())["revision"] == "2" * 40
    for change, message in (
        ({"revision": "main"}, "revision was 2222"),
        ({"model": "some/b", "revision": None}, "now some/b"),
    ):
        with pytest.raises(InputError, match=message):
            treadle.train(replace(options, steps=2, **change))


def test_the_best_is_known_after_a_stop_in_the_last_evaluation_and_forgotten_with_other_data(llama, tmp_path):
    settings = {"data": {"valid": runs.chats(3)}, "eval": {"every_steps": 2}, "save": {"best": "eval/loss"}}
    options = runs.options(SFT, llama, tmp_path / "run", steps=4, **settings)
    with pytest.raises(SystemExit):
        treadle.train(options, callbacks=[runs.At(4, signal.SIGTERM)])
    treadle.train(options)
    best = treadle.export(options.out, tmp_path / "best" / "model", best=True)
    torch.testing.assert_close(runs.weights(best.parent), runs.weights(options.out), rtol=0, atol=0)
    treadle.train(replace(options, steps=5, data=replace(options.data, valid=runs.chats(3, seed=1))))
    assert "chosen anew" in runs.events(options.out, "warning")[-1]["message"]


def test_the_exported_generation_config_keeps_odd_settings_and_gains_the_end_of_turn(tmp_path):
    model = Path(tiny.save(tmp_path / "start"))
    (model / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 256}')
    treadle.train(runs.options(SFT, model, tmp_path / "run", steps=1))
    for folder in (tmp_path / "run" / "model", treadle.export(tmp_path / "run", tmp_path / "to")):
        config = json.loads((folder / "generation_config.json").read_text())
        assert (config["temperature"], config["eos_token_id"]) == (0.6, [256, 258])


def test_hooks_that_draw_random_numbers_leave_a_resume_exact(gpt2, tmp_path):
    class Drawing(treadle.Callback):
        on_start = on_event = on_row = lambda self, _: torch.randn(4)

    for out, stop in (("alone", None), ("resumed", 2), ("resumed", None)):
        treadle.train(runs.options(SFT, gpt2, tmp_path / out, steps=3, stop_after=stop), callbacks=[Drawing()])
    runs.assert_same_run(tmp_path / "resumed", tmp_path / "alone")


def test_rollouts_keep_their_temperature_and_a_reward_cannot_take_a_metrics_name(llama, tmp_path):
    def reward(completion_ids, log_metric, **columns):
        log_metric("step", 99)
        return runs.high_tokens(completion_ids)

    options = runs.options(GRPO, llama, tmp_path / "run", steps=1, reward=reward, rollout={"temperature": 0.5})
    assert [treadle.train(options).metrics[key] for key in ("step", "logged/step")] == [1, 99]
    for out, rollout in (("saved", {"saved": str(options.out)}), ("run", {})):
        with pytest.raises(InputError, match=r"temperature (was )?0.5"):
            treadle.train(runs.options(GRPO, llama, tmp_path / out, steps=2, rollout=rollout))


def test_evaluation_scores_trained_weights_against_a_reference(llama, tmp_path):
    texts = [{"text": row["completion"]} for row in runs.chats(20)]
    options = runs.options(Pretrain, llama, tmp_path / "run", texts, steps=3, from_scratch=True, data={"valid": texts})
    loss = treadle.train(options).metrics["eval/loss"]
    assert treadle.evaluate(replace(options, model=options.out))["eval/loss"] == pytest.approx(loss)
    options = runs.options(DPO, llama, tmp_path / "dpo", steps=2, data={"valid": runs.pairs(3)})
    margin = treadle.train(options).metrics["eval/margin"]
    again = replace(options, model=options.out, dpo=treadle.DpoOptions(reference=llama))
    assert margin > 0.01 and treadle.evaluate(again)["eval/margin"] == pytest.approx(margin, rel=1e-4)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 3, sparse=True).bfloat16()
        self.calls = 0
        self.register_buffer("mean", None)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, batch):
        self.calls += 1
        self.mean = batch["y"].mean() + (0 if self.mean is None else self.mean / 2)
        return (self.table(batch["x"]) - self.mean * self.calls).square().mean()


def test_all_of_a_modules_state_is_saved_and_undone_and_its_data_is_known_whole(tmp_path):
    points = [{"x": n % 4, "y": float("nan") if n == 1 else n / 7} for n in range(200)]

    def fit(out, data=points, **settings):
        options = Fit(
            out=tmp_path / out, steps=5, batch_size=1, shuffle=False, log=runs.QUIET, device="cpu", **settings
        )
        return treadle.fit(Remembering, data, lambda model, batch: model(batch), options)

    fit("resumed", stop_after=3)
    with pytest.raises(InputError, match="the training data was"):
        fit("resumed", [*points[:199], points[0]])
    resumed = fit("resumed")
    alone = fit("alone")
    assert runs.curve(resumed.folder) == runs.curve(alone.folder)
    assert (alone.metrics["skipped"], alone.model.calls, alone.model.table.weight.dtype) == (1, 4, torch.float32)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: treadle.OptimOptions(schedule="cosin"), "--optim.schedule takes one of"),
        (
            lambda: GRPO(model="m", grpo=treadle.GrpoOptions(ratio="sequence")),
            "--grpo.ratio takes one of token, sample",
        ),
        (lambda: SFT(model="m", data={"train": "x"}), "data takes a treadle.DataOptions"),
        (lambda: treadle.LoraOptions(targets="q_proj"), "Set --lora.rank too"),
        (lambda: treadle.RolloutOptions(cache_gb=float("inf")), "finite"),
    ],
)
def test_options_made_in_python_are_checked_too(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.fixture
def grpo_command(llama, tmp_path, monkeypatch):
    """Return the start of a command. Its data folder is named like a number, and another folder like a reward."""
    monkeypatch.chdir(tmp_path)
    Path("2025").mkdir()
    Path("number").mkdir()
    tiny.write_jsonl(Path("2025/rows.jsonl"), [{"prompt": "1 + 1", "answer": "2"}] * 20)
    return f"grpo --model {llama} --data.train 2025 --rollout.max_new_tokens 2 --stop_after 1".split()


@pytest.mark.parametrize("reward", [r"regex:Answer: \d+", "number"])
def test_text_on_the_command_line_stays_text(grpo_command, reward):
    assert main([*grpo_command, "--reward", reward, "--out", "run"]) == 0
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    assert (config["reward"], config["stop_after"]) == (reward, None)


@pytest.mark.parametrize("text", [b"optim:\n", b"optim: 3\n", "steps: 2".encode("utf-16")])
def test_a_bad_config_file_is_refused(grpo_command, text):
    Path("bad.yaml").write_bytes(text)
    assert main([*grpo_command, "--reward", "number", "--config", "bad.yaml"]) == 2
    assert not Path("runs").exists()


def test_a_misspelt_metric_and_a_bad_number_are_refused(grpo_command, capsys):
    assert main([*grpo_command, "--reward", "number", "--data.valid", "2025", "--save.best", "eval/rewrd"]) == 2
    assert main([*grpo_command, "--steps", "1e3"]) == 2
    assert capsys.readouterr().err.endswith("error: --steps takes a whole number, not '1e3'.\n")
    assert not Path("runs").exists()


def test_an_export_to_a_path_below_a_file_is_refused(grpo_command):
    assert main([*grpo_command, "--reward", "number", "--out", "run"]) == 0
    Path("file").touch()
    assert main(["export", "run", "--to", "file/x"]) == 2


def test_kills_at_random_moments():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    done = subprocess.run([sys.executable, script, "--kills", "4"], capture_output=True, text=True, check=True)
    assert done.stdout.count("all bit-identical") == 2
