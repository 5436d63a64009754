"""Users' own models, and the guards that every run has."""

import math
import random
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from treadle import EvalOptions, Fit, GuardOptions, InputError, OptimOptions, SaveOptions, TreadleError

import runs


class Noisy(torch.utils.data.Dataset):
    """Draws from all three global generators."""

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"x": torch.full((4,), index / 10) + torch.randn(4) * random.random() * np.random.rand(), "y": index % 2}


def stream():
    yield from (Noisy()[index] for index in random.sample(range(10), 10))


POINTS = [{"x": torch.tensor([n, n % 3, n % 2, 1.0]), "y": n % 2} for n in range(10)]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))


def linear():
    return nn.Linear(4, 2)


def step(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def options(out, **settings):
    return Fit(
        **{"out": out, "batch_size": 4, "steps": 8, "log": runs.QUIET, "device": "cpu", "precision": "float32"}
        | settings
    )


@pytest.mark.parametrize("data", [Noisy, stream])
def test_a_killed_run_resumes_to_the_same_bits_and_evaluation_changes_nothing(tmp_path, data):
    alone = treadle.fit(network, data, step, options(tmp_path / "alone"))
    killed = options(
        tmp_path / "killed", save=SaveOptions(every_steps=1, background=False), eval=EvalOptions(every_steps=1)
    )
    for at in (2, 4, 6):
        assert (
            runs.in_process(
                treadle.fit, network, data, step, killed, valid=data, callbacks=[runs.At(at, signal.SIGKILL)]
            )
            == -9
        )
    resumed = treadle.fit(network, data, step, killed, valid=data)
    again = treadle.fit(network, data, step, killed, valid=data)  # finished, and still gives the trained module
    for state in (resumed.model.state_dict(), again.model.state_dict(), runs.weights(killed.out)):
        torch.testing.assert_close(state, alone.model.state_dict(), rtol=0, atol=0)
    assert runs.column(killed.out, "samples") == [4, 4, 2, 4, 4, 2, 4, 4]


def test_a_failure_between_micro_batches_undoes_batch_norm_and_the_random_state(tmp_path):
    calls = []

    def failing(model, batch):
        calls.append(step(model, batch))
        return calls[-1] if len(calls) != 4 else 1 / 0

    alone = treadle.fit(network, Noisy, step, options(tmp_path / "alone", micro_batch_size=2))
    with pytest.raises(ZeroDivisionError):
        treadle.fit(network, Noisy, failing, options(tmp_path / "run", micro_batch_size=2))
    assert runs.saved_steps(tmp_path / "run") == [1]
    resumed = treadle.fit(network, Noisy, step, options(tmp_path / "run", micro_batch_size=2))
    torch.testing.assert_close(resumed.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


def test_each_epoch_has_every_example_once_in_another_order(tmp_path):
    class Ids(treadle.Callback):
        seen = ()

        def after_step(self, state, result):
            self.seen += tuple(result.ids)

    ids = Ids()
    treadle.fit(linear, POINTS, step, options(tmp_path, steps=None, epochs=2), callbacks=[ids])
    assert sorted(ids.seen[:10]) == sorted(ids.seen[10:]) == list(range(10)) and ids.seen[:10] != ids.seen[10:]


def test_accumulation_equals_one_big_batch_when_lengths_differ(tmp_path):
    torch.manual_seed(0)
    rows = [torch.randn(length, 4) for length in (1, 9, 2, 5)]
    hooks = {"collate": torch.cat, "count": len}
    found = [
        treadle.fit(
            linear,
            rows,
            lambda model, x: model(x).square().mean(),
            options(tmp_path / str(size), micro_batch_size=size),
            **hooks,
        )
        for size in (1, 3, 4)
    ]
    for result in found[:2]:
        assert runs.column(result.folder, "grad_norm") == pytest.approx(
            runs.column(found[2].folder, "grad_norm"), rel=1e-5
        )


@pytest.mark.parametrize("size", [1, 3, 50])
def test_evaluation_counts_each_example_once_whatever_the_batch_size(tmp_path, size):
    def judge(model, batch):
        return {"right": model(batch["x"]).argmax(-1) == batch["y"], "loss": step(model, batch)}

    sets = {"valid": {"all": POINTS, "one": POINTS[:1]}, "test": lambda: iter(POINTS[:7])}
    plain = treadle.fit(
        linear, POINTS, step, options(tmp_path / "plain", batch_size=size, eval=EvalOptions(max_examples=9)), **sets
    )
    hooked = treadle.fit(linear, POINTS, step, options(tmp_path / "hooked", batch_size=size), **sets, eval_step=judge)
    for result, name, count in (
        (plain, "eval/all", 9),
        (plain, "eval/one", 1),
        (plain, "test", 7),
        (hooked, "eval/all", 10),
    ):
        expected = judge(result.model, torch.utils.data.default_collate(POINTS[:count]))
        assert result.metrics[f"{name}/examples"] == count
        assert result.metrics[f"{name}/loss"] == pytest.approx(expected["loss"].item(), rel=1e-5)
    assert hooked.metrics["eval/all/right"] == expected["right"].double().mean()


def test_after_load_sees_the_resumed_weights_and_a_changed_frozen_part_is_refused(tmp_path):
    settings = options(tmp_path, optim=OptimOptions(freeze="bias"))
    seen = []
    stopped = treadle.fit(linear, POINTS, step, replace(settings, stop_after=3))
    with pytest.raises(InputError, match="frozen part"):
        treadle.fit(linear(), POINTS, step, settings)
    with pytest.raises(InputError, match="training data"):
        treadle.fit(linear, POINTS[::-1], step, settings)
    treadle.fit(linear, POINTS, step, settings, after_load=lambda model: seen.append(model.weight.clone()))
    assert len(seen) == 1 and torch.equal(seen[0], stopped.model.weight)


@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", torch.float32), ("auto", torch.float32), ("bfloat16", torch.bfloat16)]
)
def test_the_exported_weights_take_the_type_that_is_asked_for_and_integers_keep_theirs(tmp_path, dtype, expected):
    result = treadle.fit(network, POINTS, step, options(tmp_path, steps=1, export=treadle.ExportOptions(dtype=dtype)))
    exported = runs.weights(tmp_path)
    torch.testing.assert_close(exported["0.weight"], result.model[0].weight.to(expected), rtol=0, atol=0)
    assert exported["1.num_batches_tracked"].dtype == torch.int64


def poisoned(model, batch):
    return step(model, batch) * (math.nan if 9 in batch["x"][:, 0] else 1)


def test_a_non_finite_step_is_skipped_and_counted_holds_the_schedule_and_is_still_saved(tmp_path):
    result = treadle.fit(
        linear,
        POINTS,
        poisoned,
        options(tmp_path, steps=6, shuffle=False, optim=OptimOptions(lr=6.0, schedule="linear")),
    )
    assert [loss is None for loss in runs.column(tmp_path, "loss")] == [False, False, True] * 2
    assert runs.column(tmp_path, "lr") == pytest.approx([6, 5, 4, 4, 3, 2])
    assert result.metrics["skipped"] == 2 and runs.saved_steps(tmp_path) == [6] and result.model.weight.isfinite().all()


def test_too_many_skips_in_a_row_stop_the_run_with_the_sample_ids(tmp_path):
    settings = options(tmp_path, batch_size=2, shuffle=False, guard=GuardOptions(max_skips=2))
    with pytest.raises(
        TreadleError, match=r"2 updates in a row.*step 2 \(sample ids 2, 3\); step 3 \(sample ids 4, 5\)"
    ):
        treadle.fit(linear, POINTS[:2] + POINTS[9:] * 8, poisoned, settings)
    assert runs.saved_steps(tmp_path) == [3]


def test_a_loss_spike_is_flagged(tmp_path):
    data = [torch.tensor(100.0 if n == 15 else 1 + n % 2 / 10) for n in range(20)]
    treadle.fit(
        linear,
        data,
        lambda model, x: x[0] + 0 * model.bias[0],
        options(tmp_path, steps=20, batch_size=1, shuffle=False),
    )
    assert [event["step"] for event in runs.events(tmp_path, "spike")] == [16]


def test_a_stalled_step_dumps_its_stacks(tmp_path):
    class Stall(treadle.Callback):
        reported = threading.Event()

        def on_event(self, event):
            if event.kind == "stall" and "in stuck_here" in event.message:
                self.reported.set()

    def stuck_here(model, batch):
        Stall.reported.wait(2)
        return step(model, batch)

    treadle.fit(
        linear, POINTS, stuck_here, options(tmp_path, guard=GuardOptions(stall_seconds=0.2)), callbacks=[Stall()]
    )
    assert "in stuck_here" in (tmp_path / "run.log").read_text()


def test_running_out_of_memory_retries_with_smaller_micro_batches_which_a_resume_keeps(tmp_path):
    def hungry(model, batch):
        if len(batch["x"]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return step(model, batch)

    alone = treadle.fit(linear, POINTS, step, options(tmp_path / "alone", micro_batch_size=2))
    treadle.fit(linear, POINTS, hungry, options(tmp_path / "run", stop_after=3))
    result = treadle.fit(linear, POINTS, hungry, options(tmp_path / "run"))
    assert len(runs.events(tmp_path / "run", "retry")) == 1 and torch.equal(result.model.weight, alone.model.weight)
    with pytest.raises(TreadleError, match="even with the smallest"):
        treadle.fit(
            linear, POINTS, lambda model, batch: torch.empty(2**60, dtype=torch.uint8), options(tmp_path / "never")
        )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "empty"),
        (iter(POINTS), "only once"),
        (torch.utils.data.DataLoader(POINTS), "not a DataLoader"),
        (stream, "--steps"),
    ],
)
def test_data_that_cannot_work_is_refused(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        treadle.fit(linear, data, step, options(tmp_path / "run", steps=None))
    assert not (tmp_path / "run").exists()
