"""The process of one rank that treadle has launched itself: how it is set up, and how it reports its end."""

import os
import pickle
import signal
import sys
import threading
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import torch.distributed as dist
import transformers

from treadle.distributed.joining import join_ranks, lost_contact
from treadle.errors import TreadleError


@dataclass(frozen=True, kw_only=True)
class ProcessSettings:
    """The launcher's settings as they are now. A process is forked with those from the fork server's start."""

    environment: dict[str, str]
    threads: int
    transformers_verbosity: int = field(default_factory=transformers.logging.get_verbosity)
    progress_bars: bool = field(default_factory=transformers.logging.is_progress_bar_enabled)

    def apply(self) -> None:
        """Give the calling process these settings."""
        os.environ.clear()
        os.environ.update(self.environment)
        torch.set_num_threads(self.threads)
        transformers.logging.set_verbosity(self.transformers_verbosity)
        if not self.progress_bars:
            transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Job:
    """What the launcher gives to every rank."""

    pickled_work: bytes
    size: int  # the number of ranks
    device: str
    timeout: float  # in seconds
    store_path: str  # the file through which the ranks find each other
    settings: ProcessSettings


@dataclass(frozen=True)
class RankOutcome:
    """How a rank ended."""

    result: Any = None
    error: BaseException | None = None
    secondary: bool = False  # whether the error only follows from a stop signal or from another rank's failure


def run_rank(rank: int, job: Job, launcher: Connection) -> None:
    """Join the other ranks, run the job's work, and send its `RankOutcome` to the launcher."""
    os.setpgid(0, 0)  # Otherwise Ctrl-C would come twice: from the terminal, and from the launcher.
    threading.Thread(target=end_with_launcher, args=(launcher,), daemon=True).start()
    job.settings.apply()
    if rank > 0:
        transformers.logging.disable_progress_bar()
    try:
        store = dist.FileStore(job.store_path, job.size)
        join_ranks(store, rank=rank, size=job.size, local_rank=rank, device=job.device, timeout=job.timeout)
        work = pickle.loads(job.pickled_work)
        result = work()
        outcome = RankOutcome(result=result if rank == 0 else None)
    except (TreadleError, SystemExit, KeyboardInterrupt) as error:
        outcome = RankOutcome(error=error)
    except BaseException as error:
        contact_error = lost_contact(error, rank)
        if contact_error is None:
            outcome = RankOutcome(error=TreadleError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"))
        else:
            outcome = RankOutcome(error=contact_error, secondary=True)
    sys.stdout.flush()
    launcher.send(outcome)


def end_with_launcher(launcher: Connection) -> None:
    """Wait until the launcher has gone, and then kill this process with all those that it has started."""
    wait([launcher])  # The launcher never writes, so this returns only when its end of the pipe closes.
    os.killpg(0, signal.SIGKILL)
