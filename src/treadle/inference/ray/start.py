"""Starts the Ray workers, and gives each its share of the hardware."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.distributed.pickling import pickler
from treadle.engine.engine import Engine
from treadle.engine.hardware import gpu_names
from treadle.errors import require
from treadle.inference.options import SyncOptions, WorkerOptions
from treadle.inference.ray.cluster import connected
from treadle.inference.ray.pool import WorkerPool
from treadle.inference.ray.worker import WorkerSetup


@contextmanager
def started_workers(
    options: WorkerOptions,
    sync: SyncOptions,
    engine: Engine,
    model: tuple[PreTrainedModel, PreTrainedTokenizerBase],
    scratch: Path,
    check_stop: Callable[[], None],
    *,
    compiles: bool,
) -> Iterator[WorkerPool]:
    """Yield a pool of workers that lasts as long as the block.

    `model` is a weightless copy of the policy, and its tokenizer. `scratch` is the folder for --sync.method files.
    """
    device = engine.device.type
    with ExitStack() as stack:
        if not options.ray_address and engine.mesh.ranks.size == 1 and "NCCL_SOCKET_IFNAME" not in os.environ:
            stack.enter_context(patch.dict(os.environ, NCCL_SOCKET_IFNAME="lo"))
        ray, is_local = stack.enter_context(connected(options.ray_address))

        # A local Ray knows nothing of the GPUs that the trainer uses, so we choose the workers'. A cluster does that.
        gpus: Sequence[str | None] = [None] * options.count
        gpus_from_ray = 0
        if device == "cuda" and is_local:
            local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", engine.mesh.layout.size))
            gpus = _spare_gpus(ranks=local_ranks, workers=options.count)
        elif device == "cuda":
            gpus_from_ray = 1

        threads = torch.get_num_threads()
        if device == "cpu" and is_local and "OMP_NUM_THREADS" not in os.environ:
            threads = stack.enter_context(_sharing_cores(options))

        setup = WorkerSetup(
            model=pickler().dumps(model),
            device="cpu" if device == "mps" else device,
            dtype=engine.dtype,
            threads=threads,
            cache_bytes=options.cache_bytes,
            compiles=compiles,
        )
        pool = WorkerPool(
            ray,
            [replace(setup, gpu=gpu) for gpu in gpus],
            gpus_from_ray=gpus_from_ray,
            sync=sync,
            scratch=scratch,
            check_stop=check_stop,
            timeout=options.timeout,
        )
        yield stack.enter_context(closing(pool))


@contextmanager
def _sharing_cores(options: WorkerOptions) -> Iterator[int]:
    """Yield the threads of each worker. A trainer that runs at the same time keeps as many, until the block ends."""
    all_threads = torch.get_num_threads()
    processes = options.count + 1 if options.overlaps_training else options.count
    threads = max(all_threads // processes, 1)
    if options.overlaps_training:
        torch.set_num_threads(threads)
    try:
        yield threads
    finally:
        torch.set_num_threads(all_threads)


def _spare_gpus(*, ranks: int, workers: int) -> list[str]:
    """Return a GPU for each worker, as CUDA_VISIBLE_DEVICES names it. The trainer's ranks have the first ones."""
    names = gpu_names()
    require(
        ranks + workers <= len(names),
        f"{ranks} ranks and {workers} workers need a GPU each, and this machine has {len(names)}. "
        "Use fewer, or put the workers on a cluster with --rollout.ray_address.",
    )
    return names[ranks : ranks + workers]
