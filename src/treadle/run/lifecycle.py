"""What every run does around the loop: claim its folder, resume or refuse, attach the callbacks, and finish."""

import hashlib
import logging
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from treadle import fallbacks, notices
from treadle.checkpoint.folder import RunFolder
from treadle.checkpoint.format import Checkpoint
from treadle.distributed.layout import Layout
from treadle.distributed.mesh import Mesh
from treadle.engine.determinism import deterministic
from treadle.engine.engine import Engine
from treadle.engine.hardware import choose_device, use_expandable_segments
from treadle.engine.options import OptimOptions
from treadle.engine.randomness import seed_everything
from treadle.errors import require
from treadle.files import write_atomically
from treadle.flags import identity_of, json_text
from treadle.loop.best import Best
from treadle.loop.callback import Callback
from treadle.loop.evaluation import Evaluation, Evaluators
from treadle.loop.guard import Guard
from treadle.loop.saving import Saving
from treadle.loop.state import Source, State
from treadle.loop.stop import StopRequest
from treadle.loop.trainer import USER, Recording, Trainer
from treadle.report import jsonl
from treadle.report.events import earlier_notices
from treadle.report.metrics_file import METRICS
from treadle.report.reporters import reporters
from treadle.report.run_log import console_log, run_log
from treadle.report.secrets import redact
from treadle.run.out_of_memory import OutOfMemoryMarks
from treadle.run.settings import differences, repeatable_settings, stored_settings
from treadle.seeds import derive_seed
from treadle.tasks.options import RunOptions
from treadle.terminal import printable
from treadle.timers import Timers

logger = logging.getLogger(__name__)

# Flags that say where and how long a run goes, what it reports, or what the identity already holds in another form.
_BESIDE_THE_UPDATES = (
    *("out", "steps", "epochs", "stop_after", "device", "compile", "micro_batch_tokens", "activation_checkpointing"),
    *("parallel.", "save.", "eval.", "export.", "guard.", "log.", "wandb.", "profile.", "sync.", "offload"),
    *("model", "revision", "tokenizer", "data.", "optim.decay_steps"),
    *(f"rollout.{name}" for name in ("backend", "url", "server_", "max_gap", "workers", "ray_", "cache_gb")),
    *(f"rollout.{name}" for name in ("agent_host", "tool_timeout", "reward_timeout")),
)


@dataclass(frozen=True)
class Result:
    """How a run stands when the call returns."""

    folder: Path
    step: int
    finished: bool  # false after `stop_after` or the stop file
    metrics: dict[str, Any]  # the latest value of each, evaluations included
    model: Any = field(default=None, repr=False, compare=False)  # the trained model
    best_step: int | None = None  # of the best validation, if there was any


@dataclass(frozen=True)
class LoopParts:
    """What `treadle.train` and `treadle.fit` each put together for the loop."""

    engine: Engine
    source: Source
    valid: Evaluators
    test: Evaluators
    valid_identity: str  # metrics on other data cannot be compared with the best so far
    begin: Callable[[], None]  # called once any saved state is loaded and the folder is there
    export: Callable[[Checkpoint], None] | None  # writes model/; the engine holds that checkpoint's weights
    micro_batch_size: Callable[[], int]
    shrink: Callable[[], str | None]  # makes the micro-batches smaller, and says to what
    pinned: Callable[[], dict[str, Any]]  # what a resume finds again in `Run.pinned`
    benchmarks: Evaluators = field(default_factory=dict)
    callbacks: Mapping[str, Callback] = field(default_factory=dict)
    before_save: Callable[[], None] = lambda: None  # writes what a checkpoint rests on


class Run:
    """One start of a run, new or resumed. Call `check`, `schedule`, `nothing_to_do`, `train` and `result` in turn."""

    def __init__(self, options: RunOptions, folder: RunFolder, mesh: Mesh) -> None:
        self.options, self.folder, self.mesh = options, folder, mesh
        self.state, self.timers, self.stop_request = State(), Timers(), StopRequest(folder.path)
        self.earlier = folder.checkpoint.record if folder.checkpoint else None  # what the last start stored
        self.pinned: dict[str, Any] = self.earlier["pinned"] if self.earlier else {}
        self._identity: dict[str, str] = {}
        # The data's flags count only where the task reads data, so the corpus adds those.
        flags = {flag: value for flag, value in identity_of(options).items() if not flag.startswith("--data.")}
        self.check({"task": options.task} | flags)

    def check(self, identity: Mapping[str, str]) -> None:
        """Refuse a resume where any of these differs from the run's first start."""
        identity = redact(dict(identity))
        self._identity |= identity
        before = self.earlier["identity"] if self.earlier else {}
        changed = [
            f"{key} was {before[key]}, and is now {now}" for key, now in identity.items() if before.get(key, now) != now
        ]
        require(
            not changed,
            f"{self.folder.path} holds a run that this command does not continue: {'; '.join(changed)}. Undo the "
            f"change, or name another --out. To start a new run from its weights, pass --model {self.folder.path}.",
        )

    def basis(self) -> str:
        """A checksum of the identity, and of the settings that a resume may change and that change its updates."""
        settings = jsonl.flatten(stored_settings(self.options), ".")
        deciding = {flag: value for flag, value in settings.items() if not flag.startswith(_BESIDE_THE_UPDATES)}
        deciding["deterministic"] = bool(self.options.deterministic)  # stored journals have the default as false
        return hashlib.sha256(json_text([self._identity, deciding]).encode()).hexdigest()

    def schedule(self, steps_in: Callable[[int], int | None], default_lr: float, *, exact: bool = True) -> OptimOptions:
        """Settle the run's length, and the options that follow from it. Unless `exact`, `steps_in` is an estimate."""
        options, checkpoint = self.options, self.folder.checkpoint
        length = options.steps
        if length is None:
            self.state.max_epochs = options.epochs or 1
            length = steps_in(self.state.max_epochs)
            # After a change of batch size, only the count of epochs says when the data ends.
            exact &= self.pinned.get("batch_size", options.batch_size) == options.batch_size
        self.state.max_steps = length if options.steps or exact else None
        if checkpoint:
            self.state.load_state_dict(checkpoint.read("counters"))
            if _limits(checkpoint.record["settings"]) == [options.steps, options.epochs, options.eval.patience]:
                self.state.finished_early = checkpoint.record["finished_early"]
        optim = options.optim
        decay = optim.decay_steps or self.pinned.get("decay_steps") or length
        require(
            decay or optim.schedule == "constant",
            f"The length of this data is not known beforehand, and a {optim.schedule} schedule needs it. "
            "Pass --steps, --optim.decay_steps, or --optim.schedule constant.",
        )
        if optim.schedule != "constant" and decay and length and length > decay and not self.state.finished:
            logger.warning(
                "The learning rate is at its floor from step %d of %d. Pass --optim.decay_steps to move that.",
                *(decay + 1, length),
            )
        return replace(optim, lr=default_lr if optim.lr is None else optim.lr, decay_steps=decay)

    def nothing_to_do(self, result_is_intact: Callable[[], bool]) -> bool:
        """Whether the run has finished and left its result, or is already at `stop_after`. Says so."""
        path, stop_after = self.folder.path, self.options.stop_after
        if self.state.finished and self.folder.finished and self.mesh.ranks.decide(result_is_intact):
            logger.info("%s has already finished, at step %d. Nothing to do.", path, self.state.step)
            self._warn_of_unused_settings()
        elif not self.state.finished and stop_after is not None and self.state.step >= stop_after:
            logger.info("%s is already at step %d. Leave out --stop_after to continue it.", path, self.state.step)
        else:
            return False
        return True

    def _warn_of_unused_settings(self) -> None:
        assert self.earlier
        changed = differences(self.earlier["settings"], redact(stored_settings(self.options)), self.options)
        # None stands for a default, which the run has stored as the value that it came to. The model has been checked.
        changed = {flag: pair for flag, pair in changed.items() if pair[1] is not None and flag != "model"}
        if changed:
            logger.warning("It ran with other settings.%s To train with these, name a new --out.", _told(changed))

    def train(
        self, resolved: RunOptions, parts: LoopParts, callbacks: Sequence[Callback], record: dict[str, Any]
    ) -> None:
        """Run the loop. `resolved` is the options with every default filled in; each checkpoint stores `record`."""
        folder, engine, ranks = self.folder, parts.engine, self.mesh.ranks
        stored = replace(resolved, out=folder.path, stop_after=None)
        settings = redact(stored_settings(stored))
        record = {"identity": self._identity, "settings": settings, **record}
        same_size = self.pinned.get("batch_size", resolved.batch_size) == resolved.batch_size
        pinned = {"decay_steps": resolved.optim.decay_steps, "batch_size": resolved.batch_size if same_size else None}
        evaluation = Evaluation(parts.valid, parts.test, parts.benchmarks, resolved.eval, resolved.seed)
        alone = self.mesh.layout == Layout()
        marks = OutOfMemoryMarks(parts.micro_batch_size, parts.shrink)
        everything = {
            **parts.callbacks,
            **(reporters(resolved.log, resolved.wandb, resolved.profile, settings) if ranks.first else {}),
            **({} if alone else {"out of memory": marks}),
            **_named(callbacks),
            "recording": Recording(),
            "guard": Guard(resolved.guard),
            "evaluation": evaluation,
        }
        basis = f"{parts.valid_identity} {resolved.eval.max_examples}"

        def described() -> dict[str, Any]:
            parts.before_save()
            return {**record, "pinned": pinned | parts.pinned(), "finished_early": self.state.finished_early}

        saving = Saving(folder, resolved.save, described, _best(resolved), basis)
        trainer = Trainer(
            engine, parts.source, self.state, everything, saving, folder.path, self.stop_request, resolved.stop_after
        )

        def shrink() -> bool:
            if size := parts.shrink():
                trainer.event("retry", f"Out of memory. Trying again with {size}.")
            return size is not None

        def finish() -> None:
            evaluation.validate(self.state)  # still to do, if a resume has moved the run's end back to this step
            result = saving.load_result()
            # The first rank exports alone, and a large model takes longer than the others would wait for it.
            if ranks.size > 1:
                evaluation.test(self.state)
            if ranks.first and parts.export:
                with self.timers("save"):
                    parts.export(result)
            if ranks.size == 1:
                evaluation.test(self.state)
            folder.mark(finished=self.state.step, exported=result.step if result.step != self.state.step else None)

        engine.shrink = shrink if alone else marks.mark_and_raise
        seed_everything(derive_seed(resolved.seed, "training", self.mesh.stream, self.state.step), engine.device)
        if folder.checkpoint:
            with self.timers("setup/resume"):
                trainer.load_state_dict(folder.checkpoint.read(room_for=trainer.room_for))
        folder.claim()
        folder.mark(task=resolved.task)
        parts.begin()
        with ExitStack() as logs, fallbacks.afresh():  # the probes of the set-up also run fast paths
            if ranks.first:
                text = yaml.safe_dump(repeatable_settings(stored), sort_keys=False, allow_unicode=True)
                write_atomically(folder.path / "config.yaml", text)
                logs.enter_context(run_log(folder.path, settings, resolved.log.level))
            outcome = trainer.run(
                ranks.decide(lambda: self._opening_events(settings, engine)), evaluation.begin, finish
            )
        if outcome == "stopped" and self.stop_request.signal is not None:
            # The program was asked to end, and not only this run.
            raise (
                KeyboardInterrupt
                if self.stop_request.signal == signal.SIGINT
                else SystemExit(128 + self.stop_request.signal)
            )

    def _opening_events(self, settings: dict[str, Any], engine: Engine) -> list[tuple[str, str]]:
        """The kind and message of each event that this start begins with."""
        folder, events = self.folder, []
        for step, damage in folder.damaged.items():
            path, aside = folder.store.path(step), folder.store.set_aside(step)
            events.append(("damaged_checkpoint", f"{path} is damaged ({damage}), and was set aside as {aside.name}."))
        hardware = f"{engine.device} in {str(engine.dtype).removeprefix('torch.')}"
        if self.mesh.layout != Layout():
            hardware += f", with {self.mesh.layout}"
        if not self.earlier:
            trained = sum(engine.parameter_count(name, trained_only=True) for name in engine.models)
            return [("start", f"Training {trained:,} parameters on {hardware}. The run's folder is {folder.path}.")]
        changed = differences(self.earlier["settings"], settings, self.options)
        if lr := changed.pop("optim.lr", None):
            events.append(("lr_change", f"The learning rate changes from {lr[0]:g} to {lr[1]:g}."))
        resuming = f"Resuming {folder.path} after step {self.state.step}, on {hardware}."
        return [*events, ("resume", resuming + _told(changed))]

    def result(self) -> Result:
        latest = {key: value for row in jsonl.read(self.folder.path / METRICS) for key, value in row.items()}
        return Result(self.folder.path, self.state.step, self.state.finished, latest, best_step=self.folder.best_step)


@contextmanager
def open_run(options: RunOptions, mesh: Mesh) -> Iterator[Run]:
    """Open the run in `options.out`, or a new one. An existing folder is locked until the context ends."""
    path = Path(options.out or mesh.ranks.decide(lambda: _new_folder(options.task))).expanduser()
    require(printable(str(path)) == str(path), f"--out {path} is not valid text, or has control characters.")
    path = path.absolute()  # a reward function may change the working directory
    with console_log(options.log.level if mesh.ranks.first else "error"), RunFolder(path, mesh.ranks) as folder:
        folder.open()
        device = choose_device(options.device)
        use_expandable_segments(device)
        earlier = mesh.ranks.decide(lambda: earlier_notices(path)) if folder.checkpoint else []
        with notices.scope(earlier), deterministic(options.deterministic, device):
            yield Run(options, folder, mesh)


def require_validation(options: RunOptions, *, given: bool) -> None:
    """Refuse the flags that choose the best checkpoint, unless validation data is `given`."""
    flags = {"eval.patience": options.eval.patience, "export.best": options.export.best, "save.best": options.save.best}
    for flag, value in flags.items():
        require(given or not value, f"--{flag} needs validation data.")


def _told(changed: Mapping[str, tuple[Any, Any]]) -> str:
    return "".join(f" --{flag} was {old}, and is now {new}." for flag, (old, new) in changed.items())


def _best(options: RunOptions) -> Best:
    patience, exported = options.eval.patience, options.export.best
    return Best(options.save.best, options.save.best_mode, bool(patience) if exported is None else exported, patience)


def _limits(settings: Mapping[str, Any]) -> list[int | None]:
    """The stored settings that end a run. One that finished early goes on only if they have changed."""
    return [settings["steps"], settings["epochs"], settings["eval"]["patience"]]


def _new_folder(task: str) -> Path:
    while (path := Path("runs") / f"{task}-{time.strftime('%Y%m%d-%H%M%S')}").exists():
        time.sleep(0.2)
    return path


def _named(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Users' callbacks find their saved state by class name, and by order among those of one class."""
    named: dict[str, Callback] = {}
    for callback in callbacks:
        require(isinstance(callback, Callback), f"{callback!r} is not an instance of treadle.Callback.")
        name = f"{USER}{type(callback).__name__}/"
        named[f"{name}{sum(key.startswith(name) for key in named)}"] = callback
    return named
