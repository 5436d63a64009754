"""The callback that notices a run going wrong: skipped updates, missing rewards, loss spikes and stalled steps."""

import math
import statistics
import sys
import threading
import traceback
from typing import Any

from treadle.errors import Diverged, TreadleError
from treadle.loop.callback import Callback, Outcome, StepResult
from treadle.loop.options import GuardOptions
from treadle.loop.state import State
from treadle.loop.trainer import Trainer

# A spike is judged against at least, and at most, this many recent losses.
_MIN_LOSSES = 10
_MAX_LOSSES = 50
_IDS_SHOWN = 32
# An RL run fails once this many prompts in a row have had no reward for any of their rollouts.
_MAX_UNREWARDED_PROMPTS = 64


class Guard(Callback):
    """Reports skipped updates, loss spikes and stalls as events, and fails a run that has stopped learning."""

    _trainer: Trainer  # given to `on_start`, as to every callback

    def __init__(self, options: GuardOptions) -> None:
        self._options = options
        self._skips: list[str] = []  # describes each of the latest consecutive skipped updates
        self._losses: list[float] = []
        self._unrewarded_steps = 0  # how many of the latest steps in a row had no reward at all
        self._unrewarded_prompts = 0  # the prompts of those steps
        self._watchdog: threading.Timer | None = None

    def on_start(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._restart_watchdog()

    def after_step(self, state: State, result: StepResult) -> None:
        self._restart_watchdog()
        where = _describe_step(state.step, result.ids)
        if result.skipped:
            self._count_skip(where)
            return
        self._skips = []
        loss = result.metrics["loss"]
        if "reward" in result.metrics:
            self._require_rewards(state, result)
        else:  # An RL loss is zero on average by construction, so a spike in it says nothing.
            self._warn_of_spike(loss, where)
        self._losses = [*self._losses, loss][-_MAX_LOSSES:]

    def _count_skip(self, where: str) -> None:
        """Report a skipped update, and fail on every rank once there are `--guard.max_skips` in a row."""
        self._trainer.event("skip", f"Skipped the update at {where}: the loss or the gradient is not finite.")
        self._skips = [*self._skips, where]
        if len(self._skips) >= self._options.max_skips:
            skips = self._skips
            self._skips = []
            self._trainer.ranks.run_on_first(lambda: _give_up(skips))

    def _require_rewards(self, state: State, result: StepResult) -> None:
        """Fail on every rank if no rollout has had a reward for many prompts, or in the whole run."""
        if not math.isnan(result.metrics["reward"]):
            self._unrewarded_steps = 0
            self._unrewarded_prompts = 0
            return
        self._unrewarded_steps += 1
        self._unrewarded_prompts += max(
            len(result.ids), 1
        )  # Dynamic sampling may have dropped all of a step's prompts.
        is_whole_run = state.finished and self._unrewarded_steps == state.step
        if is_whole_run or self._unrewarded_prompts >= _MAX_UNREWARDED_PROMPTS:
            first_step = state.step - self._unrewarded_steps + 1
            self._trainer.ranks.run_on_first(lambda: _give_up_without_rewards(first_step))

    def _warn_of_spike(self, loss: float, where: str) -> None:
        """Report the loss if it is more than `--guard.spike_deviations` standard deviations above its recent mean."""
        if len(self._losses) < _MIN_LOSSES or not self._options.spike_deviations:
            return
        mean = statistics.fmean(self._losses)
        deviation = max(statistics.pstdev(self._losses), 0.01 * abs(mean))
        if loss > mean + self._options.spike_deviations * deviation:
            self._trainer.event("spike", f"Loss spike at {where}: {loss:.4g} against a recent {mean:.4g}.")

    def on_end(self, state: State, outcome: Outcome) -> None:
        self._cancel_watchdog()

    def _cancel_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()

    def _restart_watchdog(self) -> None:
        self._cancel_watchdog()
        if self._options.stall_seconds:
            self._watchdog = threading.Timer(self._options.stall_seconds, self._report_stall)
            self._watchdog.daemon = True
            self._watchdog.start()

    def _report_stall(self) -> None:
        """Report the stack of every other thread. This runs on the watchdog's thread."""
        frames = sys._current_frames()
        stacks = []
        for thread in threading.enumerate():
            if thread.ident in frames and thread is not threading.current_thread():
                stack = "".join(traceback.format_stack(frames[thread.ident]))
                stacks.append(f"Thread {thread.name}:\n{stack}")
        self._trainer.event("stall", f"No step has ended for {self._options.stall_seconds:g} s.\n{''.join(stacks)}")

    def state_dict(self) -> dict[str, Any]:
        return {"skips": self._skips, "losses": self._losses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips = state["skips"]
        self._losses = state["losses"]


def _describe_step(step: int, sample_ids: list[int]) -> str:
    """Return the words by which a message names a step, such as "step 7 (sample ids 3, 12)"."""
    shown = ", ".join(map(str, sample_ids[:_IDS_SHOWN]))
    if len(sample_ids) > _IDS_SHOWN:
        shown += ", ..."
    return f"step {step} (sample ids {shown})"


def _give_up(skips: list[str]) -> None:
    raise Diverged(
        f"{len(skips)} updates in a row had a non-finite loss or gradient, the last at "
        f"{'; '.join(skips[-3:])}. Check those samples, lower --optim.lr, or try --precision float32."
    )


def _give_up_without_rewards(first_step: int) -> None:
    raise TreadleError(
        f"No rollout has had a reward since step {first_step} began, so the run learns nothing. Every reward was None. "
        "Check that the rows have answers which --reward can read, and that your own code returns a number."
    )
