"""Opens a run's folder, and decides whether this start begins the run, continues it, or has nothing to do.

`treadle.train` and `treadle.fit` share this. A *start* is one call of either, and a run may take many starts.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from treadle import notices
from treadle.checkpoint.folder import RunFolder
from treadle.checkpoint.format import Checkpoint
from treadle.distributed.mesh import Mesh
from treadle.engine.allocators import use_expandable_segments
from treadle.engine.determinism import deterministic
from treadle.engine.hardware import choose_device
from treadle.engine.optim.learning_rate import steps_of_warmup
from treadle.engine.options import OptimOptions
from treadle.errors import require
from treadle.flags import identity_of
from treadle.loop.cadence import splits_epochs
from treadle.loop.state import State
from treadle.loop.stop import StopRequest
from treadle.report import jsonl
from treadle.report.events import earlier_notices
from treadle.report.metrics_file import METRICS
from treadle.report.run_log import console_log
from treadle.report.secrets import matches_masked, redact
from treadle.run.flag_effects import require_effects
from treadle.run.precision import precision_of_start
from treadle.run.settings import (
    affects_updates,
    changed_flags,
    describe_changes,
    read_config,
    stored_settings,
    updates_checksum,
)
from treadle.tasks.needs import Need, decay_need, needs_of
from treadle.tasks.options import RunOptions
from treadle.terminal import printable
from treadle.timers import Timers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    """Says how a run stands when `treadle.train` or `treadle.fit` returns."""

    folder: Path
    step: int
    finished: bool  # This is false if `stop_after`, the stop file or a callback has stopped the run.
    metrics: dict[str, Any]  # This has the latest value of every metric, those of evaluations included.
    # This is the trained model. Its type is `Any`, so that type checkers let users call the methods of their own class.
    model: Any = field(default=None, repr=False, compare=False)
    best_step: int | None = None  # This is the step with the best validation metric, if there was any validation.


class Run:
    """One start of a run, which is either new or resumed.

    Its user calls `require_unchanged`, `set_schedule` and `nothing_to_do`, then `run_loop`, and last `result`.
    """

    def __init__(self, options: RunOptions, folder: RunFolder, mesh: Mesh) -> None:
        self.options = options
        self.folder = folder
        self.mesh = mesh
        self.state = State()
        self.timers = Timers()
        self.stop_request = StopRequest(folder.path)
        # `stored_record` describes the run in the checkpoint that it resumes from. It is None for a new run.
        self.stored_record = folder.checkpoint.record if folder.checkpoint else None
        # `pinned` has the choices that earlier starts made for themselves, such as the size of a micro-batch.
        self.pinned: dict[str, Any] = self.stored_record["pinned"] if self.stored_record else {}
        # `set_schedule` sets these two. A warm-up is a share of `first_length`, the run's steps at its first start.
        self.first_length: int | None = self.pinned.get("first_length")
        self._steps_in: Callable[[int], int | None] = lambda epochs: None
        # The models compute in `precision`. `options` keeps the flag as it was given, which is what the run stores.
        self.precision = precision_of_start(
            options.precision, choose_device(options.device), self.pinned.get("precision")
        )
        # `identity` describes all that a resume may not change. `require_unchanged` adds to it.
        self.identity: dict[str, str] = {}
        self._earlier_identity: dict[str, str] = dict(self.stored_record["identity"]) if self.stored_record else {}
        # The data's flags count only if the task reads data, so the corpus's identity has those.
        flags = {flag: value for flag, value in identity_of(options).items() if not flag.startswith("--data.")}
        self.require_unchanged({"task": options.task, **flags})
        # A run that ended before its first checkpoint has its settings only in config.yaml.
        self._earlier_settings = self.stored_record["settings"] if self.stored_record else read_config(folder.path)
        self.require_effects(needs_of(options))

    def require_effects(self, needs: Iterable[Need]) -> None:
        """Refuse the flags whose needs are not met, except those that had the same value at the run's last start."""
        require_effects(self.options, needs, earlier=self._earlier_settings)

    def require_unchanged(self, identity: Mapping[str, str]) -> None:
        """Add these entries to the run's identity. Refuse a resume if any of them differs from the checkpoint's."""
        changes = []
        for key, now in redact(dict(identity)).items():
            before = self._earlier_identity.get(key, now)
            # What is masked depends on the environment, which may differ between starts.
            is_same = redact(before) == now or matches_masked(identity[key], before)
            self.identity[key] = before if is_same else now
            if not is_same:
                changes.append(f"{key} was {before}, and is now {now}")
        require(
            not changes,
            f"{self.folder.path} holds a run that this command does not continue: {'; '.join(changes)}. Undo the "
            f"change, or name another --out. To start a new run from its weights, pass --model {self.folder.path}.",
        )

    def allow_change(self, key: str) -> None:
        """Let this entry of the identity differ from the checkpoint's, as an exception to `require_unchanged`."""
        del self._earlier_identity[key]

    def updates_checksum(self) -> str:
        """Return a checksum of all that decides the run's updates: its identity, and settings such as the rate."""
        return updates_checksum(self.options, self.identity)

    @property
    def batch_size_has_changed(self) -> bool:
        """Whether any earlier start of the run had another `--batch_size` than this one."""
        batch_size = self.options.batch_size
        return self.pinned.get("batch_size", batch_size) != batch_size

    def set_schedule(
        self, steps_in: Callable[[int], int | None], *, default_lr: float, exact_length: bool = True
    ) -> OptimOptions:
        """Set the run's length and progress in `state`. Return the optimizer's options with their defaults filled in.

        `steps_in` returns the steps in a number of epochs, or None if that is unknown. It is only an estimate unless
        `exact_length` is true.
        """
        self._steps_in = cache(steps_in)
        self._check_epoch_intervals()
        length = self._set_length(steps_in, exact=exact_length)
        if self.folder.checkpoint:
            self._load_progress(self.folder.checkpoint)
        optim = self.options.optim
        self.require_effects([decay_need(self.options, length=length)])
        decay_steps = optim.decay_steps or self.pinned.get("decay_steps")
        if optim.schedule != "constant":
            decay_steps = decay_steps or length
            self._check_decay(decay_steps, length)
        lr = default_lr if optim.lr is None else optim.lr
        self.first_length = self.first_length or length or decay_steps
        warmup_steps = steps_of_warmup(optim.warmup_steps, length=self.first_length)
        return replace(optim, lr=lr, warmup_steps=warmup_steps, decay_steps=decay_steps)

    def epoch_length(self, epoch: int) -> int | None:
        """Return the expected number of steps in the epoch with this index, or None if that is unknown."""
        start = self._steps_in(epoch)
        end = self._steps_in(epoch + 1)
        if start is None or end is None:
            return None
        return end - start

    def _check_epoch_intervals(self) -> None:
        """Refuse an interval that is a fraction of an epoch, if the length of an epoch is unknown."""
        for group, intervals in (("eval", self.options.eval), ("save", self.options.save)):
            if splits_epochs(intervals):
                require(
                    self.epoch_length(0) is not None,
                    f"--{group}.every_epochs {intervals.every_epochs} needs the length of an epoch, and that of this "
                    f"data is not known beforehand. Pass whole epochs, or --{group}.every_steps.",
                )

    def _set_length(self, steps_in: Callable[[int], int | None], *, exact: bool) -> int | None:
        """Set the step or the epoch at which the run ends. Return the expected number of steps, or None if unknown."""
        if self.options.steps is not None:
            self.state.max_steps = self.options.steps
            return self.options.steps
        self.state.max_epochs = self.options.epochs or 1
        length = steps_in(self.state.max_epochs)
        # After a change of batch size, only the count of epochs says when the data ends.
        if exact and not self.batch_size_has_changed:
            self.state.max_steps = length
        return length

    def _load_progress(self, checkpoint: Checkpoint) -> None:
        """Load the run's counters. A run that finished early stays finished, unless a flag that ends it has changed."""
        self.state.load_state_dict(checkpoint.read("counters"))
        stored = checkpoint.record["settings"]
        stored_limits = (stored["steps"], stored["epochs"], stored["eval"]["patience"])
        limits = (self.options.steps, self.options.epochs, self.options.eval.patience)
        if limits == stored_limits:
            self.state.finished_early = checkpoint.record["finished_early"]

    def _check_decay(self, decay_steps: int | None, length: int | None) -> None:
        """Refuse a decay of the learning rate whose end is unknown, and warn if it ends before the run does."""
        require(
            decay_steps,
            f"The length of this data is not known beforehand, and a {self.options.optim.schedule} schedule needs it. "
            "Pass --steps, --optim.decay_steps, or --optim.schedule constant.",
        )
        if decay_steps and length and length > decay_steps and not self.state.finished:
            logger.warning(
                "The learning rate is at its floor from step %d of %d. Pass --optim.decay_steps to move that.",
                decay_steps + 1,
                length,
            )

    def nothing_to_do(self, result_is_intact: Callable[[], bool]) -> bool:
        """Return whether the run has finished and left its result, or has reached `--stop_after`. If so, log why."""
        path = self.folder.path
        step = self.state.step
        if self.state.finished:
            if not self.folder.finished or not self.mesh.ranks.run_on_first(result_is_intact):
                return False  # The last evaluation or the export is still to be done.
            self._check_settings_of_finished_run()
            logger.info("%s has already finished, at step %d. Nothing to do.", path, step)
            return True
        stop_after = self.options.stop_after
        if stop_after is not None and step >= stop_after:
            logger.info("%s is already at step %d. Leave out --stop_after to continue it.", path, step)
            return True
        return False

    def _check_settings_of_finished_run(self) -> None:
        """Refuse flags that ask for other weights than the finished run has, and warn of any others that differ."""
        assert self.stored_record
        settings = redact(stored_settings(self.options))
        changes = changed_flags(self.stored_record["settings"], settings, self.options)
        # The run's identity has shown these models to be the same, whatever they are called now.
        for flag in ("model", *self.identity):
            changes.pop(flag.removeprefix("--"), None)
        # None stands for a default, and the run has stored the value that this default came to.
        changes = {flag: change for flag, change in changes.items() if change.new is not None}
        if not changes:
            return
        described = " ".join(describe_changes(changes))
        message = f"The run has finished, and had other settings. {described} To train with these, name a new --out."
        require(not any(affects_updates(flag) for flag in changes), message)
        logger.warning("%s", message)

    def result(self) -> Result:
        latest_metrics: dict[str, Any] = {}
        for row in jsonl.read(self.folder.path / METRICS):
            latest_metrics.update(row)
        return Result(
            folder=self.folder.path,
            step=self.state.step,
            finished=self.state.finished,
            metrics=latest_metrics,
            best_step=self.folder.best_step,
        )


@contextmanager
def open_run(options: RunOptions, mesh: Mesh) -> Iterator[Run]:
    """Open the run in `options.out`, or a new one. An existing folder is locked until the context ends."""
    out = options.out or mesh.ranks.run_on_first(partial(unused_folder, options.task))
    path = out_folder(out)
    log_level = options.log.level if mesh.ranks.first else "error"
    with console_log(log_level), RunFolder(path, mesh.ranks) as folder:
        folder.open()
        device = choose_device(options.device)
        use_expandable_segments(device)
        notices_given = []
        if folder.checkpoint:
            notices_given = mesh.ranks.run_on_first(partial(earlier_notices, path))
        with notices.scope(notices_given), deterministic(options.deterministic, device):
            yield Run(options, folder, mesh)


def out_folder(out: str | Path) -> Path:
    """Return the folder that `--out` names. It is absolute, as a reward function may change the working directory."""
    path = Path(out).expanduser()
    require(printable(str(path)) == str(path), f"--out {path} is not valid text, or has control characters.")
    return path.absolute()


def unused_folder(task: str) -> Path:
    """Return runs/TASK-TIMESTAMP. If another run has taken that name within this second, wait for the next second."""
    while True:
        timestamp = time.strftime("%Y%m%d-%H%M%S")
        path = Path("runs") / f"{task}-{timestamp}"
        if not path.exists():
            return path
        time.sleep(0.2)


def require_validation(options: RunOptions, *, given: bool) -> None:
    """Refuse the flags that choose the best checkpoint, unless validation data is `given`."""
    if given:
        return
    require(not options.eval.patience, "--eval.patience needs validation data.")
    require(not options.export.best, "--export.best needs validation data.")
    require(not options.save.best, "--save.best needs validation data.")
