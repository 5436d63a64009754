"""Starting the Ray workers, each with its share of the hardware."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from treadle.distributed.pickling import pickler
from treadle.engine.engine import Engine
from treadle.errors import require
from treadle.inference.options import SyncOptions, WorkerOptions
from treadle.inference.ray.cluster import connected
from treadle.inference.ray.pool import WorkerPool
from treadle.inference.ray.worker import WorkerSetup
from treadle.model.backbone import Model


@contextmanager
def started_workers(
    options: WorkerOptions,
    sync: SyncOptions,
    engine: Engine,
    model: tuple[Model, Any],
    scratch: Path,
    check_stop: Callable[[], None],
    *,
    compiles: bool,
) -> Iterator[WorkerPool]:
    """A pool that lasts as long as the block. `model` is a weightless copy of the policy, and its tokenizer."""
    count, device, threads = options.count, engine.device.type, torch.get_num_threads()
    with ExitStack() as stack:
        if not (options.ray_address or engine.mesh.ranks.size > 1):
            stack.enter_context(patch.dict(os.environ, {"NCCL_SOCKET_IFNAME": "lo", **os.environ}))
        ray, local = stack.enter_context(connected(options.ray_address))
        gpus: list[Any] = [None] * count
        if device == "cuda" and local:
            gpus = _spare_gpus(int(os.environ.get("LOCAL_WORLD_SIZE", engine.mesh.layout.size)), count)
        if device == "cpu" and local and "OMP_NUM_THREADS" not in os.environ:
            stack.callback(torch.set_num_threads, threads)
            threads = max(threads // (count + options.overlaps_training), 1)
            if options.overlaps_training:
                torch.set_num_threads(threads)
        pickled, device = pickler().dumps(model), "cpu" if device == "mps" else device
        setups = [
            WorkerSetup(pickled, device, engine.dtype, threads, options.cache_bytes, gpu, compiles) for gpu in gpus
        ]
        gpus_each = int(device == "cuda" and not local)
        yield stack.enter_context(
            closing(WorkerPool(ray, setups, gpus_each, sync, scratch, check_stop, options.timeout))
        )


def _spare_gpus(ranks: int, count: int) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(number) for number in range(torch.cuda.device_count())]
    require(
        ranks + count <= len(names),
        f"{ranks} ranks and {count} workers need a GPU each, and this machine has {len(names)}. "
        "Use fewer, or put the workers on a cluster with --rollout.ray_address.",
    )
    return names[ranks : ranks + count]
