"""The training loop that every task and `fit` share. `Trainer._step` is one step, and `Trainer.run` a whole run."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from treadle import notices
from treadle.checkpoint.encoding import encode
from treadle.engine.engine import Engine
from treadle.engine.randomness import Generators, seeded
from treadle.errors import Stopped
from treadle.loop.callback import Callback, Event, Outcome, StepResult
from treadle.loop.saving import Saving
from treadle.loop.state import Source, State
from treadle.loop.stop import StopRequest
from treadle.seeds import derive_seed

logger = logging.getLogger(__name__)

USER = "user/"  # begins the name of each callback that is not ours
_WARNINGS = {"skip", "spike", "stall", "retry", "damaged_checkpoint", "warning"}


class Recording(Callback):
    """Publishes each step's row of metrics, once the callbacks before it have added theirs."""

    def on_start(self, trainer: "Trainer") -> None:
        self._trainer = trainer

    def after_step(self, state: State, result: StepResult) -> None:
        self._trainer.record(result.metrics)


class Trainer:
    """The training loop.

    Callbacks may use its `engine`, `state`, `timers`, `folder`, `rank`, `record`, `event`, `stop` and `finish`.
    """

    def __init__(
        self,
        engine: Engine,
        source: Source,
        state: State,
        callbacks: Mapping[str, Callback],
        saving: Saving,
        folder: Path,
        stop_request: StopRequest,
        stop_after: int | None = None,
    ) -> None:
        self.engine, self.state, self.timers, self.folder = engine, state, engine.timers, folder
        self.ranks = engine.mesh.ranks
        self.rank, self.devices = self.ranks.rank, self.ranks.size
        self._source, self._saving, self._stop_request, self._stop_after = source, saving, stop_request, stop_after
        self.best = saving.best
        self._callbacks = {**callbacks, "saving": saving}
        self._started: dict[str, Callback] = {}
        self._thread = threading.current_thread()
        self._generators = Generators(engine.device)
        self._consistent = False  # whether the state is that of a step boundary, and so may be saved
        self._rewind: Callable[[], None] = lambda: None  # undoes the step or the evaluation that is under way
        # The callbacks that have yet to see the last step. A checkpoint keeps them, so that none misses it.
        self._pending: list[str] = []
        self._result: StepResult | None = None

    def run(self, opening: Sequence[tuple[str, str]], begin: Callable[[], None], finish: Callable[[], None]) -> Outcome:
        """Train until the run finishes or is stopped. `opening` events and `begin` come first, and `finish` last."""
        outcome: Outcome = "failed"
        with self._stop_request.listening(), ExitStack() as ending:
            try:
                for name, callback in self._callbacks.items():
                    ending.callback(lambda callback=callback: callback.on_end(self.state, outcome))  # type: ignore[misc]
                    self._started[name] = callback
                    with self._own_randomness(name):
                        callback.on_start(self)
                for kind, message in opening:
                    self.event(kind, message)
                encode(self.state_dict(), {})  # state that cannot be saved is better refused now than hours on
                begin()
                self._agree()
                self._consistent = True
                self._after_step()  # for the callbacks that a stop cut off from the checkpoint's step
                while not self.ending:
                    self._step()
                    self._after_step()
                self._saving.save()
                if not self.state.finished:
                    raise Stopped
                finish()
            except Stopped:
                self._save_and_stop()
                outcome = "stopped"
            except Exception as error:
                self.event("error", f"{type(error).__name__}: {error}")
                if self.ranks.all_raised(error):
                    self._save_if_consistent(failing=True)
                raise
            else:
                self._record_notices()
                self.event("finish", self._finish_message())
                outcome = "finished"
            finally:
                self._record_notices()
        return outcome

    def _save_and_stop(self) -> None:
        signals = self.ranks.gather(self._stop_request.signal)
        self._stop_request.signal = next(filter(None, signals), None)
        self._save_if_consistent()
        reason = f" by {self._stop_request.reason}" if self._stop_request.reason else ""
        self.event("stop", f"Stopped{reason} after step {self.state.step}. The same --out continues the run.")

    @property
    def stop_signal(self) -> signal.Signals | None:
        """The signal that has asked this rank to stop, if any."""
        return self._stop_request.signal

    def stop_while_stuck(self, number: signal.Signals) -> None:
        """Save and stop as that signal does. The watchdog calls this while the loop's thread is stuck in a reward."""
        self._stop_request.signal = number
        self._rewind()
        self._save_and_stop()
        for callback in reversed(self._started.values()):
            callback.on_end(self.state, "stopped")

    def _step(self) -> None:
        started = time.perf_counter()
        with self._undone_on_failure():
            with self.timers("data"):
                batch = self._source.next()
            totals = self.engine.run(batch.data)  # forward and backward, over all micro-batches
        self._consistent = False
        update = self.engine.step()  # clips the gradients, and steps the optimizer
        self.state.advance(batch, skipped=update.skipped)
        metrics = {"step": self.state.step, "loss": totals.loss, **update.metrics(), "epoch": self.state.epochs}
        metrics |= {"samples": len(batch.ids), "tokens": batch.tokens, "computed_tokens": 0}
        metrics |= {} if totals.aux_loss is None else {"aux_loss": totals.aux_loss}
        metrics |= {"skipped": self.state.skipped, **batch.metrics, **totals.metrics}
        metrics["step_seconds"] = time.perf_counter() - started
        self._result, self._pending = StepResult(metrics, update.skipped, list(batch.ids)), list(self._callbacks)
        self._consistent = True

    def _after_step(self) -> None:
        while self._pending and self._result is not None:
            if self._pending[0] == "evaluation":  # it must know whether this is the last step
                self._agree()
                self._rewind = partial(self._generators.load_state_dict, self._generators.state_dict())
            callback = self._callbacks.get(self._pending[0])
            if callback is not None:
                callback.after_step(self.state, self._result)
            self._pending.pop(0)

    def _agree(self) -> None:
        """Share what only some ranks may know: a call of `finish`, and notices. It is a collective call."""
        if self.ranks.any(bool(self.state.finished_early or notices.unrecorded())):
            self.state.finished_early = next(filter(None, self.ranks.gather(self.state.finished_early)), "")
            for notice in chain.from_iterable(self.ranks.gather(notices.unrecorded())):
                notices.give(notice)
            self._record_notices()

    def _record_notices(self) -> None:
        for notice in notices.take_unrecorded():
            self._publish(Event(notice.kind, self.state.step, notice.message, notice.name))

    def _finish_message(self) -> str:
        early = f", early, since {self.state.finished_early}" if self.state.finished_early else ""
        warnings = ", ".join(notice.name for notice in notices.given() if notice.kind == "warning")
        warned = f" It has warnings: {warnings}." if warnings else ""
        return f"Finished at step {self.state.step}{early}.{warned} The result is in {self.folder}."

    @contextmanager
    def _undone_on_failure(self) -> Iterator[None]:
        """If a step fails before its update, rewind the data and the random state, so that the run can be saved."""
        source, generators = self._source.state_dict(), self._generators.state_dict()

        def rewind() -> None:
            self._consistent = False
            self.engine.zero_grad()
            self._source.load_state_dict(source)
            self._generators.load_state_dict(generators)
            self._consistent = True

        self._rewind = rewind
        try:
            yield
        except (Exception, Stopped):
            rewind()
            raise

    def _save_if_consistent(self, *, failing: bool = False) -> None:
        try:
            if self._consistent:
                self._saving.save()
        except Exception as error:
            if not failing:
                raise
            logger.warning("The last state could not be saved. %s", error)  # the first error is the one to raise

    @property
    def ending(self) -> bool:
        """Whether the loop ends after this step. It is a collective call: every rank must read it."""
        self._agree()
        stop_due = self._stop_after is not None and self.state.step >= self._stop_after
        return self.state.finished or self.ranks.any(stop_due or self._stop_request.reason is not None)

    def stop(self) -> None:
        """Save and stop after this step, as `--stop_after` does."""
        self._stop_after = self.state.step

    def finish(self, reason: str = "") -> None:
        """End the run after this step as if it were the last: validate, save, test and export. One rank may call it."""
        if not self.state.finished:
            self.state.finished_early = str(reason) or "a callback asked for it"

    def record(self, row: dict[str, Any]) -> None:
        """Publish a row of metrics. It must have a `step`."""
        # Users' callbacks first: if one fails, the row is not yet in any file, and is published after the resume.
        for name in sorted(self._callbacks, key=lambda name: not name.startswith(USER)):
            with self._own_randomness(name):
                self._callbacks[name].on_row(row)

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        """Log a message, and keep it among the run's events."""
        if kind == "stall" and self.rank:  # only the first rank logs, but it may be any other that is stuck
            logger.error("Rank %d: %s", self.rank, message)
        elif kind != "error":  # the exception itself is on its way to the user
            logger.log(logging.WARNING if kind in _WARNINGS else logging.INFO, "%s", message)
        self._publish(Event(kind, self.state.step if step is None else step, message))

    def _publish(self, event: Event) -> None:
        for name, callback in self._started.items():
            with self._own_randomness(name):
                callback.on_event(event)

    def _own_randomness(self, name: str) -> AbstractContextManager[None]:
        """Give a user's hook its own random state, since resumes and timers change how often it is called."""
        if name.startswith(USER) and threading.current_thread() is self._thread:
            return seeded(derive_seed(name, self.state.step), self.engine.device)
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's shards and random state. The first rank adds everything that the ranks share."""
        mesh = self.engine.mesh
        random = {} if mesh.tp else {mesh.stream: self._generators.state_dict()}
        own = {"engine": self.engine.state_dict(), "random": random}
        if self.rank:
            return own
        pending = [] if self._pending == ["saving"] else self._pending
        return {
            **own,
            "counters": self.state.state_dict(),
            "source": self._source.state_dict(),
            "timers": self.timers.state_dict(),
            "callbacks": {name: callback.state_dict() for name, callback in self._callbacks.items()},
            "owed": {"callbacks": pending, "result": asdict(self._result)} if pending and self._result else None,
        }

    def room_for(self, outline: dict[str, Any]) -> dict[str, Any]:
        """Given a checkpoint's state as meta tensors, return this rank's part with tensors to load it into."""
        random = {name: state for name, state in outline["random"].items() if name == self.engine.mesh.stream}
        return {**outline, "engine": self.engine.room_for(outline["engine"]), "random": random}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state.load_state_dict(state["counters"])
        self.engine.load_state_dict(state["engine"])
        self._source.load_state_dict(state["source"])
        self.timers.load_state_dict(state["timers"])
        for name, callback in self._callbacks.items():
            if name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])
        if state["owed"]:
            self._pending, self._result = state["owed"]["callbacks"], StepResult(**state["owed"]["result"])
        if self.engine.mesh.stream in state["random"]:  # a rank that is new to the run keeps its fresh seed
            self._generators.load_state_dict(state["random"][self.engine.mesh.stream])
