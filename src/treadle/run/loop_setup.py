"""Builds the `Trainer` with the callbacks that every run has, loads the checkpoint into it, and runs it."""

import signal
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import yaml

from treadle import fallbacks
from treadle.checkpoint.format import Checkpoint
from treadle.distributed.layout import Layout
from treadle.engine.engine import Engine
from treadle.engine.randomness import seed_everything
from treadle.errors import require
from treadle.files import write_atomically
from treadle.loop.best import Best
from treadle.loop.callback import Callback
from treadle.loop.evaluation import Evaluation, Evaluators
from treadle.loop.guard import Guard
from treadle.loop.saving import Saving
from treadle.loop.state import Source
from treadle.loop.trainer import USER, Recording, Trainer
from treadle.report.reporters import reporters
from treadle.report.run_log import run_log
from treadle.report.secrets import redact
from treadle.run.lifecycle import Run
from treadle.run.out_of_memory import OutOfMemoryMarks
from treadle.run.precision import pin_precision
from treadle.run.settings import changed_flags, describe_changes, repeatable_settings, stored_settings
from treadle.seeds import derive_seed
from treadle.tasks.options import RunOptions


@dataclass(frozen=True, kw_only=True)
class LoopParts:
    """The parts of the loop that `treadle.train` and `treadle.fit` each build in their own way."""

    engine: Engine
    source: Source
    callbacks: Mapping[str, Callback] = field(default_factory=dict)
    valid: Evaluators
    test: Evaluators
    benchmarks: Evaluators = field(default_factory=dict)
    # This text stands for the validation data. If it changes, new metrics cannot be compared with the best so far.
    valid_identity: str
    # `begin` is called once the run's folder exists and any checkpoint is loaded.
    begin: Callable[[], None]
    # `before_save` writes any files that a checkpoint depends on.
    before_save: Callable[[], None] = lambda: None
    # `check_result` raises an error at the run's end if it has no result to test and export.
    check_result: Callable[[], None] = lambda: None
    # `export` writes model/ at the end. When it is called, the engine holds the weights of the checkpoint that it gets.
    export: Callable[[Checkpoint], None] | None
    micro_batch_size: Callable[[], int]
    # `shrink` makes the micro-batches smaller and describes their new size. At the smallest size, it returns None.
    shrink: Callable[[], str | None]
    # `pinned` returns values for each checkpoint to store. A resume finds them in `Run.pinned`.
    pinned: Callable[[], dict[str, Any]]


def run_loop(
    run: Run,
    resolved: RunOptions,
    parts: LoopParts,
    *,
    user_callbacks: Sequence[Callback],
    extra_record: Mapping[str, Any],
) -> None:
    """Train until the run finishes or is stopped. Every rank must call this.

    `resolved` is the run's options with every default filled in. Each checkpoint adds `extra_record` to its
    description of the run.
    """
    folder = run.folder
    ranks = run.mesh.ranks
    # These options are stored, to continue or repeat the run. A warm-up that was given as a share stays one.
    optim = replace(resolved.optim, warmup_steps=run.options.optim.warmup_steps)
    options = replace(resolved, out=folder.path, stop_after=None, optim=optim)
    settings = redact(stored_settings(options))

    evaluation = Evaluation(parts.valid, parts.test, parts.benchmarks, options.eval, options.seed, run.epoch_length)
    saving = Saving(
        folder,
        options.save,
        record=partial(_checkpoint_record, run, options, parts, {"settings": settings, **extra_record}),
        best=_best_tracker(options),
        valid_identity=f"{parts.valid_identity} {options.eval.max_examples}",
        epoch_length=run.epoch_length,
    )
    # After each step the callbacks are called in this order, and `saving` after them all.
    callbacks = dict(parts.callbacks)
    if ranks.first:
        callbacks.update(reporters(options.log, options.wandb, options.profile, settings))
    marks = None
    if run.mesh.layout != Layout():
        marks = OutOfMemoryMarks(parts.micro_batch_size, parts.shrink)
        callbacks["out of memory"] = marks
    callbacks.update(_name_user_callbacks(user_callbacks))
    callbacks["recording"] = Recording()
    callbacks["guard"] = Guard(options.guard)
    callbacks["evaluation"] = evaluation

    trainer = Trainer(
        engine=parts.engine,
        source=parts.source,
        state=run.state,
        callbacks=callbacks,
        saving=saving,
        folder=folder.path,
        stop_request=run.stop_request,
        stop_after=resolved.stop_after,
    )
    # A single process that runs out of memory tries the step again at once. Several ranks must all start again.
    parts.engine.shrink = marks.mark_and_raise if marks else partial(_shrink_for_retry, trainer, parts)

    seed = derive_seed(options.seed, "training", run.mesh.random_stream, run.state.step)
    seed_everything(seed, parts.engine.device)
    if folder.checkpoint:
        with run.timers("setup/resume"):
            trainer.load_state_dict(folder.checkpoint.read(load_targets=trainer.load_targets))
    folder.claim()
    folder.mark(task=options.task)
    parts.begin()

    # The run's summary lists the fast paths that ran. The checks at set-up have run some too, which must not count.
    with ExitStack() as log_file, fallbacks.recording_paths():
        if ranks.first:
            config = yaml.safe_dump(repeatable_settings(options), sort_keys=False, allow_unicode=True)
            write_atomically(folder.path / "config.yaml", config)
            log_file.enter_context(run_log(folder.path, settings, options.log.level))
        opening_events = ranks.run_on_first(partial(_opening_events, run, settings, parts.engine))
        finish = partial(_finish, run, parts, evaluation, saving)
        outcome = trainer.run(opening_events, begin=evaluation.begin, finish=finish)
    if outcome == "stopped":
        exit_if_signalled(run.stop_request.signal)


def _checkpoint_record(
    run: Run, options: RunOptions, parts: LoopParts, fixed_entries: Mapping[str, Any]
) -> dict[str, Any]:
    """Write any files that the next checkpoint depends on, and return the description of the run that it stores."""
    parts.before_save()
    pinned = {
        "decay_steps": options.optim.decay_steps,
        "first_length": run.first_length,
        # None matches no batch size, so every later start also knows that the size has changed.
        "batch_size": None if run.batch_size_has_changed else options.batch_size,
        "precision": pin_precision(parts.engine),
        **parts.pinned(),
    }
    return {"identity": run.identity, **fixed_entries, "pinned": pinned, "finished_early": run.state.finished_early}


def _best_tracker(options: RunOptions) -> Best:
    patience = options.eval.patience
    exports_best = options.export.best
    if exports_best is None:  # With early stopping, the best checkpoint is the run's result by default.
        exports_best = bool(patience)
    return Best(
        asked=options.save.best,
        mode=options.save.best_mode,
        exported=exports_best,
        patience=patience,
        preferred=options.preferred_metric,
    )


def _name_user_callbacks(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Name each callback by its class and its place among those of that class. A resume finds its state by the name."""
    named = {}
    class_counts: Counter[str] = Counter()
    for callback in callbacks:
        require(isinstance(callback, Callback), f"{callback!r} is not an instance of treadle.Callback.")
        class_name = type(callback).__name__
        named[f"{USER}{class_name}/{class_counts[class_name]}"] = callback
        class_counts[class_name] += 1
    return named


def _shrink_for_retry(trainer: Trainer, parts: LoopParts) -> bool:
    """Make the micro-batches smaller after memory has run out. Return False if they cannot be any smaller."""
    new_size = parts.shrink()
    if new_size is None:
        return False
    trainer.event("retry", f"Out of memory. Trying again with {new_size}.")
    return True


def _opening_events(run: Run, settings: dict[str, Any], engine: Engine) -> list[tuple[str, str]]:
    """Set aside any damaged checkpoints, and return the kind and the message of each event that opens this start."""
    folder = run.folder
    events = []
    for step, damage in folder.damaged.items():
        path = folder.store.path(step)
        new_path = folder.store.set_aside(step)
        events.append(("damaged_checkpoint", f"{path} is damaged ({damage}), and was set aside as {new_path.name}."))

    dtype = str(engine.dtype).removeprefix("torch.")
    hardware = f"{engine.device} in {dtype}"
    if run.mesh.layout != Layout():
        hardware += f", with {run.mesh.layout}"
    if not run.stored_record:
        trained = sum(engine.parameter_count(name, trained_only=True) for name in engine.models)
        return [("start", f"Training {trained:,} parameters on {hardware}. The run's folder is {folder.path}.")]

    changes = changed_flags(run.stored_record["settings"], settings, run.options)
    lr_change = changes.pop("optim.lr", None)
    if lr_change:
        events.append(("lr_change", f"The learning rate changes from {lr_change.old:g} to {lr_change.new:g}."))
    sentences = [f"Resuming {folder.path} after step {run.state.step}, on {hardware}.", *describe_changes(changes)]
    events.append(("resume", " ".join(sentences)))
    return events


def _finish(run: Run, parts: LoopParts, evaluation: Evaluation, saving: Saving) -> None:
    """After the last checkpoint, test and export the resulting model, and mark the run as finished."""
    ranks = run.mesh.ranks
    ranks.run_on_first(parts.check_result)
    evaluation.validate(run.state)  # This step has no validation yet if a resume has moved the run's end back to it.
    checkpoint = saving.load_result()
    # The first rank exports alone, and a large model takes longer than the other ranks would wait for it. So with
    # several ranks, the test, which needs them all, comes first.
    if ranks.size > 1:
        evaluation.test(run.state)
    if ranks.first and parts.export:
        with run.timers("save"):
            parts.export(checkpoint)
    if ranks.size == 1:
        evaluation.test(run.state)
    earlier_step = checkpoint.step if checkpoint.step != run.state.step else None
    run.folder.mark(finished=run.state.step, exported=earlier_step)


def exit_if_signalled(stop_signal: signal.Signals | None) -> None:
    """End the program if a signal stopped the run, since the signal was meant for the whole program."""
    if stop_signal is None:
        return
    if stop_signal == signal.SIGINT:
        raise KeyboardInterrupt
    raise SystemExit(128 + stop_signal)
