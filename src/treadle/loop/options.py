"""Options of the loop: when to save and evaluate, and when to give up."""

from dataclasses import dataclass
from typing import Literal

from treadle.errors import require


def _check_cadence(options: "SaveOptions | EvalOptions", group: str) -> None:
    for name in ("every_steps", "every_epochs", "every_seconds"):
        require((getattr(options, name) or 0) >= 0, f"--{group}.{name} must be positive, or 0 for never.")


@dataclass
class SaveOptions:
    """Checkpoints. One is saved whenever any cadence is due, and always when the run ends or is stopped."""

    every_steps: int | None = None
    """Save at each multiple of this step."""
    every_epochs: int | None = None
    """Save at each multiple of this epoch."""
    every_seconds: float | None = 900
    """Save when this long has passed since the last save; 0 is never."""
    keep: int = 3
    """How many of the newest checkpoints to keep; 0 keeps all."""
    best: str | None = None
    """Also keep the best checkpoint by this evaluation metric, such as eval/loss."""
    best_mode: Literal["auto", "min", "max"] = "auto"
    """Whether lower or higher is better; auto takes lower for a loss, an error or a perplexity."""
    background: bool = True
    """Write while training goes on, from a copy of the state in host memory."""

    def __post_init__(self) -> None:
        _check_cadence(self, "save")
        require(self.keep >= 0, "--save.keep must be positive, or 0 to keep every checkpoint.")
        require(
            self.best is None or self.best.startswith("eval/"),
            f"--save.best takes an evaluation metric, such as eval/loss, not {self.best!r}.",
        )


@dataclass
class EvalOptions:
    """Validation. It runs whenever any cadence is due, and after the last step."""

    every_steps: int | None = None
    """Evaluate at each multiple of this step."""
    every_epochs: int | None = None
    """Evaluate at each multiple of this epoch."""
    every_seconds: float | None = None
    """Evaluate when this long has passed since the last evaluation."""
    before_training: bool = False
    """Also evaluate at step 0."""
    max_examples: int | None = None
    """Use only the first so many examples of each set."""

    def __post_init__(self) -> None:
        _check_cadence(self, "eval")
        require(self.max_examples is None or self.max_examples > 0, "--eval.max_examples must be at least 1.")


@dataclass
class GuardOptions:
    """Watching for a run that has gone wrong."""

    max_skips: int = 20
    """Stop after this many updates in a row were skipped for a non-finite loss or gradient."""
    spike_deviations: float = 8.0
    """Flag a loss this many standard deviations above the recent ones; 0 is off."""
    stall_seconds: float = 1800
    """Log every thread's stack when a step takes this long; 0 is off."""

    def __post_init__(self) -> None:
        require(self.max_skips >= 1, "--guard.max_skips must be at least 1.")
        require(self.spike_deviations >= 0, "--guard.spike_deviations must be positive, or 0 for off.")
        require(self.stall_seconds >= 0, "--guard.stall_seconds must be positive, or 0 for off.")
