"""Runs `treadle sweep`: checks every setting of a grid, trains them in rounds, and names the winner."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from treadle.checkpoint.sweep_record import SweepRecord, TrialRecord
from treadle.commands.sweep.checking import CheckedSetting, check_settings
from treadle.commands.sweep.devices import gpus_needed, usable_gpus
from treadle.commands.sweep.folder import TRIAL_PREFIX, SweepFolder, TrialResult
from treadle.commands.sweep.grid import Grid, Setting, describe, plain_settings, settings_of
from treadle.commands.sweep.halving import round_shares
from treadle.commands.sweep.metric import choose_metric, choose_tie_breaker
from treadle.commands.sweep.process import Worker
from treadle.commands.sweep.resuming import in_recorded_order, require_same_inputs
from treadle.commands.sweep.scheduler import Scheduler
from treadle.distributed.layout import given_ranks
from treadle.errors import Stopped, TreadleError, require
from treadle.loop.best import lower_is_better
from treadle.loop.callback import Callback
from treadle.loop.stop import StopRequest
from treadle.model.objective import Objective
from treadle.report import units
from treadle.report.run_log import console_log
from treadle.run.language import with_objective
from treadle.run.lifecycle import out_folder, unused_folder
from treadle.run.loop_setup import exit_if_signalled
from treadle.tasks.options import LanguageOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SweepResult:
    """Says how a sweep stands when `treadle.sweep` returns."""

    folder: Path
    finished: bool  # This is false if the stop file or a callback has stopped the sweep.
    metric: str
    trials: list[TrialResult]  # The best comes first.


def sweep(
    options: LanguageOptions,
    grid: Grid,
    *,
    halving: bool = True,
    objective: Objective | None = None,
    callbacks: Sequence[Callback] = (),
) -> SweepResult:
    """Find the best of a grid's settings by a validation metric, or continue the sweep in `options.out`.

    After SIGTERM, SIGHUP or SIGINT, the running trials save, and then this raises SystemExit or KeyboardInterrupt.

    Args:
        options: The task, with the flags that all trials share.
        grid: A list of values for each of some flags, as in {"optim.lr": [1e-4, 1e-3]}. Every combination is a trial.
            A list of such grids stands for the trials of them all.
        halving: Stop the worse half of the trials after each round. With false, every trial trains to its end.
        objective: A loss that takes the place of the task's own.
        callbacks: Each trial gets its own copy of these, in its own process.
    """
    require(not given_ranks(), "treadle sweep starts its own processes, on one machine. Run it without torchrun.")
    settings = settings_of(with_objective(options, objective), grid)
    gpus = usable_gpus(options)
    path = out_folder(options.out or unused_folder("sweep"))
    with console_log(options.log.level), SweepFolder(path) as folder:
        record = folder.open()
        if record is None:
            record = _new_record(settings, _check(settings, gpus), halving=halving)
            folder.claim()
        else:
            settings = in_recorded_order(record, settings, halving=halving, folder=folder.path)
            require_same_inputs(record, _check(settings, gpus), folder=folder.path)

        if record.winner is None:
            _train(folder, record, settings, callbacks=callbacks, gpus=gpus)
        if record.winner is not None:
            folder.save(record)
            folder.publish_result(record.winner)
            logger.info("%s", _summary(record, folder.path))
        finished = record.winner is not None
        return SweepResult(folder=folder.path, finished=finished, metric=record.metric, trials=folder.ranking(record))


def _check(settings: Sequence[Setting], gpus: list[str]) -> list[CheckedSetting]:
    """Check the settings in another process, so that nothing of the check stays in a GPU's memory."""
    most_gpus = max(gpus_needed(setting.options) for setting in settings)
    try:
        return Worker(partial(check_settings, settings), gpus=gpus[:most_gpus]).result()
    except Stopped:
        raise TreadleError("A signal has ended the check of the settings. Run the same command again.") from None


def _new_record(settings: Sequence[Setting], checked: Sequence[CheckedSetting], *, halving: bool) -> SweepRecord:
    options = settings[0].options
    metric = choose_metric(settings, checked)
    shares = round_shares(len(settings), halving=halving)
    require(
        len(shares) == 1 or all(setting.length for setting in checked),
        "The length of this data is not known beforehand, and a sweep stops trials at shares of their length. "
        "Pass --steps, or --sweep.halving false.",
    )
    digits = len(str(len(settings)))
    trials = []
    for number, (setting, facts) in enumerate(zip(settings, checked, strict=True), start=1):
        name = f"{TRIAL_PREFIX}{number:0{digits}d}"
        trials.append(TrialRecord(name=name, settings=setting.values, identity=facts.identity, length=facts.length))
    return SweepRecord(
        task=options.task,
        settings=plain_settings(options),
        halving=halving,
        metric=metric,
        lower_is_better=lower_is_better(metric, mode=options.save.best_mode),
        tie_breaker=choose_tie_breaker(metric, settings, checked),
        shares=shares,
        trials=trials,
    )


def _train(
    folder: SweepFolder,
    record: SweepRecord,
    settings: Sequence[Setting],
    *,
    callbacks: Sequence[Callback],
    gpus: list[str],
) -> None:
    """Train the rounds that are left, and name the winner in `record`, unless the sweep is stopped."""
    options = {}
    for trial, setting in zip(record.trials, settings, strict=True):
        options[trial.name] = replace(setting.options, out=folder.path / trial.name)
        if not trial.diverged:  # The cause of any other failure, such as a full disk, may be gone by now.
            trial.failure = None
    stop_request = StopRequest(folder.path)
    folder.save(record)
    direction = "lowest" if record.lower_is_better else "highest"
    logger.info("Looking for the %s %s among %d settings, in %s.", direction, record.metric, len(settings), folder.path)

    scheduler = Scheduler(folder, record, options, callbacks=callbacks, gpus=gpus, stop_request=stop_request)
    with stop_request.listening():
        finished = scheduler.run()
    if not finished:
        logger.info("The sweep has stopped. The same command with --out %s continues it.", folder.path)
        exit_if_signalled(stop_request.signal)
        return
    best = record.ranking()[0]
    if best.failure:
        raise TreadleError(f"Every trial has failed, so there is no winner. {best.name} says: {best.failure}")
    record.winner = best.name


def _summary(record: SweepRecord, folder: Path) -> str:
    """Return the ranking as a table, followed by what the sweep cost and where its result is."""
    rows = [("trial", "outcome", "steps", record.metric, "settings")]
    for trial in record.ranking():
        value = "-" if trial.value is None else units.number(trial.value)
        rows.append((trial.name, record.outcome_of(trial), f"{trial.steps:,}", value, describe(trial.settings)))
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = ["Ranking"]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append(f"  {'  '.join(cells)}".rstrip())

    cost = f"The sweep trained {record.trained_steps:,} steps"
    if record.halving and record.full_grid_steps:
        cost += f", where the full grid has {record.full_grid_steps:,}"
    lines.append(f"{cost}. The winner's result is in {folder}, which works as --model.")
    return "\n".join(lines)
