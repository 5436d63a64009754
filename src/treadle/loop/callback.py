"""Callbacks: the hooks by which logging, evaluation, checkpoints and users' code join the training loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from treadle.loop.state import State

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer

Outcome = Literal["finished", "stopped", "failed"]


@dataclass
class StepResult:
    """What one training step did, as `Callback.after_step` receives it."""

    metrics: dict[str, Any]  # becomes the step's row of metrics.jsonl; a callback may add to it
    skipped: bool  # whether the loss or the gradient was not finite, so that the weights did not move
    ids: list[int]  # the ids of the batch's examples


@dataclass(frozen=True)
class Event:
    """Something that happened to the run, such as a resume, a save, a skipped update or a loss spike."""

    kind: str
    step: int
    message: str
    name: str = ""  # names a health warning or a fallback, each of which a run reports only once


class Callback:
    """Subclass this and override the hooks that you need. What `state_dict` returns is saved in every checkpoint.

    State may hold tensors, NumPy arrays, numbers, strings, bytes and None, nested in dicts, lists and tuples.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Called before the first step, and again on each resume, after the saved state has been loaded."""

    def after_step(self, state: State, result: StepResult) -> None:
        """Called after each optimizer step, including one that was skipped."""

    def before_episode(self, episode: int) -> None:
        """Called in RL before an episode generates its rollouts. An episode that was interrupted begins again."""

    def after_episode(self, episode: int, groups: Sequence[Sequence[Any]]) -> None:
        """Called in RL with each prompt's group of rollouts and their rewards, before they are trained on."""

    def on_row(self, row: dict[str, Any]) -> None:
        """Called with each row of metrics, from a training step or an evaluation."""

    def on_event(self, event: Event) -> None:
        """Called with each event, as it is written to events.jsonl."""

    def on_end(self, state: State, outcome: Outcome) -> None:
        """Called last, whether the run finished, was stopped or failed."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state that a checkpoint saves for this callback."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, when a run resumes."""
