"""Tracks the best validation so far, for `--save.best`, `--export.best`, early stopping and the run's summary."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from treadle.errors import require

_LOWER_IS_BETTER = ("loss", "error", "perplexity")  # in the mode "auto", for a metric with one of these in its name


@dataclass
class Best:
    """The best value so far of one metric: the one `asked` for, or else the first validation set's loss or reward."""

    asked: str | None = None  # the metric that `--save.best` names
    mode: str = "auto"  # the value of `--save.best_mode`
    exported: bool = False  # whether the run's result is the best checkpoint, and not the last
    patience: int | None = None  # the value of `--eval.patience`
    preferred: str | None = None  # a metric such as "f1", which the task follows by default in place of its loss
    metric: str | None = None  # the metric that is followed, once an evaluation has decided it
    step: int | None = None
    value: float | None = None
    left_out: float = 0.0  # in RL, the share of that evaluation's rollouts that had no reward
    evaluations_since: int = 0  # how many evaluations there have been since the best one

    @property
    def kept(self) -> bool:
        """Whether a checkpoint of the best step is saved and kept. Otherwise the step is only reported."""
        return self.exported or self.asked is not None

    @property
    def out_of_patience(self) -> bool:
        """Whether so many evaluations have brought no improvement that the run should stop early."""
        return self.patience is not None and self.evaluations_since >= self.patience

    def add(self, step: int, evaluated: Mapping[str, float | None]) -> bool:
        """Take in one step's validation metrics, and return whether they are the best so far."""
        metric = self.asked or self.metric or default_metric(evaluated, preferred=self.preferred)
        self.metric = metric
        if metric is None or metric not in evaluated:
            # A callback may record metrics of its own at any step, and those need not include the one that is followed.
            from_a_callback = metric is not None and not self.asked
            metric_is_needed = self.kept or self.patience
            require(
                from_a_callback or not metric_is_needed,
                f"--save.best: no evaluation gives {metric or 'eval/loss'}. There are: {', '.join(evaluated)}.",
            )
            return False
        value = evaluated[metric]
        if value is None or not math.isfinite(value) or not self._improves(metric, float(value)):
            self.evaluations_since += 1
            return False
        self.step = step
        self.value = float(value)
        self.left_out = _share_left_out(metric, evaluated)
        self.evaluations_since = 0
        return True

    def forget(self) -> None:
        """Drop the best value so far, so that the next evaluation becomes the best."""
        self.step = None
        self.value = None
        self.evaluations_since = 0

    def _improves(self, metric: str, value: float) -> bool:
        if self.value is None:
            return True
        if lower_is_better(metric, mode=self.mode):
            return value < self.value
        return value > self.value


def lower_is_better(metric: str, *, mode: str) -> bool:
    """Return whether the best value of this metric is its lowest. `mode` is the value of `--save.best_mode`."""
    if mode != "auto":
        return mode == "min"
    if metric.endswith("/reward"):
        return False
    return any(word in metric for word in _LOWER_IS_BETTER)


def _share_left_out(metric: str, evaluated: Mapping[str, float | None]) -> float:
    """Return the metric `left_out` of the validation set that `metric` belongs to, or 0 if there is none."""
    prefix = metric
    while "/" in prefix:
        prefix = prefix.rpartition("/")[0]
        share = evaluated.get(f"{prefix}/left_out")
        if share is not None:
            return share
    return 0.0


def default_metric(evaluated: Iterable[str], *, preferred: str | None = None) -> str | None:
    """Return the first loss or reward among those with the fewest parts to their name, such as eval/loss.

    A task's `preferred` metric takes their place.
    """
    endings = (f"/{preferred}",) if preferred else ("/loss", "/reward")
    candidates = [name for name in evaluated if name.endswith(endings)]
    return min(candidates, key=lambda name: name.count("/"), default=None)
