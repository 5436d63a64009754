"""Joining the default process group, in a rank that treadle or torchrun has started."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from treadle.errors import InputError, TreadleError, require

_REPORT_SECONDS = 2  # how long the first rank that failed is given to print its error


def join_ranks(store: dist.Store, *, rank: int, size: int, local_rank: int, device: str, timeout: float) -> None:
    """Start the default process group, in which a rank waits for another for at most `timeout` seconds."""
    backend = "gloo"
    if device == "cuda":
        gpus = torch.cuda.device_count()
        require(local_rank < gpus, f"More ranks were started on this machine than its {gpus} GPUs.")
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"  # Offloaded gradients are summed on the host.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout))


def lost_contact(error: BaseException, rank: int) -> TreadleError | None:
    """Return an error for the user if this one only shows that another rank has died or cannot be reached."""
    from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    if not (from_gloo or isinstance(error, dist.DistError)):
        return None
    # gloo writes "[file:line] The cause. This is typically caused by ...".
    first_line = str(error).partition("\n")[0]
    after_location = first_line.partition("] ")[2]
    cause = after_location.partition(". This is")[0] or type(error).__name__
    return TreadleError(f"Rank {rank} lost contact with another rank ({cause}). The same command continues the run.")


@contextmanager
def under_torchrun(device: str, timeout: float) -> Iterator[None]:
    """Join torchrun's process group for the block. Of the ranks that fail, only the first reports its error."""
    rank = int(os.environ["RANK"])
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    store = None
    try:
        torchrun_store, _, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
        # torchrun's store outlives a restart, with the dead ranks' addresses in it, so each attempt needs keys of its
        # own. torchrun's count of restarts cannot be their prefix, because it differs between machines.
        prefix = _announce_prefix(torchrun_store, size, timeout) if rank == 0 else _ask_for_prefix(torchrun_store, rank)
        store = dist.PrefixStore(prefix, torchrun_store)
        join_ranks(store, rank=rank, size=size, local_rank=local_rank, device=device, timeout=timeout)
        yield
    except Exception as error:
        contact_error = lost_contact(error, rank)
        if contact_error is not None:
            raise contact_error from None
        another_failed_first = store is not None and store.add("errors", 1) > 1
        if another_failed_first:
            time.sleep(_REPORT_SECONDS)  # torchrun ends every rank as soon as one has exited.
            raise SystemExit(2 if isinstance(error, InputError) else 1) from None
        raise


def _announce_prefix(store: dist.Store, size: int, timeout: float) -> str:
    """On the first rank, choose a new key prefix, and return it once every other rank has confirmed that it has it."""
    prefix = uuid.uuid4().hex
    deadline = time.monotonic() + timeout
    while True:
        waiting = [rank for rank in range(1, size) if not store.check([f"{prefix}/knows/{rank}"])]
        if not waiting:
            return prefix
        if time.monotonic() > deadline:
            raise TreadleError(f"Rank {waiting[0]} did not start within --parallel.timeout, which is {timeout:g} s.")
        # A request may be left over from an earlier attempt, so a rank is answered until it confirms.
        for rank in waiting:
            request = store.get(f"treadle/asks/{rank}").decode()
            store.set(f"treadle/answer/{request}", prefix)
        time.sleep(0.05)


def _ask_for_prefix(store: dist.Store, rank: int) -> str:
    """On any rank but the first, return the key prefix that the first rank has chosen for this attempt."""
    request = uuid.uuid4().hex
    store.set(f"treadle/asks/{rank}", request)
    prefix = store.get(f"treadle/answer/{request}").decode()
    store.set(f"{prefix}/knows/{rank}", "")
    return prefix
