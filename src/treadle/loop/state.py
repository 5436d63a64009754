"""Defines what the training loop works with: a source of global batches, and the run's counters."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol


@dataclass
class Batch:
    """One global batch. The loop reads the counts; only the task's split and forward step read `data`."""

    data: Any
    ids: Sequence[int]  # the ids of its examples, for error messages
    epochs: int  # how many whole epochs are done once this batch has been trained on
    tokens: int = 0  # the count of real tokens, before shared prefixes are merged
    metrics: dict[str, float] = field(default_factory=dict)  # what the source measured, such as the reward


class Source(Protocol):
    """Gives the loop its global batches. Each follows from the seed and a saved cursor, so a resume repeats it."""

    def next(self) -> Batch:
        """Return the next global batch, and move the cursor past it."""

    def state_dict(self) -> dict[str, Any]:
        """Return the cursor. It is taken at every step, so it must be cheap, and later batches must not alter it."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back, or forward, to a cursor that `state_dict` returned."""


@dataclass
class State:
    """A run's length, and its counters so far."""

    max_steps: int | None = None  # None where only the epochs are known
    max_epochs: int | None = None
    step: int = 0  # global batches done
    updates: int = 0
    skipped: int = 0  # updates skipped for a non-finite loss or gradient
    samples: int = 0
    tokens: int = 0
    epochs: int = 0
    finished_early: str = ""  # the reason, once early stopping or a callback has called `Trainer.finish`
    epoch_start: int = 0  # the steps that were done when the current epoch began

    @property
    def finished(self) -> bool:
        """Whether the run has taken its last step. It cannot finish early before it has taken one."""
        if self.finished_early and self.step:
            return True
        if self.max_steps is not None:
            return self.step >= self.max_steps
        return self.max_epochs is not None and self.epochs >= self.max_epochs

    def advance(self, batch: Batch, *, skipped: bool) -> None:
        """Count one step on this batch. `skipped` says whether its update was skipped."""
        self.step += 1
        if skipped:
            self.skipped += 1
        else:
            self.updates += 1
        self.samples += len(batch.ids)
        self.tokens += batch.tokens
        if batch.epochs != self.epochs:
            self.epoch_start = self.step
        self.epochs = batch.epochs

    def state_dict(self) -> dict[str, int]:
        """Return only the counters, since a resume takes the run's length from its own options."""
        return {name: value for name, value in vars(self).items() if not name.startswith(("max_", "finished_"))}

    def load_state_dict(self, state: dict[str, int]) -> None:
        vars(self).update(state)
