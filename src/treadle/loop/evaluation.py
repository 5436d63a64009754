"""The callback that evaluates the validation sets during training, and the test sets at the end."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from treadle.engine.engine import Engine
from treadle.engine.randomness import seeded
from treadle.loop.cadence import Cadence, EpochLength
from treadle.loop.callback import Callback, StepResult
from treadle.loop.options import EvalOptions
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.seeds import derive_seed

# Maps each data set's name to the function that measures the model on it. The name is "" if there is only one set.
Evaluators = Mapping[str, Callable[[], Mapping[str, float]]]


def measure(engine: Engine, evaluators: Evaluators, prefix: str, seed: int) -> dict[str, float]:
    """Run every evaluator, and name the results `prefix/set/metric`. Training's random state is left as it was."""
    metrics: dict[str, float] = {}
    for set_name, evaluate in evaluators.items():
        with engine.evaluating(), torch.no_grad(), seeded(derive_seed(seed, "evaluation"), engine.device):
            for metric, value in evaluate().items():
                parts = [part for part in (prefix, set_name, metric) if part]
                metrics["/".join(parts)] = value
    return metrics


class Evaluation(Callback):
    """Evaluates the validation sets and the benchmarks at the intervals of `--eval.*`, and after the last step."""

    _trainer: Trainer  # given to `on_start`, as to every callback

    def __init__(
        self,
        valid: Evaluators,
        test: Evaluators,
        benchmarks: Evaluators,
        options: EvalOptions,
        seed: int,
        epoch_length: EpochLength,
    ) -> None:
        self._valid = valid
        self._test = test
        self._benchmarks = benchmarks
        self._options = options
        self._seed = seed
        self._cadence = Cadence(options, epoch_length=epoch_length)
        self._validated_step: int | None = None  # the step of the last validation

    def on_start(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def begin(self) -> None:
        """Validate the untrained model, if `--eval.before_training` asks for that."""
        state = self._trainer.state
        if state.step == 0 and self._options.before_training:
            self.validate(state)

    def after_step(self, state: State, result: StepResult) -> None:
        if state.finished or self._trainer.ranks.any(self._cadence.due(state)):
            self.validate(state)

    def test(self, state: State) -> None:
        """Evaluate the test sets."""
        self._evaluate({"test": self._test}, state)

    def validate(self, state: State) -> None:
        """Evaluate the validation sets and the benchmarks, unless that has been done at this step."""
        if self._validated_step == state.step:
            return
        self._evaluate({"eval": self._valid, "benchmark": self._benchmarks}, state)
        self._validated_step = state.step
        self._cadence.mark(state)

    def validation_metrics(self) -> dict[str, float]:
        """Evaluate the validation sets, and return their metrics. Nothing is published, and no interval starts anew."""
        with self._trainer.timers("evaluate", includes_inner=True):
            return measure(self._trainer.engine, self._valid, prefix="eval", seed=self._seed)

    def _evaluate(self, evaluators_by_prefix: Mapping[str, Evaluators], state: State) -> None:
        """Run the evaluators, if there are any, and publish all of their metrics as one row."""
        if not any(evaluators_by_prefix.values()):
            return
        row: dict[str, float] = {"step": state.step}
        with self._trainer.timers("evaluate", includes_inner=True):
            for prefix, evaluators in evaluators_by_prefix.items():
                row.update(measure(self._trainer.engine, evaluators, prefix=prefix, seed=self._seed))
        self._trainer.record(row)

    def state_dict(self) -> dict[str, Any]:
        return {"cadence": self._cadence.state_dict(), "step": self._validated_step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._cadence.load_state_dict(state["cadence"])
        self._validated_step = state["step"]
