"""Reads and writes sweep-state.json, which marks a folder as a sweep, and records how each of its trials stands.

This module imports nothing heavy, so `treadle report` can use it.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from treadle.checkpoint.marker import is_run
from treadle.errors import InputError, require
from treadle.files import write_atomically

SWEEP_STATE = "sweep-state.json"
_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Score:
    """The value of the sweep's metric with which a trial ended a round."""

    round: int  # counted from 0
    step: int
    value: float
    loss: float | None = None  # the validation loss, if the sweep breaks ties by that


@dataclass(kw_only=True)
class TrialRecord:
    """How one trial stands. A trial is the run of one of the grid's settings."""

    name: str  # of its folder, inside the sweep's
    settings: dict[str, Any]  # the values of the grid's flags, by their dotted names
    identity: dict[str, str]  # describes its model and its data, which may not change during the sweep
    length: int | None  # the steps of its whole run, if they are known
    steps: int = 0  # how many it has trained
    scores: list[Score] = field(default_factory=list)
    failure: str | None = None  # the reason why it has left the sweep, if that was not its score
    diverged: bool = False  # If true, the failure would only come again, so the trial is not tried again.

    def score_in(self, round_number: int) -> Score | None:
        return next((score for score in self.scores if score.round == round_number), None)

    @property
    def value(self) -> float | None:
        """The trial's latest score, or None if it has failed or has none yet."""
        if self.failure or not self.scores:
            return None
        return self.scores[-1].value


@dataclass(kw_only=True)
class SweepRecord:
    """All that a sweep needs to go on after a stop, apart from its trials' own checkpoints."""

    task: str
    settings: dict[str, Any]  # all flags of the first trial, as `stored_settings` gives them
    halving: bool
    metric: str
    lower_is_better: bool
    tie_breaker: str | None = None  # a loss, which orders the trials that have the same value of `metric`
    shares: list[float]  # for each round, the share of its own run that a trial has trained by the round's end
    trials: list[TrialRecord]
    winner: str | None = None  # the name of the best trial, once the sweep has finished

    @property
    def last_round(self) -> int:
        return len(self.shares) - 1

    def sort_key(self, score: Score) -> tuple[float, float]:
        """Return a key that is lower for a better score."""
        loss = math.inf if score.loss is None else score.loss
        if self.lower_is_better:
            return score.value, loss
        return -score.value, loss

    def ranking(self) -> list[TrialRecord]:
        """Return the trials, best first: by the round that they reached, and then by their score in it."""
        scored = [trial for trial in self.trials if trial.value is not None]
        scored.sort(key=lambda trial: (-trial.scores[-1].round, self.sort_key(trial.scores[-1])))
        return scored + [trial for trial in self.trials if trial.value is None]

    def outcome_of(self, trial: TrialRecord) -> str:
        """Return one word for what has become of a trial."""
        if trial.name == self.winner:
            return "winner"
        if trial.failure:
            return "diverged" if trial.diverged else "failed"
        if trial.score_in(self.last_round):
            return "finished"
        return "stopped" if self.winner else "unfinished"

    @property
    def trained_steps(self) -> int:
        return sum(trial.steps for trial in self.trials)

    @property
    def full_grid_steps(self) -> int | None:
        """The steps that all trials would take if none were stopped, or None if that is unknown."""
        lengths = [trial.length for trial in self.trials if trial.length is not None]
        if len(lengths) < len(self.trials):
            return None
        return sum(lengths)


def is_sweep(path: Path) -> bool:
    try:
        return (path / SWEEP_STATE).is_file()
    except OSError:  # The text may be a name that no file can have.
        return False


def read_sweep(folder: Path) -> SweepRecord:
    """Return the record of the sweep in this folder."""
    file = folder / SWEEP_STATE
    try:
        stored = json.loads(file.read_bytes())
        require(stored.pop("format") == _FORMAT, f"{file} was written by a newer treadle. Upgrade treadle.")
        trials = [_trial_from(trial) for trial in stored.pop("trials")]
        return SweepRecord(**stored, trials=trials)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{file} cannot be read ({error}). Restore it, or start a sweep in another folder.") from None


def _trial_from(stored: dict[str, Any]) -> TrialRecord:
    scores = [Score(**score) for score in stored.pop("scores")]
    return TrialRecord(**stored, scores=scores)


def write_sweep(folder: Path, record: SweepRecord) -> None:
    text = json.dumps({"format": _FORMAT, **asdict(record)}, indent=1)
    write_atomically(folder / SWEEP_STATE, text + "\n")


def winner_if_sweep(path: Path) -> Path:
    """Return the winner's run if `path` is a sweep's folder, and any other path as it is.

    If the user has deleted that run, the sweep stands for its own copy of the result.
    """
    if not is_sweep(path):
        return path
    winner = read_sweep(path).winner
    if winner is None:
        raise InputError(f"The sweep in {path} has no winner yet. Let it finish, or name one of its trials' folders.")
    if is_run(path / winner):
        return path / winner
    if (path / "model").is_dir():
        return path / "model"
    return path / "adapter"
