"""The training loop that every task and `fit` share. `Trainer._step` is one step, and `Trainer.run` a whole run."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from treadle import notices
from treadle.checkpoint.encoding import encode
from treadle.engine.engine import Engine, Update
from treadle.engine.output import Totals
from treadle.engine.randomness import Generators, seeded
from treadle.errors import Stopped
from treadle.loop.callback import Callback, Event, Outcome, StepResult
from treadle.loop.saving import Saving
from treadle.loop.state import Batch, Source, State
from treadle.loop.stop import StopRequest
from treadle.seeds import derive_seed

if TYPE_CHECKING:
    from treadle.loop.evaluation import Evaluation

logger = logging.getLogger(__name__)

T = TypeVar("T")

USER = "user/"  # the name of each callback that a user supplies begins with this
_WARNING_KINDS = {"skip", "spike", "stall", "retry", "damaged_checkpoint", "warning"}  # events logged as warnings


class Recording(Callback):
    """Publishes each step's row of metrics, once the callbacks before it have added theirs."""

    _trainer: "Trainer"  # given to `on_start`, as to every callback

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
        self.engine = engine
        self.state = state
        self.timers = engine.timers
        self.folder = folder
        self.ranks = engine.mesh.ranks
        self.rank = self.ranks.rank
        self.devices = self.ranks.size
        self.best = saving.best
        self._source = source
        self._saving = saving
        self._stop_request = stop_request
        self._stop_after = stop_after
        self._callbacks = {**callbacks, "saving": saving}
        self._started_callbacks: dict[str, Callback] = {}
        self._loop_thread = threading.current_thread()
        self._generators = Generators(engine.device)
        self._consistent = False  # whether the state is that of a step boundary, and so may be saved
        # The callbacks that have yet to see the last step. A checkpoint keeps them, so that none misses it.
        self._pending_callbacks: list[str] = []
        self._last_result: StepResult | None = None

    def run(self, opening: Sequence[tuple[str, str]], begin: Callable[[], None], finish: Callable[[], None]) -> Outcome:
        """Train until the run finishes or is stopped, and return which it was.

        `opening` has the kind and message of each event to publish at the start. `begin` is called before the first
        step, and `finish` after the last checkpoint of a run that has finished.
        """
        outcome: Outcome = "failed"

        def end(callback: Callback) -> None:
            callback.on_end(self.state, outcome)  # reads the outcome as it is when the run ends

        with self._stop_request.listening(), ExitStack() as on_exit:
            try:
                for name, callback in self._callbacks.items():
                    on_exit.callback(end, callback)
                    self._start_callback(name, callback)
                for kind, message in opening:
                    self.event(kind, message)
                encode(self.state_dict(), {})  # state that cannot be saved is refused now, and not hours later
                begin()
                self._train()
                finish()
            except Stopped:
                self._save_and_stop()
                outcome = "stopped"
            except Exception as error:
                self.event("error", f"{type(error).__name__}: {error}")
                if self.ranks.all_raised(error):
                    self._save_after_error()
                raise
            else:
                self._record_notices()
                self.event("finish", self._finish_message())
                outcome = "finished"
            finally:
                self._record_notices()
        return outcome

    def _start_callback(self, name: str, callback: Callback) -> None:
        self._started_callbacks[name] = callback
        with self._own_randomness(name):
            callback.on_start(self)

    def _train(self) -> None:
        """Take steps until the loop ends, and save the last one. Raise `Stopped` if the run is not finished by then."""
        self._share_between_ranks()
        self._consistent = True
        self._after_step()  # after a resume, for the callbacks that a stop kept from seeing the checkpoint's step
        while not self.ending:
            self._step()
            self._after_step()
        self._saving.save()
        if not self.state.finished:
            raise Stopped

    def _step(self) -> None:
        """Train on one global batch, and leave the result for `_after_step` to give to the callbacks."""
        started = time.perf_counter()
        with self._rewind_on_failure(), self.engine.holding_weights():
            with self.timers("data"):
                batch = self._source.next()
            totals = self.engine.run(batch.data)  # forward and backward, over all micro-batches
        self._consistent = False
        update = self.engine.step()  # clips the gradients, and steps the optimizer
        self.state.advance(batch, skipped=update.skipped)
        metrics = self._step_metrics(batch, totals, update)
        metrics["step_seconds"] = time.perf_counter() - started
        self._last_result = StepResult(metrics=metrics, skipped=update.skipped, ids=list(batch.ids))
        self._pending_callbacks = list(self._callbacks)
        self._consistent = True

    def _step_metrics(self, batch: Batch, totals: Totals, update: Update) -> dict[str, float]:
        """Return the row of metrics for the step that has just been taken."""
        metrics = {
            "step": self.state.step,
            "loss": totals.loss,
            **update.metrics(),
            "epoch": self.state.epochs,
            "samples": len(batch.ids),
            "tokens": batch.tokens,
            "computed_tokens": 0,
        }
        if totals.aux_loss is not None:
            metrics["aux_loss"] = totals.aux_loss
        metrics["skipped"] = self.state.skipped
        metrics.update(batch.metrics)
        metrics.update(totals.metrics)
        return metrics

    def _after_step(self) -> None:
        """Give the last step's result to each pending callback. A callback stays pending until its hook returns."""
        while self._pending_callbacks and self._last_result is not None:
            name = self._pending_callbacks[0]
            if name == "evaluation":
                self._share_between_ranks()  # the evaluation must know whether this is the last step
            callback = self._callbacks.get(name)  # a resumed run may lack a callback that its checkpoint names
            if callback is not None:
                callback.after_step(self.state, self._last_result)
            self._pending_callbacks.pop(0)

    @contextmanager
    def _rewind_on_failure(self) -> Iterator[None]:
        """If a step fails before its update, rewind the data and the random state, so that the run can be saved."""
        cursor = self._source.state_dict()
        random_state = self._generators.state_dict()
        try:
            yield
        except (Exception, Stopped):
            self._consistent = False
            self.engine.zero_grad()
            self._source.load_state_dict(cursor)
            self._generators.load_state_dict(random_state)
            self._consistent = True
            raise

    def _share_between_ranks(self) -> None:
        """Tell every rank what only some may know: a call of `finish`, and notices. Every rank must call this."""
        has_news = bool(self.state.finished_early or notices.unrecorded())
        if not self.ranks.any(has_news):
            return
        reasons = self.ranks.gather(self.state.finished_early)
        self.state.finished_early = _first_set(reasons) or ""
        for notices_of_rank in self.ranks.gather(notices.unrecorded()):
            for notice in notices_of_rank:
                notices.give(notice)
        self._record_notices()

    @property
    def ending(self) -> bool:
        """Whether the loop ends after this step. Reading it is a collective call, so every rank must read it."""
        self._share_between_ranks()
        stop_due = self._stop_after is not None and self.state.step >= self._stop_after
        if self.state.finished:
            return True
        return self.ranks.any(stop_due or self._stop_request.reason is not None)

    def stop(self) -> None:
        """Save and stop after this step, as `--stop_after` does."""
        self._stop_after = self.state.step

    def finish(self, reason: str = "") -> None:
        """End the run after this step as if it were the last: validate, save, test and export. One rank may call it."""
        if not self.state.finished:
            self.state.finished_early = str(reason) or "a callback asked for it"

    def validation_metrics(self) -> dict[str, float]:
        """Measure the model on the validation data, without publishing the result. Every rank must call this."""
        evaluation = cast("Evaluation", self._callbacks["evaluation"])
        return evaluation.validation_metrics()

    def _save_and_stop(self) -> None:
        """Agree with the other ranks on the signal that stopped the run, save if possible, and report the stop."""
        signals = self.ranks.gather(self._stop_request.signal)
        self._stop_request.signal = _first_set(signals)
        self._save_if_consistent()
        cause = ""
        if self._stop_request.reason:
            cause = f" by {self._stop_request.reason}"
        self.event("stop", f"Stopped{cause} after step {self.state.step}. The same --out continues the run.")

    def _save_if_consistent(self) -> None:
        if self._consistent:
            self._saving.save()

    def _save_after_error(self) -> None:
        """Try to save a failing run. An error in saving is only logged, since the first error is the one to raise."""
        try:
            self._save_if_consistent()
        except Exception as error:
            logger.warning("The last state could not be saved. %s", error)

    def _finish_message(self) -> str:
        message = f"Finished at step {self.state.step}"
        if self.state.finished_early:
            message += f", early, since {self.state.finished_early}"
        message += "."
        warnings = ", ".join(notice.name for notice in notices.given() if notice.kind == "warning")
        if warnings:
            message += f" It has warnings: {warnings}."
        return f"{message} The result is in {self.folder}."

    def record(self, row: dict[str, Any]) -> None:
        """Publish a row of metrics. It must have a `step`."""
        # Users' callbacks come first: if one fails, the row is not yet in any file, and is published after the resume.
        user_names = [name for name in self._callbacks if name.startswith(USER)]
        built_in_names = [name for name in self._callbacks if not name.startswith(USER)]
        for name in user_names + built_in_names:
            with self._own_randomness(name):
                self._callbacks[name].on_row(row)

    def event(self, kind: str, message: str, step: int | None = None) -> None:
        """Log a message, and keep it among the run's events. `step` is the current one unless it is given."""
        if kind == "stall" and self.rank != 0:  # only the first rank logs, but it may be any other that is stuck
            logger.error("Rank %d: %s", self.rank, message)
        elif kind in _WARNING_KINDS:
            logger.warning("%s", message)
        elif kind != "error":  # the exception itself is on its way to the user
            logger.info("%s", message)
        if step is None:
            step = self.state.step
        self._publish(Event(kind=kind, step=step, message=message))

    def _record_notices(self) -> None:
        """Publish, as an event, each notice that has been given since the last call."""
        for notice in notices.take_unrecorded():
            self._publish(Event(kind=notice.kind, step=self.state.step, message=notice.message, name=notice.name))

    def _publish(self, event: Event) -> None:
        for name, callback in self._started_callbacks.items():
            with self._own_randomness(name):
                callback.on_event(event)

    def _own_randomness(self, name: str) -> AbstractContextManager[None]:
        """Give a user's hook its own random state, since resumes and timers change how often it is called."""
        if name.startswith(USER) and threading.current_thread() is self._loop_thread:
            return seeded(derive_seed(name, self.state.step), self.engine.device)
        return nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's shards and random state. The first rank adds everything that the ranks share."""
        mesh = self.engine.mesh
        random_states = {}
        if not mesh.tp:
            random_states[mesh.random_stream] = self._generators.state_dict()
        state: dict[str, Any] = {"engine": self.engine.state_dict(), "random": random_states}
        if self.rank != 0:
            return state
        state["counters"] = self.state.state_dict()
        state["source"] = self._source.state_dict()
        state["timers"] = self.timers.state_dict()
        state["callbacks"] = {name: callback.state_dict() for name, callback in self._callbacks.items()}
        state["owed"] = self._pending_state()
        return state

    def _pending_state(self) -> dict[str, object] | None:
        """Return the callbacks that have yet to see the last step, with its result, or None if there are none."""
        if not self._pending_callbacks or self._last_result is None:
            return None
        if self._pending_callbacks == ["saving"]:  # that callback is the one which is writing this checkpoint
            return None
        return {"callbacks": self._pending_callbacks, "result": asdict(self._last_result)}

    def load_targets(self, outline: dict[str, Any]) -> dict[str, Any]:
        """Given a checkpoint's state as meta tensors, return this rank's part with tensors to load it into."""
        stream = self.engine.mesh.random_stream
        random_states = {}
        if stream in outline["random"]:
            random_states[stream] = outline["random"][stream]
        return {**outline, "engine": self.engine.load_targets(outline["engine"]), "random": random_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the run from a checkpoint's state."""
        self.state.load_state_dict(state["counters"])
        self.engine.load_state_dict(state["engine"])
        self._source.load_state_dict(state["source"])
        self.timers.load_state_dict(state["timers"])
        for name, callback in self._callbacks.items():
            if name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])
        pending = state["owed"]
        if pending:
            self._pending_callbacks = pending["callbacks"]
            self._last_result = StepResult(**pending["result"])
        stream = self.engine.mesh.random_stream
        if stream in state["random"]:  # a rank that is new to the run keeps its fresh seed
            self._generators.load_state_dict(state["random"][stream])


def _first_set(values: Iterable[T]) -> T | None:
    """Return the first value that is neither None nor empty, or None if there is no such value."""
    for value in values:
        if value:
            return value
    return None
