"""Runs a function in a process of its own, which cannot outlive the sweep.

A trial gets a new process for each round. So its crash ends nothing else, and it finds its GPU as a run alone would.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Generic, TypeVar

import psutil
import torch

from treadle.distributed.launch import PRELOAD
from treadle.distributed.pickling import main_script_hidden, pickle_or_refuse
from treadle.distributed.rank_process import ProcessSettings, end_with_launcher
from treadle.errors import Stopped, TreadleError, first_line
from treadle.host import limit_threads_to_cpu_quota
from treadle.report.secrets import redact
from treadle.signals import stop_signals

T = TypeVar("T")

_EXIT_SECONDS = 10  # how long a process that has sent its outcome may take to exit
_SIGNALLED = 128  # A run that a signal has stopped exits with this plus the signal's number.


@dataclass(frozen=True, kw_only=True)
class _Job:
    pickled_work: bytes
    output: Path | None
    settings: ProcessSettings


class Worker(Generic[T]):
    """A process that calls `work`. It sees only these `gpus`, if any are named, and prints into the file `output`."""

    def __init__(self, work: Callable[[], T], *, gpus: Sequence[str] = (), output: Path | None = None) -> None:
        environment = dict(os.environ)
        if gpus:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        limit_threads_to_cpu_quota()
        # With another number of threads than a run alone has, the process would round its sums differently.
        settings = ProcessSettings(environment=environment, threads=torch.get_num_threads())
        pickled_work = pickle_or_refuse(
            work,
            problem="The sweep's arguments cannot be sent to a trial's process",
            remedy="Put the data or the code in a file.",
        )
        job = _Job(pickled_work=pickled_work, output=output, settings=settings)

        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOAD)
        self.pipe, worker_end = context.Pipe()
        self._process = context.Process(target=_run_job, args=(job, worker_end), name="trial")
        with worker_end, main_script_hidden():
            self._process.start()
        assert self._process.pid is not None
        self._pid = self._process.pid

    @property
    def has_ended(self) -> bool:
        """Whether `result` would not wait. A dead process's pipe stays open if one of its children has inherited it."""
        return self.pipe.poll() or not psutil.pid_exists(self._pid)

    def ask_to_stop(self) -> None:
        """Have the process save its run and end."""
        with suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)

    def result(self) -> T:
        """Wait for the work to end, and return its result. Raise `Stopped` if it was stopped, or `TreadleError`."""
        outcome = None
        try:
            while not self.has_ended:
                self.pipe.poll(timeout=1)
            with suppress(EOFError, OSError):
                if self.pipe.poll():
                    outcome = self.pipe.recv()
            self._process.join(_EXIT_SECONDS)
        finally:
            self.kill()
        if outcome is None:
            raise _error_for_exit(self._process.exitcode or 0)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def kill(self) -> None:
        """End the process at once, with all that it has started."""
        with suppress(ProcessLookupError, PermissionError):  # macOS raises the second for a group of zombies.
            os.killpg(self._pid, signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        self.pipe.close()


def _error_for_exit(exit_code: int) -> BaseException:
    """Return the exception for a process that has sent no outcome. A negative code is the signal that killed it."""
    if -exit_code in stop_signals():
        return Stopped()
    if exit_code == -signal.SIGKILL:
        return TreadleError("Its process was killed by SIGKILL, as happens when the machine runs out of memory.")
    if exit_code < 0:
        return TreadleError(f"Its process was killed by {signal.Signals(-exit_code).name}.")
    return TreadleError(f"Its process exited with status {exit_code}.")


def _run_job(job: _Job, sweep: Connection) -> None:
    """Do the job's work, and send its result or its exception to the sweep."""
    os.setpgid(0, 0)  # Otherwise Ctrl-C would come twice: from the terminal, and from the sweep.
    threading.Thread(target=end_with_launcher, args=(sweep,), daemon=True).start()
    job.settings.apply()
    outcome: object
    try:
        if job.output:
            _print_into(job.output)
        outcome = pickle.loads(job.pickled_work)()
    except BaseException as error:
        outcome = _error_to_send(error)
    sys.stdout.flush()
    sweep.send(outcome)


def _print_into(path: Path) -> None:
    """Append all output of this process, and of those that it starts, to a file."""
    path.parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())


def _error_to_send(error: BaseException) -> BaseException:
    """Return one of treadle's own exceptions for this error. That of another kind is printed with its traceback."""
    if isinstance(error, TreadleError):
        return error
    was_signalled = isinstance(error, SystemExit) and error.code in [_SIGNALLED + number for number in stop_signals()]
    if was_signalled or isinstance(error, Stopped | KeyboardInterrupt):
        return Stopped()
    print(redact("".join(traceback.format_exception(error))), file=sys.stderr)
    return TreadleError(f"{type(error).__name__}: {first_line(error)}")
