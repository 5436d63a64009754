"""Trains one trial to the end of one round, and scores it. This runs in the trial's own process.

The trial is an ordinary run with its whole schedule. It is only stopped and resumed, and so it keeps its bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from treadle.checkpoint.marker import exported_step
from treadle.errors import Diverged, Stopped, TreadleError
from treadle.files import write_atomically
from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.report import jsonl
from treadle.report.jsonl import JsonObject
from treadle.report.metrics_file import METRICS
from treadle.run.language import train
from treadle.tasks.options import LanguageOptions

_ROUNDS = "rounds"  # This folder, inside a trial's, has the validation metrics from the end of each round.


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    step: int  # how many steps the trial has trained in all
    value: float
    loss: float | None


def train_round(
    options: LanguageOptions,
    callbacks: Sequence[Callback],
    *,
    last_step: int | None,
    metric: str,
    tie_breaker: str | None,
) -> RoundResult:
    """Begin or resume the trial, and train it to `last_step`, or with None to its end.

    Raise `Stopped` if something else stops it before then.
    """
    if last_step is not None:
        callbacks = [*callbacks, RoundEnd(last_step)]
    result = train(options, callbacks=callbacks)
    if result.finished:
        metrics = _logged_metrics(result.folder, step=exported_step(result.folder) or result.step)
    elif last_step is None or result.step < last_step:
        raise Stopped
    else:
        metrics = next(jsonl.read(_round_file(result.folder, last_step)), {})

    if not metrics and not result.finished:
        if result.step == last_step:  # The trial's STOP file has cut its evaluation short.
            raise Stopped
        raise TreadleError(f"It was trained beyond step {last_step} outside the sweep, so it has no score there.")
    if metric not in metrics:
        known = ", ".join(name for name in metrics if name.startswith("eval/"))
        raise TreadleError(f"Its validation does not give {metric}. There are: {known}.")
    if not jsonl.is_number(metrics[metric]):
        raise Diverged(f"Its {metric} is not a finite number.")
    loss = metrics.get(tie_breaker) if tie_breaker else None
    return RoundResult(step=result.step, value=metrics[metric], loss=loss)


class RoundEnd(Callback):
    """Measures the model on the validation data after one step, and stops the run there.

    The metrics are not published, so early stopping and the best checkpoint never see them. They are on the disk before
    the step's checkpoint is, unless that checkpoint lists this callback as one that has yet to see the step.
    """

    _trainer: Trainer  # given to `on_start`, as to every callback

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step

    def on_start(self, trainer: Trainer) -> None:
        self._trainer = trainer
        if trainer.state.step >= self._last_step:
            trainer.stop()

    def after_step(self, state: State, result: StepResult) -> None:
        if state.step != self._last_step:
            return
        trainer = self._trainer
        row = jsonl.encode({"step": state.step, **trainer.validation_metrics()})
        trainer.ranks.run_on_first(lambda: write_atomically(_round_file(trainer.folder, state.step), row.decode()))
        trainer.stop()


def _round_file(folder: Path, step: int) -> Path:
    return folder / _ROUNDS / f"step-{step:08d}.json"


def _logged_metrics(folder: Path, *, step: int) -> JsonObject:
    metrics: JsonObject = {}
    for row in jsonl.read(folder / METRICS):
        if row["step"] == step:
            metrics.update(row)
    return metrics
