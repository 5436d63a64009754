"""Trains the rounds of a sweep: starts each trial's process once a device is free, and records how it ends."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import wait

from treadle.checkpoint.sweep_record import Score, SweepRecord, TrialRecord
from treadle.commands.sweep.devices import gpus_needed
from treadle.commands.sweep.folder import SweepFolder
from treadle.commands.sweep.grid import describe
from treadle.commands.sweep.halving import last_step, next_round
from treadle.commands.sweep.process import Worker
from treadle.commands.sweep.trial import RoundResult, train_round
from treadle.errors import Diverged, Stopped, TreadleError
from treadle.loop.callback import Callback
from treadle.loop.stop import StopRequest
from treadle.report import units
from treadle.report.events import earlier_notices
from treadle.report.secrets import redact
from treadle.tasks.options import LanguageOptions

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_PROGRESS_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class _RunningTrial:
    record: TrialRecord
    worker: Worker[RoundResult]
    gpus: list[str]


class Scheduler:
    """Trains the trials of `record`, whose `options` it gets by their names. `gpus` is empty on any other device."""

    def __init__(
        self,
        folder: SweepFolder,
        record: SweepRecord,
        options: Mapping[str, LanguageOptions],
        *,
        callbacks: Sequence[Callback],
        gpus: list[str],
        stop_request: StopRequest,
    ) -> None:
        self._folder = folder
        self._record = record
        self._options = options
        self._callbacks = callbacks
        self._gpus = gpus
        self._stop_request = stop_request
        self._running: list[_RunningTrial] = []
        self._stopping = False
        self._shown_notices: set[str] = set()
        self._last_progress_time = time.monotonic()

    def run(self) -> bool:
        """Train until no round is left, and return True. Return False if the sweep was stopped before then."""
        try:
            while not self._stopping:
                round_number, waiting = next_round(self._record)
                if not waiting:
                    return True
                self._announce(round_number, waiting)
                self._train_round(round_number, waiting)
                if not self._stopping:
                    self._warn_if_all_tie(round_number)
            return False
        finally:
            for running in self._running:
                running.worker.kill()

    def _announce(self, round_number: int, trials: list[TrialRecord]) -> None:
        record = self._record
        extent = "the end"
        if round_number != record.last_round:
            extent = f"1/{round(1 / record.shares[round_number])}"
        subject = f"{len(trials)} trials train to {extent} of their runs"
        if len(trials) == 1:
            subject = f"1 trial trains to {extent} of its run"
        logger.info("Round %d of %d: %s.", round_number + 1, len(record.shares), subject)

    def _train_round(self, round_number: int, waiting: list[TrialRecord]) -> None:
        while self._running or (waiting and not self._stopping):
            if self._stop_request.reason:
                self._stop()
            if not self._stopping:
                waiting = [trial for trial in waiting if not self._try_to_start(trial, round_number)]
            if self._running:
                wait([running.worker.pipe for running in self._running], timeout=_POLL_SECONDS)
            for running in [running for running in self._running if running.worker.has_ended]:
                self._running.remove(running)
                self._record_end(running, round_number)
            self._show_progress()

    def _warn_if_all_tie(self, round_number: int) -> None:
        record = self._record
        scores = [trial.score_in(round_number) for trial in record.trials]
        sort_keys = [record.sort_key(score) for score in scores if score]
        if len(sort_keys) > 1 and len(set(sort_keys)) == 1:
            logger.warning(
                "All trials of this round have the same %s, so only their order in the grid ranks them. Use more "
                "validation data, or longer runs.",
                record.metric,
            )

    def _stop(self) -> None:
        """Start no more trials, and have those that are running save and end."""
        if not self._stopping:
            for running in self._running:
                running.worker.ask_to_stop()
        self._stopping = True

    def _try_to_start(self, trial: TrialRecord, round_number: int) -> bool:
        """Start the trial's part of the round, and return True. Return False if its devices are not free yet."""
        step = last_step(self._record, trial, round_number)
        if trial.scores and trial.scores[-1].step == step:  # In a very short run, two rounds end at the same step.
            self._record_score(trial, replace(trial.scores[-1], round=round_number))
            return True
        options = self._options[trial.name]
        gpus = self._free_gpus()[: gpus_needed(options)]
        if self._running and len(gpus) < gpus_needed(options):
            return False
        work = partial(
            train_round,
            options,
            self._callbacks,
            last_step=step,
            metric=self._record.metric,
            tie_breaker=self._record.tie_breaker,
        )
        worker = Worker(work, gpus=gpus, output=self._folder.console_file(trial))
        self._running.append(_RunningTrial(record=trial, worker=worker, gpus=gpus))
        return True

    def _free_gpus(self) -> list[str]:
        taken = {gpu for running in self._running for gpu in running.gpus}
        return [gpu for gpu in self._gpus if gpu not in taken]

    def _record_end(self, running: _RunningTrial, round_number: int) -> None:
        trial = running.record
        try:
            result = running.worker.result()
        except Stopped:
            self._stop()
            trial.steps = self._folder.logged_steps(trial)
            self._folder.save(self._record)
        except TreadleError as error:
            self._record_failure(trial, error)
        else:
            self._record_score(trial, Score(round=round_number, step=result.step, value=result.value, loss=result.loss))
        self._show_notices(trial)

    def _record_score(self, trial: TrialRecord, score: Score) -> None:
        trial.scores.append(score)
        trial.steps = score.step
        self._folder.save(self._record)
        value = f"{self._record.metric} {units.number(score.value)}"
        logger.info("  %s  step %d  %s  (%s)", trial.name, score.step, value, describe(trial.settings))

    def _record_failure(self, trial: TrialRecord, error: TreadleError) -> None:
        trial.failure = redact(str(error))
        trial.diverged = isinstance(error, Diverged)
        trial.steps = self._folder.logged_steps(trial)
        self._folder.save(self._record)
        logger.warning(
            "%s (%s) has %s, and the sweep goes on without it. %s Its output is in %s.",
            trial.name,
            describe(trial.settings),
            self._record.outcome_of(trial),
            trial.failure,
            self._folder.console_file(trial),
        )

    def _show_notices(self, trial: TrialRecord) -> None:
        """Pass on each kind of warning and fallback once, since the trials' own output goes to their files."""
        for notice in earlier_notices(self._folder.path / trial.name):
            if notice.name not in self._shown_notices:
                self._shown_notices.add(notice.name)
                logger.warning("%s: %s", trial.name, notice.message, extra={"label": notice.kind})

    def _show_progress(self) -> None:
        if time.monotonic() - self._last_progress_time < _PROGRESS_SECONDS:
            return
        self._last_progress_time = time.monotonic()
        for running in self._running:
            steps = self._folder.logged_steps(running.record)
            if steps > running.record.steps:
                logger.info("  %s is at step %d.", running.record.name, steps)
