"""Running a function on every rank. Unless torchrun or the caller has, this starts, watches and ends the ranks."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import TypeVar

import torch
import torch.distributed as dist

from treadle.distributed.joining import under_torchrun
from treadle.distributed.layout import Layout, given_ranks
from treadle.distributed.mesh import Mesh, join_mesh
from treadle.distributed.pickling import pickle_or_refuse
from treadle.distributed.rank_process import Job, ProcessSettings, RankOutcome, run_rank
from treadle.errors import RankOutOfMemory, TreadleError
from treadle.host import limit_threads_to_cpu_quota
from treadle.internals.torch import COMPILER_MODULE
from treadle.signals import stop_signals, stop_signals_to

T = TypeVar("T")

_GRACE_SECONDS = 5  # how long the other ranks are given to end by themselves after one has failed
# These modules are imported once, in the process that every rank is forked from.
PRELOAD = ["treadle.run.language", "treadle.run.modules.fit", COMPILER_MODULE]


@dataclass(frozen=True)
class _StartedRank:
    """A rank's process, and the pipe on which it will send its outcome."""

    number: int
    process: BaseProcess
    pipe: Connection


def run_on_ranks(layout: Layout, device: torch.device, timeout: float, work: Callable[[Mesh], T]) -> T:
    """Run `work` on every rank of the layout, and return this rank's result.

    If nothing has started the ranks, they are launched from here, and the result is the first rank's. A rank waits
    for another for at most `timeout` seconds.
    """

    def work_on_mesh() -> T:
        return work(join_mesh(layout, device.type, timeout))

    limit_threads_to_cpu_quota()
    if layout == Layout():
        return work(Mesh())
    if dist.is_initialized():
        return work_on_mesh()
    if given_ranks():
        with under_torchrun(device.type, timeout):
            return work_on_mesh()
    return launch(layout.size, device.type, timeout, work_on_mesh)


def launch(size: int, device: str, timeout: float, work: Callable[[], T]) -> T:
    """Run `work()` in `size` new processes that share the default process group, and return the first one's result."""
    pickled_work = pickle_or_refuse(
        work,
        problem="The run's arguments cannot be sent to the ranks",
        remedy="Pass functions that make them, or use torchrun.",
    )
    ranks: list[_StartedRank] = []
    outcomes: dict[int, RankOutcome] = {}
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder, _forwarding_signals(ranks) as signals:
        job = Job(
            pickled_work=pickled_work,
            size=size,
            device=device,
            timeout=timeout,
            store_path=f"{folder}/store",
            settings=ProcessSettings(environment=_rank_environment(), threads=_threads_per_rank(size)),
        )
        try:
            for number in range(size):
                ranks.append(_start_rank(number, job))
            if not signals:
                outcomes = _wait_for_outcomes(ranks)
        finally:
            for rank in ranks:
                if rank.number in outcomes:
                    rank.process.join(timeout=1)
                rank.process.kill()
                rank.process.join()
                rank.pipe.close()
    _raise_if_failed(outcomes, signals)
    return outcomes[0].result


def _rank_environment() -> dict[str, str]:
    """Return this process's environment, in which gloo and NCCL use loopback unless the user has chosen otherwise."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}


def _threads_per_rank(size: int) -> int:
    chosen_by_user = os.environ.get("OMP_NUM_THREADS")
    if chosen_by_user:
        return int(chosen_by_user)
    return max(torch.get_num_threads() // size, 1)


def _start_rank(number: int, job: Job) -> _StartedRank:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    launcher_end, rank_end = context.Pipe()
    process = context.Process(target=run_rank, args=(number, job, rank_end), name=f"rank {number}")
    process.start()
    rank_end.close()
    return _StartedRank(number, process, pipe=launcher_end)


def _wait_for_outcomes(ranks: Sequence[_StartedRank]) -> dict[int, RankOutcome]:
    """Return the ranks' outcomes in the order in which they came. After a failure, wait only briefly for the rest."""
    outcomes: dict[int, RankOutcome] = {}
    deadline = None
    while len(outcomes) < len(ranks):
        running = [rank for rank in ranks if rank.number not in outcomes]
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready_pipes = wait([rank.pipe for rank in running], timeout)
        if not ready_pipes:
            break
        for rank in running:
            if rank.pipe not in ready_pipes:
                continue
            outcome = _receive_outcome(rank)
            outcomes[rank.number] = outcome
            failed = isinstance(outcome.error, Exception)
            # When another rank stops, the first is not hurried, because it has the logs to close.
            first_rank_stopped = rank.number == 0 and outcome.error is not None
            if deadline is None and (failed or first_rank_stopped):
                deadline = time.monotonic() + _GRACE_SECONDS
    return outcomes


def _receive_outcome(rank: _StartedRank) -> RankOutcome:
    """Return the outcome that the rank has sent, or describe its death if it has sent none."""
    with suppress(EOFError, OSError):
        return rank.pipe.recv()
    rank.process.join(_GRACE_SECONDS)
    exit_code = rank.process.exitcode or 0  # A negative code is the number of the signal that killed the process.
    how = f"was killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with status {exit_code}"
    error = TreadleError(f"The process of rank {rank.number} {how}. The same command continues the run.")
    return RankOutcome(error=error, secondary=-exit_code in stop_signals())


def _raise_if_failed(outcomes: Mapping[int, RankOutcome], signals: Sequence[int]) -> None:
    """Raise the exception that best explains why the job did not finish. Return if it did."""
    if signals and not outcomes:  # The signal came while the ranks were starting.
        raise _exception_for_signal(signals[0])
    failures = [outcome for outcome in outcomes.values() if outcome.error is not None]
    if not failures:
        return
    primary_failures = [failure for failure in failures if not failure.secondary]
    cause = (primary_failures or failures)[0]
    # The caller restarts a job that ran out of memory, which it must not do once it has been told to stop.
    if signals and (cause.secondary or isinstance(cause.error, RankOutOfMemory)):
        raise _exception_for_signal(signals[0])
    assert cause.error is not None
    raise cause.error


def _exception_for_signal(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def _forwarding_signals(ranks: Sequence[_StartedRank]) -> Iterator[list[int]]:
    """Inside the block, pass stop signals on to the ranks that have started. Yield the list of the signals received."""
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for rank in ranks:
            if rank.process.pid is not None and rank.process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(rank.process.pid, number)

    with stop_signals_to(forward):
        yield received
