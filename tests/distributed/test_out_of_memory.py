"""One rank runs out of memory in the middle of a pass, while the others wait for it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle
from treadle import SFT, TreadleError
from treadle.distributed.ranks import Ranks
from treadle.errors import RankOutOfMemory
from treadle.run.out_of_memory import OutOfMemoryMarks

import ranks
import runs

PLAIN = {"name": "sgd", "lr": 0.1, "schedule": "constant"}


class ShortOfMemory(treadle.Callback):
    """From some step on, the last rank's last layer has room for only so many tokens."""

    def __init__(self, tokens, from_step=0):
        self.tokens, self.from_step = tokens, from_step

    def on_start(self, trainer):
        def allocate(layer, inputs):
            if trainer.state.step >= self.from_step and inputs[0].shape[1] > self.tokens:
                raise torch.OutOfMemoryError("CUDA out of memory")

        if trainer.rank == trainer.devices - 1:
            trainer.engine.models["policy"].model.model.layers[-1].mlp.register_forward_pre_hook(allocate)


def on_two_ranks(llama, out, layout="dp", **settings):
    settings = {"steps": 4, "batch_size": 8, "micro_batch_tokens": 160, "optim": PLAIN} | settings
    return ranks.with_layout(runs.options(SFT, llama, out, **settings), out, **{layout: 2})


@pytest.mark.parametrize("layout", ["dp", *(pytest.param(k, marks=pytest.mark.wide) for k in ("tp", "pp", "replicas"))])
def test_the_run_goes_on_with_smaller_micro_batches_and_the_same_result(llama, tmp_path, monkeypatch, layout):
    monkeypatch.chdir(tmp_path)
    options = on_two_ranks(llama, None, layout)
    result = treadle.train(options, callbacks=[ShortOfMemory(80, from_step=2)])
    assert result.finished and len(list((tmp_path / "runs").iterdir())) == 1
    assert [(event["step"], "80 tokens" in event["message"]) for event in runs.events(result.folder, "retry")] == [
        (2, True)
    ]
    treadle.train(ranks.with_layout(options, tmp_path / "alone"))
    torch.testing.assert_close(runs.weights(result.folder), runs.weights(tmp_path / "alone"), atol=1e-5, rtol=0)
    assert runs.column(result.folder, "step") == [1, 2, 3, 4]


def test_the_bits_do_not_depend_on_the_checkpoint_that_the_ranks_start_again_from(llama, tmp_path):
    for name, every in (("early", 1), ("none", 0)):
        options = on_two_ranks(llama, tmp_path / name, save={"every_steps": every, "background": False})
        treadle.train(options, callbacks=[ShortOfMemory(80, from_step=2)])
    runs.assert_same_run(tmp_path / "early", tmp_path / "none")


def test_the_run_ends_with_a_clear_error_where_even_the_smallest_micro_batch_is_too_large(llama, tmp_path):
    with pytest.raises(TreadleError, match="Out of memory even with the smallest micro-batches"):
        treadle.train(on_two_ranks(llama, tmp_path / "run", micro_batch_tokens=16), callbacks=[ShortOfMemory(0)])


def test_ranks_that_another_launcher_started_go_on_once_it_starts_them_again(llama, tmp_path):
    def work():
        treadle.train(options, callbacks=[ShortOfMemory(80)])

    options = on_two_ranks(llama, tmp_path / "run", steps=1)
    with pytest.raises(RankOutOfMemory, match="The same command continues the run with micro-batches of 80 tokens"):
        ranks.together(2, work)
    ranks.together(2, work)
    assert runs.saved_steps(options.out) == [1]


def test_a_users_own_model_survives_it_too(tmp_path):
    def forward_step(model, batch):
        if len(batch[0]) > 2 and torch.distributed.is_initialized() and torch.distributed.get_rank():
            raise torch.OutOfMemoryError("CUDA out of memory")
        return F.mse_loss(model(batch[0]), batch[1])

    data = [(torch.full((3,), number / 8), torch.ones(1)) for number in range(8)]
    options = treadle.Fit(out=tmp_path / "alone", steps=2, micro_batch_size=4, device="cpu", log=runs.QUIET)
    alone = treadle.fit(lambda: nn.Linear(3, 1), data, forward_step, options)
    options = replace(options, out=tmp_path / "two", parallel=treadle.ParallelOptions(dp=2))
    two = treadle.fit(lambda: nn.Linear(3, 1), data, forward_step, options)
    assert runs.events(two.folder, "retry")
    torch.testing.assert_close(two.model.state_dict(), alone.model.state_dict())


def test_a_size_that_fell_inside_the_marked_step_is_undercut_at_its_start(tmp_path):
    """Otherwise each start would run out of memory in the same way, for ever."""

    def shrink():
        sizes.append(sizes[-1] // 2)
        return f"{sizes[-1]} tokens"

    state = SimpleNamespace(step=0)
    trainer = SimpleNamespace(folder=tmp_path, rank=0, state=state, ranks=Ranks(), event=lambda *event: None)
    marks, sizes = OutOfMemoryMarks(lambda: sizes[-1], shrink), [16384]
    marks.on_start(trainer)
    sizes.append(6000)
    with pytest.raises(RankOutOfMemory):
        marks.mark_and_raise()
    sizes[:] = [16384]
    marks.on_start(trainer)
    assert sizes[-1] == 4096
