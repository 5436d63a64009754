"""The callback that decides when to save a checkpoint. `Snapshot.write` (checkpoint/format.py) does the writing."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from treadle.checkpoint.folder import RunFolder
from treadle.checkpoint.format import Checkpoint, Snapshot
from treadle.errors import require
from treadle.loop.best import Best
from treadle.loop.cadence import Cadence
from treadle.loop.callback import Callback, Outcome, StepResult
from treadle.loop.options import SaveOptions
from treadle.loop.state import State

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer

_STORED = ("metric", "step", "value", "evaluations_since")


class Saving(Callback):
    """Saves at the intervals of `--save.*` and at each new `best`, and finishes a run whose patience has run out.

    `record` describes the run for each checkpoint. `valid_identity` stands for the validation data: if it has changed
    at a resume, the best value so far is forgotten.
    """

    def __init__(
        self,
        folder: RunFolder,
        options: SaveOptions,
        record: Callable[[], dict[str, Any]],
        best: Best,
        valid_identity: str,
    ) -> None:
        self._folder, self._store, self._options, self._record = folder, folder.store, options, record
        self.best = best
        self._cadence = Cadence(options)
        self._compared = [best.asked, best.mode, valid_identity]
        self._forgotten = False
        self._evaluated: dict[str, Any] = {}
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[int] | None = None

    def on_start(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._cadence.mark(trainer.state)
        best = self.best
        if self._forgotten:
            trainer.event("warning", "--save.best or its data has changed, so the best checkpoint is chosen anew.")
        elif best.kept and best.step and not trainer.ranks.decide(self._store.path(best.step).exists):
            trainer.event("warning", f"Step {best.step} was the best, but has no checkpoint. The best is chosen anew.")
            best.forget()
        self._take_evaluation()

    def on_row(self, row: dict[str, Any]) -> None:
        if row["step"]:
            self._evaluated |= {key: value for key, value in row.items() if key.startswith("eval/")}

    def after_step(self, state: State, result: StepResult) -> None:
        if self._writing is not None and self._writing.done():
            self._wait()
        new_best = self._take_evaluation() and self.best.kept
        if self._trainer.ranks.any(new_best or self._cadence.due(state)) and not self._trainer.ending:
            self.save(background=self._options.background)

    def _take_evaluation(self) -> bool:
        """Whether a validation since the last call is the best so far. Finishes the run if patience has run out."""
        best, evaluated, self._evaluated = self.best, self._evaluated, {}
        improved = bool(evaluated) and best.add(self._trainer.state.step, evaluated)
        self._folder.mark(best=best.step)
        if best.out_of_patience:
            count = "the last evaluation" if best.evaluations_since == 1 else f"{best.evaluations_since} evaluations"
            self._trainer.finish(f"{best.metric} has not improved in {count}")
        return improved

    def load_result(self) -> Checkpoint:
        """After the last save, return the checkpoint to export. If that is an earlier one, the engine loads it."""
        self._take_evaluation()
        trainer, best = self._trainer, self.best
        step = trainer.ranks.decide(lambda: (best.step if best.exported else None) or trainer.state.step)
        checkpoint = Checkpoint(self._store.path(step))
        if step != trainer.state.step:
            damage = checkpoint.damage(trainer.ranks)
            require(
                damage is None,
                f"The best checkpoint, {checkpoint.path}, is damaged ({damage}). Restore it, or run the same command "
                "with --export.best false to export the last one.",
            )
            with trainer.timers("save"):
                trainer.engine.load_state_dict(checkpoint.read("engine", room_for=trainer.engine.room_for))
            trainer.event("best", f"The result is the model of step {step}, the best by {best.metric}.")
        return checkpoint

    def save(self, *, background: bool = False) -> None:
        """Save the trainer's current state, unless this step has a checkpoint already."""
        trainer = self._trainer
        with trainer.timers("save"):
            self._wait()
            step, best = trainer.state.step, self.best.step if self.best.kept else None
            if step == 0 or trainer.ranks.decide(self._store.path(step).exists):
                return
            self._cadence.mark(trainer.state)
            snapshot = Snapshot.of(self._record(), trainer.state_dict(), copy=background)

            def write() -> int:
                self._store.write(step, snapshot, trainer.engine.mesh.saving_ranks)
                if self._options.keep and trainer.ranks.first:
                    self._store.prune(self._options.keep, spared={best})
                return step

            if background:
                self._writing = self._writer.submit(write)
            else:
                self._saved(write())

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            self._saved(writing.result())

    def _saved(self, step: int) -> None:
        self._folder.mark(saved=True)
        best = f", the best by {self.best.metric}" if self.best.kept and step == self.best.step else ""
        self._trainer.event("save", f"Saved {self._store.path(step)}{best}.", step)

    def on_end(self, state: State, outcome: Outcome) -> None:
        self._writer.shutdown()

    def state_dict(self) -> dict[str, Any]:
        found = {name: getattr(self.best, name) for name in _STORED}
        return {"best": {"contest": self._compared, **found}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stored = state["best"]
        if stored["contest"] == self._compared:
            vars(self.best).update({name: stored[name] for name in _STORED})
        else:
            self._forgotten = self.best.kept and stored["step"] is not None
