"""Defines the callbacks of a trial run: one records a step's batch, weights and gradients, and one kills the run."""

import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from treadle.commands.verify.plain_loop import LOSS_SCALE, gradient_of
from treadle.distributed.mesh import whole
from treadle.distributed.pickling import pickler
from treadle.engine.optim.optimizer import Optimizer
from treadle.engine.output import Totals
from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.model.forward.micro_batcher import ObjectiveBatch
from treadle.model.objective import Objective, TokenBatch


@dataclass(frozen=True)
class ObservedUpdate:
    """What the optimizer of one model was given. The dicts are keyed by the names of its trained weights."""

    weights: dict[str, Tensor]  # before the update
    gradients: dict[str, Tensor]  # summed over the ranks, and not yet clipped
    grad_norm: float  # the norm that the update clips by


@dataclass(frozen=True)
class Observation:
    """One step of a run. The mappings are keyed by the name of a model, such as "policy"."""

    batch: TokenBatch
    objectives: Mapping[str, Objective | None]
    updates: dict[str, ObservedUpdate] = field(default_factory=dict)  # this is empty if the update was skipped

    @classmethod
    def read(cls, folder: Path) -> "Observation":
        """Read and join what the ranks wrote into the folder, since each stage of a pipeline has its own weights."""
        files = sorted(folder.glob("stage-*.pt"))
        stages: list[Observation] = [torch.load(file, weights_only=False, mmap=True) for file in files]
        joined = stages[0]
        for stage in stages[1:]:
            for model_name, update in stage.updates.items():
                joined.updates[model_name].weights.update(update.weights)
                joined.updates[model_name].gradients.update(update.gradients)
        return joined


class Observer(Callback):
    """Runs one step without dropout, which no plain loop could repeat. With a `folder`, it records that step there."""

    def __init__(self, step: int, folder: Path | None) -> None:
        self._step = step
        self._folder = folder
        self._file: Path | None = None  # this is set on the one rank of each pipeline stage that writes
        self._observation: Observation | None = None  # this is set only during the observed step

    def on_start(self, trainer: Trainer) -> None:
        engine = trainer.engine
        if self._folder and engine.mesh.data_rank == 0 and engine.mesh.tp == 0:
            self._file = self._folder / f"stage-{engine.mesh.pp}.pt"
        if engine.dtype == torch.float16 and trainer.state.step == 0:
            # With the usual first loss scale, all of a trial's few updates would overflow and be skipped.
            engine.load_state_dict(engine.state_dict() | {"loss_scale": {"value": LOSS_SCALE, "streak": 0}})
        # No callback hook sees a batch or a gradient, so the two calls that have them are wrapped.
        engine.run = partial(self._run_batch, trainer, engine.run)  # type: ignore[method-assign]
        for model_name, optimizer in engine.optimizers.items():
            optimizer.step = partial(self._update, model_name, optimizer, optimizer.step)  # type: ignore[method-assign]

    def after_step(self, state: State, result: StepResult) -> None:
        if self._observation and self._file:
            torch.save(self._observation, self._file, pickle_module=pickler())
        self._observation = None

    def _run_batch(
        self, trainer: Trainer, run: Callable[..., Totals], batch: ObjectiveBatch, *, forward_only: bool = False
    ) -> Totals:
        """Stand in for `Engine.run`, which is `run`."""
        if forward_only or trainer.state.step + 1 != self._step:
            return run(batch, forward_only=forward_only)
        if self._folder:
            self._observation = Observation(batch=batch.batch, objectives=batch.objectives)
        with trainer.engine.evaluating():
            return run(batch)

    def _update(
        self, model_name: str, optimizer: Optimizer, step: Callable[[float, float], None], lr: float, grad_norm: float
    ) -> None:
        """Stand in for `Optimizer.step`, which is `step`. Every rank must record, since that gathers the shards."""
        if self._observation:
            weights = {key: _copy_to_host(weight) for key, weight in optimizer.parameters.items()}
            gradients = {key: _copy_to_host(gradient_of(weight)) for key, weight in optimizer.parameters.items()}
            self._observation.updates[model_name] = ObservedUpdate(weights, gradients=gradients, grad_norm=grad_norm)
        step(lr, grad_norm)


def _copy_to_host(tensor: Tensor) -> Tensor:
    return whole(tensor.detach()).to("cpu", copy=True)


class Kill(Callback):
    """Sends SIGKILL to its own process after the update of that step, before the step is saved."""

    def __init__(self, step: int) -> None:
        self._step = step

    def after_step(self, state: State, result: StepResult) -> None:
        if state.step == self._step:
            os.kill(os.getpid(), signal.SIGKILL)
