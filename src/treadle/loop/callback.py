"""The hooks through which everything but the update itself joins the loop."""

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
    """What one step did."""

    metrics: dict[str, Any]  # becomes the step's row of metrics.jsonl; a callback may add to it
    skipped: bool  # the loss or gradient was not finite, and the weights did not move
    ids: list[int]  # of the batch's examples


@dataclass(frozen=True)
class Event:
    """Something that happened to the run, such as a resume, a save, a skipped update or a loss spike."""

    kind: str
    step: int
    message: str


class Callback:
    """Override what you need. What `state_dict` returns is saved in every checkpoint.

    State may hold tensors, NumPy arrays, numbers, strings, bytes and None, nested in dicts, lists and tuples.
    """

    def on_start(self, trainer: Trainer) -> None:
        """Before this start's first step, and after any saved state has been loaded."""

    def after_step(self, state: State, result: StepResult) -> None:
        """After each update, skipped ones too."""

    def before_episode(self, episode: int) -> None:
        """In RL, before an episode generates. An episode that was interrupted begins again."""

    def after_episode(self, episode: int, groups: Sequence[Sequence[Any]]) -> None:
        """In RL, with each prompt's scored rollouts, before they are trained on."""

    def on_row(self, row: dict[str, Any]) -> None:
        """For each row of metrics: a step's or an evaluation's."""

    def on_event(self, event: Event) -> None:
        """For each event."""

    def on_end(self, state: State, outcome: Outcome) -> None:
        """Last of all, however this start ended."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
