"""Running a function on every rank. Unless torchrun or the caller has, this starts, watches and ends the ranks."""

import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import transformers

from treadle.distributed.joining import join_ranks, lost_contact, under_torchrun
from treadle.distributed.layout import Layout, given_ranks
from treadle.distributed.mesh import Mesh, join_mesh
from treadle.distributed.pickling import pickler
from treadle.errors import InputError, RankOutOfMemory, TreadleError
from treadle.internals.torch import COMPILER_MODULE
from treadle.signals import stop_signals, stop_signals_to

T = TypeVar("T")

_GRACE_SECONDS = 5  # after a failure, for the other ranks to end by themselves
# Imported once, in the process that every rank is forked from.
PRELOAD = ["treadle.run.language", "treadle.run.modules.fit", COMPILER_MODULE]


@dataclass(frozen=True)
class _Ending:
    result: Any = None
    error: BaseException | None = None
    secondary: bool = False  # it follows from another rank's ending


def spread(layout: Layout, device: torch.device, seconds: float, work: Callable[[Mesh], T]) -> T:
    """Run `work` on every rank. Returns this rank's result, or the first's where the ranks are started here."""

    def on_mesh() -> T:
        return work(join_mesh(layout, device.type, seconds))

    if layout == Layout():
        return work(Mesh())
    if dist.is_initialized():
        return on_mesh()
    if given_ranks():
        with under_torchrun(device.type, seconds):
            return on_mesh()
    return launch(layout.size, device.type, seconds, on_mesh)


def launch(size: int, device: str, seconds: float, work: Callable[[], T]) -> T:
    """Run `work()` in `size` new processes that share the default process group, and return the first's result."""
    try:
        job = pickler().dumps(work)
    except Exception as error:  # each type refuses in its own way
        raise InputError(
            f"The run's arguments cannot be sent to the ranks: {error}. Pass functions that make them, or use torchrun."
        ) from None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOAD)
    threads = int(os.environ.get("OMP_NUM_THREADS") or max(torch.get_num_threads() // size, 1))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
    verbosity, bars = transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled()
    processes: dict[Any, Any] = {}
    endings: dict[str, _Ending] = {}
    with tempfile.TemporaryDirectory(prefix="treadle-") as folder, _forwarding(processes) as signals:
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                inherit = partial(_inherit, environment, threads, verbosity, bars and not rank)
                join = partial(_join, folder, rank, size, device, seconds)
                process = context.Process(target=_rank, args=(rank, inherit, join, job, theirs), name=f"rank {rank}")
                process.start()
                theirs.close()
                processes[ours] = process
            endings = {} if signals else _watch(processes)
        finally:
            for pipe, process in processes.items():
                process.join(1 if process.name in endings else 0)
                process.kill()
                process.join()
                pipe.close()
    failed = sorted((ending for ending in endings.values() if ending.error), key=lambda ending: ending.secondary)
    would_restart = failed and isinstance(failed[0].error, RankOutOfMemory)
    if signals and (not endings or would_restart or (failed and failed[0].secondary)):
        raise KeyboardInterrupt if signals[0] == signal.SIGINT else SystemExit(128 + signals[0])
    if failed and failed[0].error is not None:
        raise failed[0].error
    return endings["rank 0"].result


def _watch(processes: dict[Any, Any]) -> dict[str, _Ending]:
    """How the ranks ended, in the order in which they did."""
    endings: dict[str, _Ending] = {}
    running, deadline = list(processes), None
    while running and (ready := wait(running, deadline and max(deadline - time.monotonic(), 0))):
        for pipe in (pipe for pipe in processes if pipe in ready):
            process = processes[pipe]
            running.remove(pipe)
            try:
                ending = pipe.recv()
            except (EOFError, OSError):
                process.join(_GRACE_SECONDS)
                code = process.exitcode or 0
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                error = TreadleError(f"The process of {process.name} {how}. The same command continues the run.")
                ending = _Ending(error=error, secondary=-code in stop_signals())
            endings[process.name] = ending
            # The first rank has the logs to close, so a stop does not hurry it.
            if isinstance(ending.error, Exception) or (ending.error and process.name == "rank 0"):
                deadline = deadline or time.monotonic() + _GRACE_SECONDS
    return endings


@contextmanager
def _forwarding(processes: dict[Any, Any]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        for process in processes.values():
            if process.exitcode is None:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    with stop_signals_to(forward):
        yield received


def _inherit(environment: dict[str, str], threads: int, verbosity: int, bars: bool) -> None:
    """Give a rank the launcher's settings as they are now. The fork server has those of its own start."""
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity(verbosity)
    if not bars:
        transformers.logging.disable_progress_bar()


def _rank(rank: int, inherit: Callable[[], None], join: Callable[[], None], job: bytes, pipe: Any) -> None:
    os.setpgid(0, 0)  # or Ctrl-C would come twice: from the terminal, and from the launcher
    threading.Thread(target=_end_with_launcher, args=(pipe,), daemon=True).start()
    inherit()
    try:
        join()
        result = pickle.loads(job)()
        ending = _Ending(None if rank else result)
    except (TreadleError, SystemExit, KeyboardInterrupt) as error:
        ending = _Ending(error=error)
    except BaseException as error:
        contact = lost_contact(error, rank)
        told = contact or TreadleError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
        ending = _Ending(error=told, secondary=contact is not None)
    sys.stdout.flush()
    pipe.send(ending)


def _join(folder: str, rank: int, size: int, device: str, seconds: float) -> None:
    join_ranks(dist.FileStore(f"{folder}/store", size), rank, size, rank, device, seconds)


def _end_with_launcher(pipe: Any) -> None:
    wait([pipe])  # the launcher never writes, so this is its end closing
    os.killpg(0, signal.SIGKILL)
