"""Defines the interface of a rollout backend, which runs dialogues and samples the completions that they ask for."""

from collections.abc import Callable, Sequence
from typing import Protocol

from treadle.inference.requests import Sampling
from treadle.rollout.dialogue import Dialogue


class Wait(Protocol):
    def __call__(self, meanwhile: Callable[[], None]) -> None:
        """Return once all the dialogues are finished. Until then, the first rank calls `meanwhile` now and then."""


class RolloutBackend(Protocol):
    """Runs dialogues to their end. All ranks make the same calls, but only the first rank's dialogues are run."""

    @property
    def lockstep(self) -> bool:
        """Whether the requests that are sampled together never depend on timing."""

    def start(self, dialogues: Sequence[Dialogue], sampling: Sampling) -> Wait:
        """Start the dialogues, which may then run in the background, and return a function that waits for them."""

    def cancel(self) -> None:
        """Give up all the dialogues that were started."""

    def sync_weights(self) -> None:
        """Sample with the policy's current weights from now on."""

    def sleep(self) -> None:
        """Free any memory that is shared with the trainer, which is about to train."""

    def metrics(self) -> dict[str, float]:
        """Return what the backend has measured since the last call."""
