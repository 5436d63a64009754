"""Compiled code that a run has given up stays given up after a resume, since the two forms round differently."""

from typing import Any

from treadle.loop.callback import Callback, StepResult
from treadle.loop.state import State
from treadle.model.forward.micro_batcher import MicroBatcher

_KEY = "given_up"  # in a checkpoint's pinned values


class GivenUpCode(Callback):
    """After each step, makes the ranks agree on the compiled code that is given up, so that a checkpoint can store it.

    That code is tried again if the run is resumed on other hardware, or with another value of `--compile`.
    """

    def __init__(self, batcher: MicroBatcher, pinned: dict[str, Any], hardware: str, compile: bool | None) -> None:
        self._batcher = batcher
        self._conditions = [hardware, compile]
        conditions, failures = pinned.get(_KEY, (None, {}))
        if conditions == self._conditions:
            batcher.give_up(failures)

    def after_step(self, state: State, result: StepResult) -> None:
        self._batcher.share_fallbacks()

    def pin(self) -> dict[str, Any]:
        """Return the entry that a checkpoint stores among its pinned values."""
        return {_KEY: [self._conditions, self._batcher.given_up]}
