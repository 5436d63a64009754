"""Whole sweeps on a tiny model. Each is compared with its settings run alone."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import classifying
import psutil
import pytest
import tiny_encoders
import torch
from filelock import FileLock

import treadle
from treadle.checkpoint.sweep_record import read_sweep
from treadle.cli.main import main
from treadle.commands.sweep.folder import SweepFolder
from treadle.flags import with_flags

import runs
import tiny

EIGHT = {"optim.lr": [1e-5, 1e-4, 1e-3, 1e-2], "lora.rank": [0, 2]}
TWO = {"optim.lr": [1e-4, 1e-2]}


def sft(model, out, **flags):
    flags = {"steps": 8, "data": {"valid": runs.chats(4, seed=1)}} | flags
    return runs.options(treadle.SFT, model, out, **flags)


def ranking(folder):
    return json.loads((folder / "sweep.json").read_text())


def assert_winner_is_as_if_alone(options, alone):
    """Train the winner's setting with no sweep, and return that run's result."""
    winner = ranking(options.out)[0]
    result = treadle.train(with_flags(options, winner["settings"] | {"out": alone}))
    runs.assert_same_run(winner["folder"], alone)
    torch.testing.assert_close(runs.weights(options.out), runs.weights(alone), rtol=0, atol=0)
    return result


class Act(treadle.Callback):
    """Calls `action(trainer)` after a step, in the trials that are named."""

    def __init__(self, step, action, trials=("trial-1", "trial-2")):
        self.step, self.action, self.trials = step, action, trials

    def on_start(self, trainer):
        self.trainer = trainer

    def after_step(self, state, result):
        if state.step == self.step and self.trainer.folder.name in self.trials:
            self.action(self.trainer)


@pytest.fixture(scope="module")
def swept(once, gpt2):
    """The options of a finished sweep of eight settings, on a model with dropout."""

    def work(folder):
        options = sft(gpt2, folder / "sweep")
        assert treadle.sweep(options, EIGHT).finished
        return options

    return once("sweep of eight", work)


def test_eight_settings_take_under_half_the_steps_and_the_winner_has_its_own_bits(swept, tmp_path):
    rows = ranking(swept.out)
    assert [set(row) for row in rows] == [{"settings", "folder", "steps", "value"}] * 8
    assert [row["steps"] for row in rows] == [8, 4, 2, 2, 1, 1, 1, 1]
    assert [len(runs.column(row["folder"], "loss")) for row in rows] == [row["steps"] for row in rows]
    assert [runs.saved_steps(row["folder"]) for row in rows] == [[row["steps"]] for row in rows]
    alone = assert_winner_is_as_if_alone(swept, tmp_path)
    assert rows[0]["value"] == alone.metrics["eval/loss"]


def test_a_stopped_trial_has_the_score_of_its_checkpoint(swept):
    stopped = ranking(swept.out)[1]
    metrics = treadle.evaluate(replace(swept, model=stopped["folder"], out=None))
    assert stopped["value"] == pytest.approx(metrics["eval/loss"], rel=1e-5)


def test_the_sweeps_folder_works_as_a_model_even_without_its_trials(swept, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(swept.out, copy, ignore=shutil.ignore_patterns("trial-*"))
    for model in (swept.out, swept.out / "model", copy):
        metrics = treadle.evaluate(replace(swept, model=model, out=None))
        assert metrics["eval/loss"] == pytest.approx(ranking(swept.out)[0]["value"], rel=1e-5)
    treadle.export(swept.out, tmp_path / "exported" / "model")
    torch.testing.assert_close(runs.weights(tmp_path / "exported"), runs.weights(swept.out), rtol=0, atol=0)


def test_the_report_ranks_the_trials_and_marks_the_winner(swept, tmp_path):
    page = treadle.write_report([swept.out], tmp_path / "report.html").read_text()
    table = page.partition('<section class="sweep">')[2].partition("</section>")[0]
    assert re.findall(r"trial-\d", table) == [Path(row["folder"]).name for row in ranking(swept.out)]
    assert re.findall(r'class="tag (\w+)"', table) == ["winner"] + ["stopped"] * 7


@pytest.mark.parametrize(
    "flags, grid, halving, message",
    [
        ({"steps": 9}, EIGHT, True, "--steps was 8, and is now 9"),
        ({}, EIGHT | {"lora.rank": [0, 4]}, True, "--grid now has the setting optim.lr 1e-05, lora.rank 4"),
        ({}, EIGHT, False, "--sweep.halving was true"),
        ({"data.valid": runs.chats(5)}, EIGHT, True, "There is a change in validation data"),
    ],
)
def test_a_changed_sweep_is_refused(swept, flags, grid, halving, message):
    with FileLock(f"{swept.out}.test-lock"), pytest.raises(treadle.InputError, match=message):
        treadle.sweep(with_flags(swept, flags), grid, halving=halving)


def test_a_folder_in_use_or_of_another_kind_is_refused(swept, tmp_path):
    refused = pytest.raises(treadle.InputError, match="Another sweep is using")
    with FileLock(f"{swept.out}.test-lock"), FileLock(swept.out / ".lock"), refused:
        treadle.sweep(swept, EIGHT)
    with pytest.raises(treadle.InputError, match="holds a sweep"):
        treadle.train(swept)
    (tmp_path / "model").mkdir()
    with pytest.raises(treadle.InputError, match="holds model, but is not a sweep"):
        treadle.sweep(replace(swept, out=tmp_path), EIGHT)


def test_ctrl_c_saves_and_a_crash_before_a_score_is_recorded_loses_nothing(llama, tmp_path, monkeypatch):
    options = sft(llama, tmp_path / "sweep")
    sweep_id = os.getpid()

    def press_ctrl_c(trainer):
        os.kill(sweep_id, signal.SIGINT)
        while not trainer.ending:
            time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        treadle.sweep(options, TWO, callbacks=[Act(3, press_ctrl_c)])
    assert runs.saved_steps(options.out / "trial-1") == [3]
    with pytest.raises(treadle.InputError, match="has no winner yet"):
        treadle.Generator(options.out)

    save = SweepFolder.save

    def crash_at_first_score(folder, record):
        if record.trials[0].scores:
            raise ZeroDivisionError
        save(folder, record)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SweepFolder, "save", crash_at_first_score)
        treadle.sweep(options, TWO)
    assert runs.saved_steps(options.out / "trial-1") == [4]

    result = treadle.sweep(options, {"optim.lr": TWO["optim.lr"][::-1]})
    assert [(trial.folder.name, trial.steps) for trial in result.trials] == [("trial-2", 8), ("trial-1", 4)]
    assert_winner_is_as_if_alone(options, tmp_path / "alone")


@pytest.mark.wide
def test_a_trial_that_diverges_or_is_killed_loses_only_itself(llama, tmp_path):
    options = sft(llama, tmp_path / "sweep", guard={"max_skips": 1})
    killed_late = Act(7, lambda trainer: os.kill(os.getpid(), signal.SIGKILL), trials=["trial-2"])
    raising = Act(1, lambda trainer: torch.empty(2**60, dtype=torch.uint8), trials=["trial-4"])
    result = treadle.sweep(options, {"optim.lr": [1e30, 1e-2, 1e-3, 2e-2]}, callbacks=[killed_late, raising])
    record = read_sweep(options.out)
    assert [record.outcome_of(trial) for trial in record.trials] == ["diverged", "failed", "winner", "failed"]
    assert "out of memory" in record.trials[1].failure
    assert "Traceback" in (options.out / "trial-4" / "console.log").read_text()
    assert [trial.value is None for trial in result.trials] == [False, True, True, True]
    assert_winner_is_as_if_alone(options, tmp_path / "alone")


@pytest.mark.wide
def test_failed_trials_are_tried_again_and_a_finished_sweep_only_restores_its_model(llama, tmp_path):
    options = sft(llama, tmp_path / "sweep", lora={"rank": 2})
    with pytest.raises(treadle.TreadleError, match=r"Every trial has failed.*ZeroDivisionError"):
        treadle.sweep(options, TWO, halving=False, callbacks=[Act(2, lambda trainer: 1 / 0)])
    first = treadle.sweep(options, TWO, halving=False)
    assert [trial.steps for trial in first.trials] == [8, 8]
    shutil.rmtree(options.out / "model")
    assert treadle.sweep(options, TWO, halving=False) == first
    assert (options.out / "adapter" / "adapter_config.json").is_file()
    assert_winner_is_as_if_alone(options, tmp_path / "alone")


def test_trials_run_side_by_side_on_one_gpu_each(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.commands.sweep.command.usable_gpus", lambda options: ["4", "7"])

    def meet(trainer):
        """Hold this trial's GPU until two trials have begun."""
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        with FileLock(tmp_path / f"gpu-{gpu}.lock", timeout=0):
            (tmp_path / f"{trainer.folder.name}.gpu").write_text(gpu)
            while len(list(tmp_path.glob("*.gpu"))) < 2:
                time.sleep(0.01)

    names = ["trial-1", "trial-2", "trial-3"]
    options = sft(llama, tmp_path / "sweep", steps=1)
    result = treadle.sweep(options, {"seed": range(3)}, halving=False, callbacks=[Act(1, meet, trials=names)])
    assert None not in [trial.value for trial in result.trials]
    gpus = [(tmp_path / f"{name}.gpu").read_text() for name in names]
    assert gpus in (["4", "7", "4"], ["4", "7", "7"])


@pytest.mark.wide
def test_each_trial_is_judged_at_the_same_share_of_its_own_run(llama, tmp_path):
    options = sft(llama, tmp_path / "sweep", steps=None, epochs=4, rows=runs.chats(8))
    treadle.sweep(options, {"batch_size": [2, 8]})
    assert [trial.scores[0].step for trial in read_sweep(options.out).trials] == [8, 2]
    assert_winner_is_as_if_alone(options, tmp_path / "alone")


@pytest.mark.wide
def test_early_stopping_never_sees_the_sweeps_evaluations(llama, tmp_path):
    options = sft(llama, tmp_path / "sweep", steps=40, eval={"every_steps": 3, "patience": 2})
    result = treadle.sweep(options, {"optim.lr": [1e-1, 3e-2, 1e-2]})
    alone = assert_winner_is_as_if_alone(options, tmp_path / "alone")
    assert result.trials[0].value == min(runs.column(alone.folder, "eval/loss"))


@pytest.mark.wide
@pytest.mark.parametrize(
    "kind, flags, grid, metric",
    [
        (treadle.Pretrain, {"rows": [{"text": "a cat and a dog " * n} for n in range(9)]}, TWO, "eval/loss"),
        (treadle.DPO, {}, {"dpo.beta": [0.1, 0.5]}, "eval/accuracy"),
        (treadle.KTO, {}, TWO, "eval/loss"),
        (treadle.RewardModel, {"lora": {"rank": 2}}, TWO, "eval/loss"),
        (treadle.GRPO, {"rollout": {"steps_per_episode": 2}}, TWO, "eval/reward"),
        (treadle.PPO, {}, TWO, "eval/reward"),
        (treadle.SFT, {"eval": {"reward": runs.high_tokens, "max_new_tokens": 6}}, TWO, "eval/reward"),
        (treadle.SFT, {"parallel": {"dp": 2}}, TWO, "eval/loss"),
    ],
    ids=["pretrain", "dpo", "kto", "reward", "grpo", "ppo", "sft with a reward", "two ranks"],
)
def test_every_kind_of_run_keeps_its_bits(kind, flags, grid, metric, llama, tmp_path):
    options = runs.options(kind, llama, tmp_path / "sweep", steps=6, data={"valid_share": 0.3}, **flags)
    result = treadle.sweep(options, grid)
    assert result.metric == metric
    first_scores = [trial.scores[0].value for trial in read_sweep(options.out).ranking()]
    assert first_scores == sorted(first_scores, reverse=metric != "eval/loss")
    assert_winner_is_as_if_alone(options, tmp_path / "alone")


@pytest.mark.wide
def test_a_classifier_is_chosen_by_its_f1_and_then_predicts(tmp_path):
    encoder = tiny_encoders.save(tmp_path / "encoder")
    valid = classifying.rows(10, seed=1)
    options = runs.options(
        treadle.Classify, encoder, tmp_path / "sweep", classifying.rows(), steps=8, data={"valid": valid}
    )
    result = treadle.sweep(options, {"optim.lr": [1e-7, 1e-6]})
    assert result.metric == "eval/f1"
    # Such low rates change no answer, so the loss decides.
    first, second = (trial.scores[0] for trial in read_sweep(options.out).ranking())
    assert first.value == second.value and first.loss < second.loss
    assert_winner_is_as_if_alone(options, tmp_path / "alone")
    tiny.write_jsonl(tmp_path / "valid.jsonl", valid)
    files = ["--data", str(tmp_path / "valid.jsonl"), "--to", str(tmp_path / "labels.jsonl")]
    assert main(["predict", "--model", str(options.out), *files]) == 0


@pytest.mark.wide
def test_the_stop_file_stops_a_sweep_with_its_trial_saved(llama, tmp_path):
    options = sft(llama, tmp_path / "sweep")

    def touch_stop_file(trainer):
        (options.out / "STOP").touch()
        while not trainer.ending:
            time.sleep(0.01)

    assert not treadle.sweep(options, TWO, callbacks=[Act(4, touch_stop_file)]).finished
    assert runs.saved_steps(options.out / "trial-1") == [4]
    assert treadle.sweep(options, TWO).finished
    assert_winner_is_as_if_alone(options, tmp_path / "alone")


@pytest.mark.wide
def test_a_sweep_that_is_killed_again_and_again_ends_as_one_left_alone(swept, tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", swept.data.train)
    tiny.write_jsonl(tmp_path / "valid.jsonl", swept.data.valid)
    out = tmp_path / "sweep"
    flags = f"--model {swept.model} --data.train {tmp_path}/train.jsonl --data.valid {tmp_path}/valid.jsonl --out {out}"
    flags += " --steps 8 --batch_size 3 --device cpu --precision float32 --log.peak_tflops 1"
    arguments = ["sweep", "sft", *flags.split(), "--grid", json.dumps(EIGHT)]
    winner = Path(ranking(swept.out)[0]["folder"]).name
    for sign in ("trial-2/metrics.jsonl", f"{winner}/checkpoints/step-00000002", f"{winner}/checkpoints/step-00000008"):
        sweep = psutil.Popen([sys.executable, "-m", "treadle", *arguments], stderr=subprocess.DEVNULL)
        while not (out / sign).exists():
            assert sweep.poll() is None
            time.sleep(0.002)
        descendants = sweep.children(recursive=True)
        sweep.kill()
        sweep.wait()
        _, remaining = psutil.wait_procs(descendants, timeout=10)
        assert [process for process in remaining if process.status() != psutil.STATUS_ZOMBIE] == []

    assert main(arguments) == 0
    without_folders = [[row | {"folder": None} for row in ranking(folder)] for folder in (out, swept.out)]
    assert without_folders[0] == without_folders[1]
    assert_winner_is_as_if_alone(replace(swept, out=out), tmp_path / "alone")
