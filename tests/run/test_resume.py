"""Stop it anywhere, lose nothing."""

import shutil
import signal
from dataclasses import replace

import pytest
import torch

import treadle
from treadle import DPO, GRPO, PPO, SFT, InputError, Pretrain, RewardModel

import runs
import tiny

EVERY_STEP = {"every_steps": 1, "background": False}
EPISODES = {"steps_per_episode": 2, "passes": 2}
REPLAY = {"episodes": 2, "groups": 1}


def test_a_kill_at_any_step_with_dropout_and_across_epochs_changes_nothing(gpt2, tmp_path):
    data = {"valid": runs.chats(4, seed=1), "test": runs.chats(2, seed=2)}
    cadences = {"every_steps": 3, "before_training": True}
    alone = runs.options(SFT, gpt2, tmp_path / "alone", epochs=2, micro_batch_tokens=40, data=data, eval=cadences)
    treadle.train(alone)
    killed = replace(alone, out=tmp_path / "killed", save=treadle.SaveOptions(every_steps=2))
    for step in range(1, 9):
        runs.kill_at(killed, step)
    assert treadle.train(killed).finished
    runs.assert_same_run(killed.out, alone.out)
    assert [row["step"] for row in runs.rows(killed.out) if "eval/loss" in row] == [0, 3, 6, 8]
    assert runs.column(killed.out, "samples") == [3, 3, 3, 1] * 2


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (
            Pretrain,
            {
                "from_scratch": True,
                "rows": [{"text": "to be or not " * 30}],
                "data": {"max_length": 16},
                "optim": {"name": "muon"},
            },
        ),
        (SFT, {"lora": {"rank": 2, "dropout": 0.2}, "precision": "float16"}),
        (SFT, {"optim": {"name": "sgd", "momentum": 0.9, "freeze": "embed_tokens"}, "data": {"stream": True}}),
        (DPO, {"lora": {"rank": 2}}),
        (RewardModel, {}),
        (GRPO, {"rollout": EPISODES, "replay": REPLAY, "grpo": {"kl": 0.1}}),
        (PPO, {"rollout": EPISODES, "replay": REPLAY}),
        (PPO, {"rollout": {"steps_per_episode": 3}, "lora": {"rank": 2}}),
    ],
)
def test_every_task_resumes_to_the_same_bits_even_in_the_middle_of_an_episode(llama, tmp_path, kind, settings):
    alone = runs.options(kind, llama, tmp_path / "alone", steps=9, **settings)
    treadle.train(alone)
    killed = replace(alone, out=tmp_path / "killed", save=treadle.SaveOptions(**EVERY_STEP))
    for step in (3, 6):
        runs.kill_at(killed, step)
    treadle.train(killed)
    runs.assert_same_run(killed.out, alone.out)
    assert [event["step"] for event in runs.events(killed.out, "resume")] == [2, 5]
    assert not torch.equal(
        *(runs.weights(f)["model.layers.0.mlp.up_proj.weight"] for f in (alone.out, start(llama, tmp_path)))
    )


def start(model, tmp_path):
    shutil.copytree(model, tmp_path / "start" / "model")
    return tmp_path / "start"


@pytest.fixture
def alone(gpt2, tmp_path):
    options = runs.options(
        SFT, gpt2, tmp_path / "alone", steps=6, data={"valid": runs.chats(3, 1)}, eval={"every_steps": 2}
    )
    treadle.train(options)
    return options


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_and_stops_and_the_evaluation_it_cut_off_is_made_up(alone, tmp_path, number, raised):
    options = replace(alone, out=tmp_path / "run")
    with pytest.raises(raised):
        treadle.train(options, callbacks=[runs.At(2, number)])
    assert (runs.saved_steps(options.out), runs.column(options.out, "eval/loss")) == ([2], [])
    treadle.train(options)
    runs.assert_same_run(options.out, alone.out)


def test_the_stop_file_stops_once_and_is_left_where_it_is(alone, tmp_path):
    class Touch(treadle.Callback):
        def after_step(self, state, result):
            if state.step == 3:
                (tmp_path / "run" / "STOP").touch()

    options = replace(alone, out=tmp_path / "run")
    result = treadle.train(options, callbacks=[Touch()])
    assert (result.step, result.finished, runs.saved_steps(options.out)) == (3, False, [3])
    assert treadle.train(options).finished and (options.out / "STOP").exists()
    runs.assert_same_run(options.out, alone.out)


def test_stop_after_keeps_the_schedule_and_a_moved_folder_goes_on(alone, tmp_path):
    options = replace(alone, out=tmp_path / "run", stop_after=3)
    assert treadle.train(options).step == treadle.train(options).step == 3
    options.out.rename(tmp_path / "moved")
    treadle.train(replace(alone, out=tmp_path / "moved", model=shutil.copytree(alone.model, tmp_path / "model")))
    runs.assert_same_run(tmp_path / "moved", alone.out)


class FailingLoss:
    """Fails once, in the fourth step."""

    unit = "token"
    steps = 0
    examples = None

    def loss(self, scores, batch):
        new = torch.is_grad_enabled() and batch.examples is not self.examples
        if new:
            self.steps += 1
        self.examples = batch.examples
        if new and self.steps == 4:
            raise ValueError("user code failed")
        return -scores.values.sum() / batch.token_count, {}


class FailingRow(treadle.Callback):
    def on_row(self, row):
        if row["step"] == 3:
            raise ValueError("user code failed")


@pytest.mark.parametrize(
    "failing", [{"objective": FailingLoss()}, {"callbacks": [runs.At(3)]}, {"callbacks": [FailingRow()]}]
)
def test_an_exception_in_user_code_saves_the_last_consistent_state(alone, tmp_path, failing):
    options = replace(alone, out=tmp_path / "run")
    with pytest.raises(ValueError, match="user code"):
        treadle.train(options, **failing)
    assert runs.saved_steps(options.out) == [3]
    treadle.train(options, objective=failing.get("objective"))  # it fails only once
    runs.assert_same_run(options.out, alone.out)


def test_a_stop_during_generation_begins_that_episode_again(llama, tmp_path):
    class Signal(treadle.Callback):
        def before_episode(self, episode):
            if episode == 2:
                signal.raise_signal(signal.SIGTERM)

    alone = runs.options(GRPO, llama, tmp_path / "alone", steps=4, rollout={"steps_per_episode": 2})
    treadle.train(alone)
    options = replace(alone, out=tmp_path / "run")
    with pytest.raises(SystemExit, match="143"):
        treadle.train(options, callbacks=[Signal()])
    assert runs.saved_steps(options.out) == [2]
    treadle.train(options)
    runs.assert_same_run(options.out, alone.out)


def test_a_finished_run_is_left_alone_but_can_be_made_longer(alone, caplog):
    before = {file: file.read_bytes() for file in alone.out.rglob("*") if file.is_file()}
    assert treadle.train(alone).finished and "already finished" in caplog.text
    assert {file: file.read_bytes() for file in alone.out.rglob("*") if file.is_file()} == before
    (alone.out / "model" / "README.md").write_text("mine")
    treadle.train(replace(alone, steps=8))
    assert runs.column(alone.out, "lr")[6:] == pytest.approx([1e-3, 1e-3]) and "floor from step 7" in caplog.text
    assert (alone.out / "model" / "README.md").read_text() == "mine"
    assert (alone.out / "model" / "model.safetensors").read_bytes() != before[alone.out / "model" / "model.safetensors"]


def test_a_run_that_died_before_its_export_exports(alone):
    expected = runs.weights(alone.out)
    shutil.rmtree(alone.out / "model")
    treadle.train(alone)
    torch.testing.assert_close(runs.weights(alone.out), expected, rtol=0, atol=0)
    assert len(runs.column(alone.out, "eval/loss")) == 3


@pytest.fixture(scope="module")
def stopped(llama, tmp_path_factory):
    """Return the options of a run that has stopped after two of its four steps. Tests must leave it as it is."""
    options = runs.options(SFT, llama, tmp_path_factory.mktemp("stopped") / "run", steps=4)
    treadle.train(replace(options, stop_after=2))
    return options


def assert_refused_and_untouched(options, message):
    config = (options.out / "config.yaml").read_text()
    with pytest.raises(InputError, match=message):
        treadle.train(options)
    assert (options.out / "config.yaml").read_text() == config
    assert len(runs.rows(options.out)) == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "--seed was 0, and is now 1"),
        ({"data": treadle.DataOptions(train=runs.chats(seed=5))}, "training data"),
        ({"tokenizer": "bytes"}, "tokenizer"),
        ({"lora": treadle.LoraOptions(rank=2)}, "--lora was off"),
        ({"optim": treadle.OptimOptions(name="sgd")}, "--optim.name"),
    ],
)
def test_a_change_that_would_spoil_the_run_is_refused_by_name(stopped, change, message):
    assert_refused_and_untouched(replace(stopped, **change), message)


@pytest.mark.parametrize(
    ("difference", "message"), [({"seed": 1}, "the model was weights"), ({"rms_norm_eps": 1e-3}, "the model's config")]
)
def test_a_resume_with_another_model_is_refused(stopped, tmp_path, difference, message):
    assert_refused_and_untouched(replace(stopped, model=tiny.save(tmp_path / "other", **difference)), message)


def test_a_resume_with_another_task_is_refused(stopped):
    assert_refused_and_untouched(runs.options(DPO, stopped.model, stopped.out), "task was sft")


def test_another_micro_batch_size_keeps_the_curve_and_another_rate_is_applied(llama, tmp_path):
    alone = runs.options(SFT, llama, tmp_path / "alone", steps=6, optim={"name": "sgd", "schedule": "constant"})
    treadle.train(alone)
    options = replace(alone, out=tmp_path / "run")
    treadle.train(replace(options, stop_after=2))
    treadle.train(replace(options, stop_after=3, micro_batch_tokens=20))
    treadle.train(replace(options, optim=replace(options.optim, lr=0.5)))
    assert runs.column(options.out, "loss")[:4] == pytest.approx(runs.column(alone.out, "loss")[:4], rel=1e-5)
    assert runs.column(options.out, "lr") == [0.01] * 3 + [0.5] * 3
    assert "from 0.01 to 0.5" in runs.events(options.out, "lr_change")[0]["message"]
    assert all(runs.column(options.out, "recomputed_tokens")[2:])  # the size stays, with no flag


def test_epochs_still_end_with_the_data_after_a_change_of_batch_size(llama, tmp_path):
    options = runs.options(SFT, llama, tmp_path / "run", epochs=1, batch_size=2)
    treadle.train(replace(options, stop_after=1))
    treadle.train(replace(options, batch_size=5, stop_after=2))
    treadle.train(replace(options, batch_size=5))
    assert runs.column(options.out, "samples") == [2, 5, 3]


def test_a_callbacks_state_is_saved_and_state_that_cannot_be_is_refused_at_the_start(llama, tmp_path):
    class Count(treadle.Callback):
        seen = ()

        def after_step(self, state, result):
            self.seen += (state.step,)
            result.metrics["seen"] = len(self.seen)

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    options = runs.options(SFT, llama, tmp_path / "run", steps=4)
    treadle.train(replace(options, stop_after=2), callbacks=[Count()])
    treadle.train(options, callbacks=[Count()])
    assert runs.column(options.out, "seen") == [1, 2, 3, 4]
    bad = Count()
    bad.seen = object()
    with pytest.raises(InputError, match="seen is a object"):
        treadle.train(replace(options, out=tmp_path / "bad"), callbacks=[bad])
    assert runs.rows(tmp_path / "bad") == []
