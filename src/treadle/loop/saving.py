"""The callback that decides when to save a checkpoint. `Snapshot.write` (checkpoint/format.py) does the writing."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from treadle.checkpoint.folder import RunFolder
from treadle.checkpoint.format import Checkpoint, Snapshot
from treadle.errors import require
from treadle.loop.best import Best
from treadle.loop.cadence import Cadence, EpochLength
from treadle.loop.callback import Callback, Outcome, StepResult
from treadle.loop.options import SaveOptions
from treadle.loop.state import State

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer


class Saving(Callback):
    """Saves at the intervals of `--save.*` and at each new `best`, and finishes a run whose patience has run out.

    `record` returns the description of the run that each checkpoint stores. `valid_identity` stands for the validation
    data: if it has changed at a resume, the best value so far is forgotten.
    """

    _trainer: Trainer  # given to `on_start`, as to every callback

    def __init__(
        self,
        folder: RunFolder,
        options: SaveOptions,
        record: Callable[[], dict[str, Any]],
        best: Best,
        valid_identity: str,
        epoch_length: EpochLength,
    ) -> None:
        self.best = best
        self._folder = folder
        self._store = folder.store
        self._options = options
        self._record = record
        self._cadence = Cadence(options, epoch_length=epoch_length)
        # A stored best value can be compared with new ones only while all of these stay the same.
        self._best_criteria = [best.asked, best.mode, valid_identity]
        self._best_was_dropped = False  # whether a resume found that they had changed
        self._new_metrics: dict[str, float | None] = {}  # validation metrics that `best` has yet to see
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="checkpoint")
        self._background_write: Future[int] | None = None  # its result is the step that was written

    def on_start(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._cadence.mark(trainer.state)
        best = self.best
        if self._best_was_dropped:
            trainer.event("warning", "--save.best or its data has changed, so the best checkpoint is chosen anew.")
        elif best.kept and best.step and not self._has_checkpoint(best.step):
            trainer.event("warning", f"Step {best.step} was the best, but has no checkpoint. The best is chosen anew.")
            best.forget()
        self._update_best()

    def on_row(self, row: dict[str, Any]) -> None:
        if not row["step"]:  # step 0 has no checkpoint, so it cannot be the best
            return
        for name, value in row.items():
            if name.startswith("eval/"):
                self._new_metrics[name] = value

    def after_step(self, state: State, result: StepResult) -> None:
        if self._background_write is not None and self._background_write.done():
            self._finish_background_write()
        improved = self._update_best()
        due = (improved and self.best.kept) or self._cadence.due(state)
        # If the loop ends after this step, the trainer saves the step itself.
        if self._trainer.ranks.any(due) and not self._trainer.ending:
            self.save(background=self._options.background)

    def _update_best(self) -> bool:
        """Return whether a validation since the last call is the best yet. Finish the run if patience has run out."""
        best = self.best
        metrics = self._new_metrics
        self._new_metrics = {}
        improved = False
        if metrics:
            improved = best.add(self._trainer.state.step, metrics)
        self._folder.mark(best=best.step)
        if best.out_of_patience:
            evaluations = f"{best.evaluations_since} evaluations"
            if best.evaluations_since == 1:
                evaluations = "the last evaluation"
            self._trainer.finish(f"{best.metric} has not improved in {evaluations}")
        return improved

    def load_result(self) -> Checkpoint:
        """After the last save, return the checkpoint to export. If that is an earlier one, load it into the engine."""
        self._update_best()
        trainer = self._trainer
        step = trainer.ranks.run_on_first(self._step_to_export)
        checkpoint = Checkpoint(self._store.path(step))
        if step == trainer.state.step:
            return checkpoint
        damage = checkpoint.damage(trainer.ranks)
        require(
            damage is None,
            f"The best checkpoint, {checkpoint.path}, is damaged ({damage}). Restore it, or run the same command "
            "with --export.best false to export the last one.",
        )
        with trainer.timers("save"):
            engine_state = checkpoint.read("engine", load_targets=trainer.engine.load_targets)
            trainer.engine.load_state_dict(engine_state)
        trainer.event("best", f"The result is the model of step {step}, the best by {self.best.metric}.")
        return checkpoint

    def _step_to_export(self) -> int:
        if self.best.exported and self.best.step:
            return self.best.step
        return self._trainer.state.step

    def save(self, *, background: bool = False) -> None:
        """Save the trainer's current state, unless this step has a checkpoint already. Every rank must call this."""
        trainer = self._trainer
        with trainer.timers("save"):
            self._finish_background_write()
            step = trainer.state.step
            best_step = self._kept_best_step()  # read now, since it may change while a background write goes on
            if step == 0 or self._has_checkpoint(step):
                return
            self._cadence.mark(trainer.state)
            snapshot = Snapshot.of(self._record(), trainer.state_dict(), copy=background)
            if background:
                self._background_write = self._writer.submit(self._write, step, snapshot, best_step=best_step)
            else:
                self._write(step, snapshot, best_step=best_step)
                self._report_saved(step)

    def _kept_best_step(self) -> int | None:
        """Return the best step, if the run keeps a checkpoint of it."""
        if self.best.kept:
            return self.best.step
        return None

    def _has_checkpoint(self, step: int) -> bool:
        """Return whether the first rank finds a checkpoint of this step. Every rank must call this."""
        return self._trainer.ranks.run_on_first(self._store.path(step).exists)

    def _write(self, step: int, snapshot: Snapshot, *, best_step: int | None) -> int:
        """Write the checkpoint, delete old ones other than the best, and return `step`."""
        self._store.write(step, snapshot, self._trainer.engine.mesh.saving_ranks)
        if self._options.keep and self._trainer.ranks.first:
            self._store.prune(self._options.keep, spared={best_step})
        return step

    def _finish_background_write(self) -> None:
        """Wait for the background write, if there is one. Report its checkpoint as saved, or raise its error."""
        write = self._background_write
        self._background_write = None
        if write is not None:
            self._report_saved(write.result())

    def _report_saved(self, step: int) -> None:
        self._folder.mark(saved=True)
        remark = ""
        if step == self._kept_best_step():
            remark = f", the best by {self.best.metric}"
        self._trainer.event("save", f"Saved {self._store.path(step)}{remark}.", step)

    def on_end(self, state: State, outcome: Outcome) -> None:
        self._writer.shutdown()

    def state_dict(self) -> dict[str, Any]:
        stored = {
            "contest": self._best_criteria,
            "metric": self.best.metric,
            "step": self.best.step,
            "value": self.best.value,
            "left_out": self.best.left_out,
            "evaluations_since": self.best.evaluations_since,
        }
        return {"best": stored}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state["best"]
        if stored["contest"] != self._best_criteria:
            self._best_was_dropped = self.best.kept and stored["step"] is not None
            return
        self.best.metric = stored["metric"]
        self.best.step = stored["step"]
        self.best.value = stored["value"]
        self.best.left_out = stored.get("left_out", 0.0)
        self.best.evaluations_since = stored["evaluations_since"]
