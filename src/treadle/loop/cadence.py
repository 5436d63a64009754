"""Decides when to evaluate or to save: every N steps, epochs or seconds, whichever comes first."""

import math
import time
from collections.abc import Callable
from typing import TypedDict

from treadle.loop.options import EvalOptions, SaveOptions
from treadle.loop.state import State

# This returns the number of steps in the epoch with this index, or None if that is unknown. It may be an estimate.
EpochLength = Callable[[int], int | None]


class CadenceState(TypedDict):
    """When the work was last done, as a checkpoint stores it."""

    step: int
    epochs: float
    seconds: float  # that have passed since then


class Cadence:
    """The schedule of some periodic work.

    The work stays due until `mark` records it as done, so work that was cut short is done after the resume.
    """

    def __init__(
        self,
        options: SaveOptions | EvalOptions,
        clock: Callable[[], float] = time.monotonic,
        *,
        epoch_length: EpochLength = lambda epoch: None,
    ) -> None:
        self._options = options
        self._clock = clock
        self._epoch_length = epoch_length
        self._last_step = 0
        self._last_epochs = 0.0
        self._last_time = clock()

    def due(self, state: State) -> bool:
        """Return whether any of the intervals has passed since the work was last done."""
        options = self._options
        if _passed_multiple(options.every_steps, before=self._last_step, now=state.step):
            return True
        if _passed_multiple(options.every_epochs, before=self._last_epochs, now=self._epochs_done(state)):
            return True
        if not options.every_seconds:
            return False
        return self._clock() - self._last_time >= options.every_seconds

    def mark(self, state: State) -> None:
        """Record that the work has just been done."""
        self._last_step = state.step
        self._last_epochs = self._epochs_done(state)
        self._last_time = self._clock()

    def _epochs_done(self, state: State) -> float:
        """Return the whole epochs that are done, plus the share of the current one if the interval needs that."""
        if not splits_epochs(self._options):
            return state.epochs
        length = self._epoch_length(state.epochs)
        if length is None:
            return state.epochs
        # An epoch may outlast its estimate, and only the data says when it has ended.
        steps = min(state.step - state.epoch_start, length - 1)
        return state.epochs + steps / length

    def state_dict(self) -> CadenceState:
        return CadenceState(step=self._last_step, epochs=self._last_epochs, seconds=self._clock() - self._last_time)

    def load_state_dict(self, state: CadenceState) -> None:
        self._last_step = state["step"]
        self._last_epochs = state["epochs"]
        self._last_time = self._clock() - state["seconds"]


def splits_epochs(options: SaveOptions | EvalOptions) -> bool:
    """Return whether `every_epochs` is not a whole number, so that the work can be due inside an epoch."""
    return (options.every_epochs or 0) % 1 != 0


def _passed_multiple(interval: float | None, *, before: float, now: float) -> bool:
    """Return whether a count has reached a new multiple of `interval`. An interval of 0 or None means never."""
    if not interval:
        return False
    return _multiples_in(now, interval) > _multiples_in(before, interval)


def _multiples_in(count: float, interval: float) -> int:
    return math.floor(round(count / interval, 9))  # In floating point, 0.3 / 0.1 is less than 3.
