"""A warm-up that is a share of the run, and intervals that are fractions of an epoch."""

from dataclasses import replace

import pytest
import torch
import yaml

import treadle
from treadle import GRPO, SFT, EvalOptions, OptimOptions, State
from treadle.engine.optim.learning_rate import steps_of_warmup
from treadle.errors import InputError
from treadle.loop.cadence import Cadence
from treadle.loop.state import Batch

import runs


def steps_due(interval, *, real_length, expected_length, steps):
    cadence = Cadence(EvalOptions(every_epochs=interval), epoch_length=lambda epoch: expected_length)
    state = State()
    due = []
    for step in range(1, steps + 1):
        state.advance(Batch(data=None, ids=[], epochs=step // real_length), skipped=False)
        if cadence.due(state):
            due.append(step)
            cadence.mark(state)
    return due


@pytest.mark.parametrize(
    ("interval", "real_length", "expected_length", "due"),
    [
        (0.1, 10, 10, list(range(1, 21))),
        (0.25, 10, 10, [3, 5, 8, 10, 13, 15, 18, 20]),
        (1.5, 4, 4, [6, 12, 18]),
        (0.5, 7, 10, [5, 7, 12, 14, 19]),
        (0.5, 10, 4, [2, 10, 12, 20]),
    ],
)
def test_work_is_due_at_the_first_step_that_reaches_each_fraction(interval, real_length, expected_length, due):
    assert steps_due(interval, real_length=real_length, expected_length=expected_length, steps=20) == due


@pytest.mark.parametrize(("warmup", "length", "steps"), [(0.1, 30, 3), (0.1, 31, 4), (0, None, 0), (1.0, None, 1)])
def test_a_share_of_the_run_is_rounded_up_to_whole_steps(warmup, length, steps):
    assert steps_of_warmup(warmup, length=length) == steps


def test_a_warm_up_above_one_is_a_whole_number():
    with pytest.raises(InputError, match="a whole number of steps, or a share below 1"):
        OptimOptions(warmup_steps=2.5)


def evaluated_steps(folder):
    return [row["step"] for row in runs.rows(folder) if any(key.startswith("eval/") for key in row)]


def test_shares_hold_through_a_resume_that_makes_the_run_longer(llama, tmp_path):
    out = tmp_path / "run"
    options = runs.options(
        SFT,
        llama,
        out,
        runs.chats(12),
        steps=8,
        data={"valid": runs.chats(2, seed=1)},
        optim={"warmup_steps": 0.5, "schedule": "constant"},
        eval={"every_epochs": 0.5},
        save={"every_epochs": 0.75, "keep": 0},
    )
    treadle.train(replace(options, stop_after=1))
    treadle.train(replace(options, steps=10, stop_after=5))
    treadle.train(replace(options, steps=10))
    assert runs.column(out, "lr") == pytest.approx([0.0025, 0.005, 0.0075, *[0.01] * 7])
    assert evaluated_steps(out) == [2, 4, 6, 8, 10]
    assert runs.saved_steps(out) == [1, 3, 5, 6, 9, 10]
    assert yaml.safe_load((out / "config.yaml").read_text())["optim"]["warmup_steps"] == 0.5
    assert treadle.train(replace(options, steps=10)).finished


def test_in_rl_each_pass_counts_as_a_step_of_the_epoch(llama, tmp_path):
    options = runs.options(
        GRPO,
        llama,
        tmp_path,
        runs.prompts(4),
        rollout={"passes": 2},
        optim={"warmup_steps": 0.5, "schedule": "constant"},
        save={"every_epochs": 0.75},
    )
    treadle.train(options)
    assert runs.column(tmp_path, "lr") == pytest.approx([0.005, 0.01, 0.01, 0.01])
    assert runs.saved_steps(tmp_path) == [3, 4]


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(8, 1))


def fit(data, out, **settings):
    options = treadle.Fit(out=out, batch_size=2, device="cpu", log=runs.QUIET, **settings)
    return treadle.fit(torch.nn.Linear(1, 1), data, lambda model, batch: model(batch).sum(), options)


def test_fit_takes_both(tmp_path):
    optim = OptimOptions(lr=1.0, warmup_steps=0.5, schedule="constant")
    fit(list(torch.ones(8, 1)), tmp_path, optim=optim, save=treadle.SaveOptions(every_epochs=0.5))
    assert runs.column(tmp_path, "lr") == [0.5, 1, 1, 1]
    assert runs.saved_steps(tmp_path) == [2, 4]


def test_data_of_unknown_length_is_refused_with_the_reason(tmp_path):
    with pytest.raises(InputError, match="is a share of the run, whose length is not known"):
        fit(Stream(), tmp_path / "a", optim=OptimOptions(warmup_steps=0.1, schedule="constant"))
    with pytest.raises(InputError, match=r"--save\.every_epochs 0\.5 needs the length of an epoch"):
        fit(Stream(), tmp_path / "b", steps=4, save=treadle.SaveOptions(every_epochs=0.5))
