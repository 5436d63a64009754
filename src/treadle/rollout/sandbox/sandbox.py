"""Runs programs in the sandbox under their limits, and tells a failure of the sandbox from one of the program."""

import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import psutil

from treadle.errors import InputError, TreadleError, require
from treadle.rollout.sandbox.options import SandboxOptions
from treadle.rollout.sandbox.process import Limit, Output, Program, SandboxedProcess

_ATTEMPTS = 3
_RETRY_SECONDS = 0.2
_POLL_SECONDS = 0.01
# Behind the CPU time stands a wall-clock limit of this many times as long, and this much more.
_WALL_FACTOR = 20
_WALL_MARGIN_SECONDS = 60
_HOW_TO_GET_ONE = (
    "Install bubblewrap 0.8 or newer and libseccomp: `apt install bubblewrap libseccomp2`, `dnf install bubblewrap "
    "libseccomp`, or without root `conda install -c conda-forge bubblewrap libseccomp`. The machine or container must "
    "also allow user namespaces, as docs/guides/unit-tests.md explains."
)


class SandboxError(TreadleError):
    """The sandbox itself has failed. That says nothing about a reply, so it must never become a reward."""


@dataclass
class Usage:
    """The time that one reply has taken, over all its programs. Setting `cancelled` ends them."""

    cancelled: threading.Event = field(default_factory=threading.Event)
    cpu_seconds: float = 0.0
    asleep_seconds: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of a run in the sandbox."""

    outputs: list[Output]  # one for each program
    passed_limit: Limit | None


class Sandbox:
    """Runs programs under these limits. The constructor refuses the flag `needed_by` where no sandbox works."""

    def __init__(self, limits: SandboxOptions, *, needed_by: str) -> None:
        self.limits = limits
        refusal = f"{needed_by} runs the model's code, which treadle does only in a sandbox"
        require(sys.platform == "linux", f"{refusal}, and that needs Linux. Use a Linux machine or virtual machine.")
        try:
            outcome = self._run_once([Program(code="pass")], Usage())
        except OSError as error:
            raise InputError(f"{refusal}, and none can be started here: {error}. {_HOW_TO_GET_ONE}") from error
        require(
            not outcome.passed_limit,
            f"Even an empty program passes the sandbox's limit on {outcome.passed_limit}. Raise it with --sandbox.*.",
        )
        (output,) = outcome.outputs
        require(output.status == 0, f"{refusal}, and Python fails there with status {output.status}. {output.stderr}")

    def thread_pool(self) -> ThreadPoolExecutor:
        """Return a pool that runs as many programs side by side as the cores and half of the free memory allow."""
        cores = len(os.sched_getaffinity(0))
        free_mb = psutil.virtual_memory().available / 2**20
        fitting = int(free_mb / 2 / (self.limits.memory_mb + self.limits.disk_mb))
        return ThreadPoolExecutor(max(1, min(cores, fitting)), thread_name_prefix="sandbox")

    def run(self, programs: Sequence[Program], usage: Usage) -> Outcome:
        """Run one program, or two that are joined by pipes, each in a new sandbox. Add their time to `usage`."""
        for _ in range(_ATTEMPTS):
            try:
                return self._run_once(programs, usage)
            except OSError as error:
                failure = error
                time.sleep(_RETRY_SECONDS)
        raise SandboxError(f"The sandbox failed {_ATTEMPTS} times in a row: {failure}") from failure

    def describe(self, limit: Limit) -> str:
        """Return the sentence that tells the user or the model of a limit that was passed."""
        if limit == "processes":
            return "The code tried to start another process, which is not allowed."
        amounts = {
            "time": f" ({self.limits.seconds:g} s)",
            "memory": f" ({self.limits.memory_mb:g} MB)",
            "disk": f" ({self.limits.disk_mb:g} MB)",
            "output": f" ({self.limits.output_mb:g} MB)",
        }
        return f"The code passed the limit on {limit}{amounts.get(limit, '')}."

    def _run_once(self, programs: Sequence[Program], usage: Usage) -> Outcome:
        with ExitStack() as resources:
            processes = self._start(programs, resources)
            passed_limit = self._watch(processes, usage)
            for process in processes:
                process.kill()
            return Outcome(outputs=[process.output() for process in processes], passed_limit=passed_limit)

    def _start(self, programs: Sequence[Program], resources: ExitStack) -> list[SandboxedProcess]:
        if len(programs) == 1:
            return [SandboxedProcess(programs[0], self.limits, resources, pipes=())]
        first, second = programs
        with ExitStack() as our_ends:  # Once these are closed, each program sees when the other exits.
            first_reads, second_writes = _pipe(our_ends)
            second_reads, first_writes = _pipe(our_ends)
            return [
                SandboxedProcess(first, self.limits, resources, pipes=(first_reads, first_writes)),
                SandboxedProcess(second, self.limits, resources, pipes=(second_reads, second_writes)),
            ]

    def _watch(self, processes: Sequence[SandboxedProcess], usage: Usage) -> Limit | None:
        """Wait until all processes have ended or a limit is passed. Time spent waiting for a core does not count."""
        cpu_seconds = 0.0
        asleep_seconds = 0.0
        passed_limit: Limit | None = None
        last_poll = time.monotonic()
        wall_seconds = 0.0
        while not passed_limit and not all(process.has_ended for process in processes):
            if usage.cancelled.wait(_POLL_SECONDS):
                raise CancelledError
            now = time.monotonic()
            interval = min(now - last_poll, 10 * _POLL_SECONDS)  # A long gap means that the whole job was suspended.
            last_poll = now
            wall_seconds += interval

            for process in processes:
                process.update()
                passed_limit = passed_limit or process.passed_limit()
            cpu_seconds = sum(process.cpu_seconds for process in processes)
            if not any(process.is_busy() for process in processes):
                is_over = all(process.has_ended for process in processes)
                if not is_over:
                    asleep_seconds += interval
            if max(usage.cpu_seconds + cpu_seconds, usage.asleep_seconds + asleep_seconds) > self.limits.seconds:
                passed_limit = "time"
            if wall_seconds > _WALL_FACTOR * self.limits.seconds + _WALL_MARGIN_SECONDS:
                if not all(process.has_begun for process in processes):
                    raise OSError(f"it did not start within {wall_seconds:.0f} s")
                passed_limit = "time"

        usage.cpu_seconds += cpu_seconds
        usage.asleep_seconds += asleep_seconds
        return passed_limit


def _pipe(resources: ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        resources.callback(os.close, end)
    return ends
