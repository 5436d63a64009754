"""What a sweep decides without training: its settings, its metric, its rounds and its devices."""

import random
from dataclasses import replace

import pytest

import treadle
from treadle.checkpoint.sweep_record import Score, SweepRecord, TrialRecord
from treadle.cli.main import main
from treadle.commands.sweep.checking import check_settings
from treadle.commands.sweep.devices import gpus_needed
from treadle.commands.sweep.grid import settings_of
from treadle.commands.sweep.halving import last_step, next_round, round_shares
from treadle.commands.sweep.metric import choose_metric

import runs
import tiny


def played(values, *, length=80, lower_is_better=True, halving=True, failing=()):
    """The record of a sweep whose trials always score these values. `failing` has pairs of a trial and a round."""
    trials = [TrialRecord(name=str(number), settings={}, identity={}, length=length) for number in range(len(values))]
    shares = round_shares(len(trials), halving=halving)
    record = SweepRecord(
        task="sft", settings={}, halving=halving, metric="m", lower_is_better=lower_is_better, shares=shares,
        trials=trials,
    )  # fmt: skip
    while True:
        round_number, waiting = next_round(record)
        if not waiting:
            return record
        trial = waiting[-1]  # The order in which trials end must not matter.
        if (int(trial.name), round_number) in failing:
            trial.failure = "It failed."
            continue
        trial.steps = last_step(record, trial, round_number) or length
        trial.scores.append(Score(round=round_number, step=trial.steps, value=values[int(trial.name)]))


def steps_of(record):
    return [trial.steps for trial in record.trials]


def test_the_worse_half_stops_after_each_round():
    values = [5, 1, 7, 3, 8, 2, 6, 4]
    assert steps_of(played(values)) == [10, 80, 10, 20, 10, 40, 10, 20]
    assert steps_of(played(values, lower_is_better=False)) == [20, 10, 40, 10, 80, 10, 20, 10]
    assert steps_of(played(values, halving=False)) == [80] * 8
    assert [values[int(trial.name)] for trial in played(values).ranking()] == sorted(values)


def test_a_tie_goes_to_the_earlier_setting():
    assert steps_of(played([1, 1, 1])) == [80, 40, 20]


def test_a_tie_goes_to_the_lower_loss_before_that():
    record = played([1, 1, 0], halving=False, lower_is_better=False)
    for trial, loss in zip(record.trials, [3, 2, 1], strict=True):
        trial.scores = [replace(trial.scores[0], loss=loss)]
    assert [trial.name for trial in record.ranking()] == ["1", "0", "2"]


def test_the_best_setting_wins_and_eight_or_more_cost_at_most_half_the_grid():
    draw = random.Random(0)
    for count in range(1, 40):
        values = [draw.random() for _ in range(count)]
        length = draw.randint(4, 200)
        record = played(values, length=length)
        assert record.ranking()[0].value == min(values)
        assert record.ranking()[0].steps == length
        assert min(steps_of(record)) >= length // 8
        if count >= 8:
            assert record.trained_steps <= count * length / 2


def test_a_failed_trial_takes_a_place_in_the_worse_half():
    assert steps_of(played([1, 2, 3, 4], failing=[(0, 0)])) == [0, 80, 40, 20]


def test_the_runner_up_finishes_if_the_last_trial_fails():
    record = played([1, 2, 3, 4], failing=[(0, 2), (1, 2)])
    assert [trial.name for trial in record.ranking()] == ["2", "3", "0", "1"]
    assert steps_of(record) == [40, 40, 80, 20]


@pytest.fixture
def parsed(monkeypatch):
    """Return the settings that `treadle sweep` makes of these arguments."""

    def parse(*arguments):
        settings = []
        monkeypatch.setattr(
            treadle, "sweep", lambda options, grid, halving: settings.extend(settings_of(options, grid))
        )
        assert main(["sweep", "sft", "--data.train", "D", *arguments]) == 0
        return settings

    return parse


def test_a_grid_has_every_combination_with_values_of_the_flags_types(parsed):
    settings = parsed("--model", "M", "--optim.lr", "1", "--grid", "{optim.lr: [1e-4, 1e-3], lora: {rank: [8, 32]}}")
    found = [(setting.options.optim.lr, setting.options.lora.rank) for setting in settings]
    assert found == [(1e-4, 8), (1e-4, 32), (1e-3, 8), (1e-3, 32)]
    assert settings[0].values == {"optim.lr": 1e-4, "lora.rank": 8}


def test_a_grid_may_supply_what_the_other_flags_need(parsed, tmp_path):
    config = tmp_path / "sweep.yaml"
    config.write_text("epochs: 3\nlora.alpha: 4\ngrid: {model: [A, B], lora.rank: [2], steps: [5]}")
    settings = parsed("--config", str(config))
    found = [(setting.options.model, setting.options.steps, setting.options.epochs) for setting in settings]
    assert found == [("A", 5, None), ("B", 5, None)]


def test_the_grids_of_a_list_keep_their_values_to_themselves(parsed):
    settings = parsed("--model", "M", "--grid", "[{lora.rank: [8], lora.alpha: [1]}, {optim.betas: [[0.5, 0.6]]}]")
    assert [setting.values for setting in settings] == [
        {"lora.rank": 8, "lora.alpha": 1, "optim.betas": [0.9, 0.999]},
        {"lora.rank": 0, "lora.alpha": None, "optim.betas": [0.5, 0.6]},
    ]


@pytest.mark.parametrize(
    "flags, message",
    [
        ([], "--grid is missing"),
        (["--grid", "{}"], "--grid must give some flags a list of values"),
        (["--grid", "{lr: [1, 2]}"], "Did you mean optim.lr?"),
        (["--grid", "{optim.lr: 1}"], "optim.lr needs a list"),
        (["--grid", "{optim.lr: []}"], "optim.lr needs a list"),
        (["--grid", "{seed: [1], seed: [2]}"], "the key seed is given twice"),
        (["--grid", "{optim.lr: [1e-3, 0.001]}"], "has the setting optim.lr 0.001 twice"),
        (["--grid", "{lora.rank: [8, many]}"], "In --grid, --lora.rank takes a whole number"),
        (["--grid", "{batch_size: [8, 0]}"], "With batch_size 0: --batch_size must be at least 1"),
        (["--grid", "{out: [a, b]}"], "--grid cannot have out"),
        (["--grid", "{data.valid_share: [0.1, 0.2]}"], "ranked by the same measurement"),
        (["--grid", "{seed: [1, 2]}", "--stop_after", "3"], "leave out --stop_after"),
    ],
)
def test_a_bad_grid_is_refused(flags, message, tmp_path, capsys):
    assert main(["sweep", "sft", "--model", "M", "--data.train", "D", "--out", str(tmp_path / "out"), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def metric_of(kind, model, grid, **flags):
    flags.setdefault("data", {"valid_share": 0.4})
    settings = settings_of(runs.options(kind, model, None, **flags), grid)
    return choose_metric(settings, check_settings(settings))


@pytest.mark.parametrize(
    "kind, grid, metric",
    [
        (treadle.SFT, {"data.system": ["Be brief.", "Be kind to everyone."]}, "eval/loss"),
        (treadle.DPO, {"optim.lr": [1e-3, 1e-2]}, "eval/loss"),
        (treadle.DPO, {"dpo.beta": [0.1], "seed": [1, 2]}, "eval/loss"),
        (treadle.DPO, {"dpo.beta": [0.1, 0.5]}, "eval/accuracy"),
        (treadle.KTO, {"kto.bad_weight": [1, 2]}, "eval/accuracy"),
        (treadle.GRPO, {"grpo.kl": [0, 0.1]}, "eval/reward"),
    ],
)
def test_the_metric_means_the_same_in_every_trial(kind, grid, metric, llama):
    assert metric_of(kind, llama, grid) == metric


@pytest.mark.parametrize(
    "kind, grid, flags, message",
    [
        (treadle.SFT, {"seed": [1, 2]}, {"data": {}}, "ranks its trials on held-out data"),
        (treadle.DPO, {"dpo.beta": [0.1, 0.5]}, {"save": {"best": "eval/loss"}}, "Pass --save.best eval/accuracy"),
        (treadle.GRPO, {"reward": [runs.high_tokens, lambda completions, **_: 1]}, {}, "reward changes what that"),
        (treadle.SFT, {"data.max_length": [40, 200]}, {"data": {"valid": runs.chats(), "overlong": "cut"}}, "tokens"),
        (treadle.SFT, {"lora.targets": ["q_proj", "nothing"]}, {"lora": {"rank": 2}}, "With lora.targets nothing"),
        (treadle.SFT, {"optim.momentum": [None, 0.9]}, {}, "With optim.momentum 0.9: --optim.momentum needs"),
    ],
)
def test_what_cannot_be_trained_or_compared_is_refused_before_training(kind, grid, flags, message, llama):
    with pytest.raises(treadle.InputError, match=message):
        metric_of(kind, llama, grid, **flags)


def test_an_evaluations_own_reward_ranks_trials_with_different_rewards(llama):
    grid = {"reward": [runs.high_tokens, lambda completions, **_: 1]}
    assert metric_of(treadle.GRPO, llama, grid, eval={"reward": runs.high_tokens}) == "eval/reward"
    with pytest.raises(treadle.InputError, match=r"missing\.py"):
        metric_of(treadle.SFT, llama, {"seed": [1, 2]}, eval={"reward": "missing.py:score"})


def test_trials_with_their_own_training_data_need_one_validation_set(llama, tmp_path):
    for seed in (1, 2):
        tiny.write_jsonl(tmp_path / f"{seed}.jsonl", runs.chats(seed=seed))
    grid = {"data.train": [str(tmp_path / "1.jsonl"), str(tmp_path / "2.jsonl")]}
    with pytest.raises(treadle.InputError, match="would hold out other rows"):
        metric_of(treadle.SFT, llama, grid)
    assert metric_of(treadle.SFT, llama, grid, data={"valid": runs.chats()}) == "eval/loss"


def test_a_trial_takes_one_gpu_and_one_more_for_each_further_rank_or_worker():
    assert gpus_needed(treadle.SFT(model="M")) == 1
    assert gpus_needed(treadle.SFT(model="M", parallel=treadle.ParallelOptions(dp=2, tp=2))) == 4
    assert gpus_needed(treadle.GRPO(model="M", rollout=treadle.RolloutOptions(workers=2))) == 3
