"""Whole jobs on several ranks: changes of layout, deaths, stops, and users' own models."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from treadle import GRPO, SFT, InputError, TreadleError
from treadle.cli.main import main
from treadle.distributed.mesh import local

import ranks
import runs
import tiny


class OnRank(treadle.Callback):
    """Calls `act` on one rank after one step."""

    def __init__(self, rank, step, act):
        self.rank = rank
        self.step = step
        self.act = act

    def on_start(self, trainer):
        self.here = trainer.rank == self.rank

    def after_step(self, state, result):
        if self.here and state.step == self.step:
            self.act()


def sending(number):
    return lambda: os.kill(os.getpid(), number)


@pytest.mark.parametrize(("kind", "model", "optimizer"), [(SFT, "llama", "adamw"), (GRPO, "qwen3", "muon")])
def test_a_run_that_changes_its_layout_follows_the_curve_of_one_left_alone(deep, tmp_path, kind, model, optimizer):
    options = runs.options(kind, deep[model], tmp_path / "alone", steps=10, optim={"name": optimizer, "lr": 1e-3})
    treadle.train(options)
    for stop, layout in ((2, {}), (4, {"dp": 3}), (6, {"pp": 2}), (8, {"dp": 2, "tp": 2}), (None, {})):
        result = treadle.train(ranks.with_layout(replace(options, stop_after=stop), tmp_path / "moved", **layout))
        assert result.step == (stop or 10)
    for key in ("loss", "grad_norm", "reward"):
        assert runs.column(result.folder, key) == pytest.approx(runs.column(options.out, key), rel=1e-3, abs=1e-5)
    torch.testing.assert_close(runs.weights(result.folder), runs.weights(options.out), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "layout", "settings"),
    [
        (SFT, {"dp": 2, "tp": 2}, {"micro_batch_tokens": 48}),
        (GRPO, {"pp": 2}, {"rollout": {"steps_per_episode": 2}, "replay": {"episodes": 1}}),
    ],
)
def test_a_killed_rank_ends_the_job_and_the_same_command_gives_the_same_bits(deep, tmp_path, kind, layout, settings):
    options = runs.options(kind, deep["dropout"], None, steps=5, save={"every_steps": 1}, **settings)
    treadle.train(ranks.with_layout(options, tmp_path / "alone", **layout))
    options = ranks.with_layout(options, tmp_path / "killed", **layout)
    for rank, step in ((1, 3), (0, 4)):
        with pytest.raises(TreadleError, match=f"rank {rank} was killed by SIGKILL"):
            treadle.train(options, callbacks=[OnRank(rank, step, sending(signal.SIGKILL))])
    treadle.train(options)
    runs.assert_same_run(tmp_path / "killed", tmp_path / "alone")


def test_what_happens_on_one_rank_is_decided_for_all(llama, tmp_path):
    class Poisoned:
        unit = "token"

        def __init__(self, factor):
            self.factor = factor  # on the second rank's loss

        def loss(self, scores, batch):
            return -scores.values.sum() * (self.factor if torch.distributed.get_rank() else 1), {}

    options = ranks.with_layout(runs.options(SFT, llama, None, steps=9, objective=Poisoned(1)), tmp_path / "run", dp=2)
    with pytest.raises(SystemExit, match="143"):
        treadle.train(options, callbacks=[OnRank(1, 2, sending(signal.SIGTERM))])
    assert runs.saved_steps(options.out) == [2]
    with pytest.raises(TreadleError, match=r"(?s)^Rank 1 failed:.*ZeroDivisionError"):
        treadle.train(options, callbacks=[OnRank(1, 3, lambda: 1 / 0)])

    timed = {"save": treadle.SaveOptions(every_seconds=1e-3), "guard": treadle.GuardOptions(max_skips=3)}
    with pytest.raises(TreadleError, match="3 updates in a row"):
        treadle.train(replace(options, **timed, objective=Poisoned(float("nan"))))
    assert runs.saved_steps(options.out) == [5, 6, 7] and runs.column(options.out, "step") == [*range(1, 8)]
    assert [event["step"] for event in runs.events(options.out, "skip")] == [3, 5, 6, 7]  # step 4 has one sample
    with pytest.raises(InputError, match="--seed was 0"):
        treadle.train(replace(options, seed=1))


def test_a_reward_that_raises_is_told_once_and_the_run_is_saved(llama, tmp_path):
    def reward(completion_ids, trainer_state, **columns):
        return [ids[0] / (trainer_state.global_step != 2) for ids in completion_ids]

    with pytest.raises(TreadleError, match="ZeroDivisionError"):
        treadle.train(ranks.with_layout(runs.options(GRPO, llama, None, steps=4, reward=reward), tmp_path, dp=2))
    assert runs.saved_steps(tmp_path) == [2]


def test_each_rank_holds_its_part_of_the_weights_and_moments_and_no_more(deep, tmp_path):
    class Held(treadle.Callback):
        def on_start(self, trainer):
            self.trainer = trainer

        def after_step(self, state, result):
            optimizer = self.trainer.engine.optimizers["policy"]
            tensors = list(optimizer.parameters.values())
            for moments in optimizer.state_dict().values():
                tensors += [tensor for tensor in moments.values() if tensor.ndim]
            size = sum(local(tensor).untyped_storage().nbytes() for tensor in tensors)
            result.metrics["held"] = max(self.trainer.ranks.gather(size))

    def bytes_held(options):
        return treadle.train(options, callbacks=[Held()]).metrics["held"]

    options = runs.options(SFT, deep["qwen3"], tmp_path / "alone", steps=1)
    whole = bytes_held(options)
    layouts = [ranks.with_layout(options, tmp_path / name, **{name: 2}) for name in ("dp", "pp", "tp")]
    held = ranks.together(2, lambda: [bytes_held(layout) for layout in layouts])
    assert held == pytest.approx([whole / 2] * 3, rel=0.02)


def test_a_users_own_model_is_replicated_as_it_is(tmp_path):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.usual = nn.Linear(4, 2)
            self.rare = nn.Linear(4, 2)
            self.unused = nn.Linear(1, 1)

        def forward(self, x):
            return torch.stack([(self.rare if row[0] == 0 else self.usual)(row) for row in x])

    def fit(out, **parallel):
        points = [{"x": torch.tensor([n, n % 3, n % 2, 1.0]), "y": n % 2} for n in range(9)]
        options = treadle.Fit(out=tmp_path / out, batch_size=4, epochs=2, log=runs.QUIET, device="cpu")
        return treadle.fit(
            Branching,
            points,
            lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
            replace(
                options, optim=treadle.OptimOptions(weight_decay=1.0), parallel=treadle.ParallelOptions(**parallel)
            ),
            valid=points[:5],
            eval_step=lambda model, batch: {"first": batch["x"][:, 0]},
            reduce_metrics=lambda all: {"in_order": all["first"].tolist() == [0, 1, 2, 3, 4]},
        )

    alone = fit("alone")
    spread = fit("spread", dp=3)
    torch.testing.assert_close(spread.model.state_dict(), alone.model.state_dict())
    assert runs.column(spread.folder, "loss") == pytest.approx(runs.column(alone.folder, "loss"), rel=1e-5)
    assert (spread.metrics["eval/examples"], spread.metrics["eval/in_order"]) == (5, 1)
    with pytest.raises(InputError, match="can only be replicated"):
        fit("refused", tp=2)


def test_evaluation_alone_runs_on_ranks_too(deep):
    options = runs.options(SFT, deep["llama"], None, data={"valid": runs.chats(3)})
    assert treadle.evaluate(ranks.with_layout(options, None, pp=2)) == pytest.approx(treadle.evaluate(options))


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def lines(file):
    return len(file.read_text().splitlines()) if file.exists() else 0


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def command(llama, folder, steps):
    data = tiny.write_jsonl(folder / "chats.jsonl", runs.chats())
    flags = (
        f"--steps {steps} --batch_size 3 --log.tensorboard false --log.peak_tflops 1 --device cpu --precision float32"
    )
    return ["sft", "--model", llama, "--data.train", data, "--out", str(folder / "run"), *flags.split()]


def test_the_launcher_passes_on_ctrl_c_and_leaves_no_rank_when_it_is_killed(llama, tmp_path):
    arguments = [sys.executable, "-m", "treadle", *command(llama, tmp_path, 100_000), "--parallel.dp", "2"]
    metrics = tmp_path / "run" / "metrics.jsonl"
    # A terminal sends Ctrl-C to the whole process group.
    for send, number, status in ((os.killpg, signal.SIGINT, 130), (os.kill, signal.SIGKILL, -9)):
        before = lines(metrics)
        with subprocess.Popen(arguments, start_new_session=True, stderr=subprocess.DEVNULL) as launcher:
            try:
                wait_for(lambda before=before: lines(metrics) > before + 2)
                started = psutil.Process(launcher.pid).children(recursive=True)
                send(launcher.pid, number)
                assert launcher.wait(60) == status
            finally:
                launcher.kill()
        wait_for(lambda started=started: not any(map(running, started)))
        assert len(runs.saved_steps(tmp_path / "run")) == 1


SAVING = ["--save.every_steps", "5", "--save.background", "false"]


@pytest.fixture(scope="module")
def left_alone(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert main([*command(llama, folder, 30), *SAVING, "--parallel.dp", "2"]) == 0
    return folder / "run"


def test_a_cut_link_between_two_machines_ends_the_job_and_the_same_command_finishes_it(llama, tmp_path, left_alone):
    script = Path(__file__).with_name("two_machines.py")
    done = ranks.isolated(sys.executable, script, tmp_path, *command(llama, tmp_path, 30), *SAVING)
    print(done.stdout)
    assert "lost contact with another rank" in done.stderr
    runs.assert_same_run(tmp_path / "run", left_alone)


def test_torchrun_restarts_a_job_whose_rank_died_and_it_ends_with_the_same_bits(llama, tmp_path, left_alone):
    torchrun = "--nproc-per-node 2 --max-restarts 1 --master-addr 127.0.0.1 --local-addr 127.0.0.1 --master-port"
    arguments = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *torchrun.split(),
        str(runs.free_port()),
        "-m",
        "treadle",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen([*arguments, *command(llama, tmp_path, 30), *SAVING], env=environment) as agent:
        try:
            wait_for(lambda: lines(tmp_path / "run" / "metrics.jsonl") > 6)
            psutil.Process(agent.pid).children()[-1].kill()
            assert agent.wait(240) == 0
        finally:
            agent.terminate()
    assert len(runs.events(tmp_path / "run", "resume")) == 1
    runs.assert_same_run(tmp_path / "run", left_alone)
