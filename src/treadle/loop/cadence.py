"""Decides when to evaluate or to save: every N steps, epochs or seconds, whichever comes first."""

import time
from collections.abc import Callable
from typing import TypedDict

from treadle.loop.options import EvalOptions, SaveOptions
from treadle.loop.state import State


class CadenceState(TypedDict):
    """When the work was last done, as a checkpoint stores it."""

    step: int
    epochs: int
    seconds: float  # that have passed since then


class Cadence:
    """The schedule of some periodic work.

    The work stays due until `mark` records it as done, so work that was cut short is done after the resume.
    """

    def __init__(self, options: SaveOptions | EvalOptions, clock: Callable[[], float] = time.monotonic) -> None:
        self._options = options
        self._clock = clock
        self._last_step = 0
        self._last_epochs = 0
        self._last_time = clock()

    def due(self, state: State) -> bool:
        """Return whether any of the intervals has passed since the work was last done."""
        options = self._options
        if _passed_multiple(options.every_steps, before=self._last_step, now=state.step):
            return True
        if _passed_multiple(options.every_epochs, before=self._last_epochs, now=state.epochs):
            return True
        if not options.every_seconds:
            return False
        return self._clock() - self._last_time >= options.every_seconds

    def mark(self, state: State) -> None:
        """Record that the work has just been done."""
        self._last_step = state.step
        self._last_epochs = state.epochs
        self._last_time = self._clock()

    def state_dict(self) -> CadenceState:
        return CadenceState(step=self._last_step, epochs=self._last_epochs, seconds=self._clock() - self._last_time)

    def load_state_dict(self, state: CadenceState) -> None:
        self._last_step = state["step"]
        self._last_epochs = state["epochs"]
        self._last_time = self._clock() - state["seconds"]


def _passed_multiple(interval: int | None, *, before: int, now: int) -> bool:
    """Return whether a count has reached a new multiple of `interval`. An interval of 0 or None means never."""
    if not interval:
        return False
    return now // interval > before // interval
