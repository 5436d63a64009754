"""Chooses the parallel layout of a language task, and calls a function on each rank of that layout."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from treadle import notices
from treadle.distributed.launch import run_on_ranks
from treadle.distributed.layout import Layout, choose_layout, given_ranks
from treadle.distributed.mesh import Mesh
from treadle.engine.hardware import choose_device
from treadle.errors import require
from treadle.model.preparing.placement import layout_check
from treadle.report.library_bars import library_bars
from treadle.run import base_model
from treadle.tasks.options import LanguageOptions, is_reinforcement

T = TypeVar("T")


def call_on_ranks(options: LanguageOptions, work: Callable[[Mesh], T]) -> T:
    """Call `work` on every rank that the options ask for, and return its result. One rank runs in this process."""
    with library_bars(options.log.level):
        device = choose_device(options.device)
        if options.model_in_memory:
            _require_one_process(options, device)
            return work(Mesh())
        layout = layout_of_run(options, device)
        return run_on_ranks(layout, device, options.parallel.timeout, work)


def layout_of_run(options: LanguageOptions, device: torch.device) -> Layout:
    """Return the layout that the options ask for. Refuse one that the model or the machine cannot have."""
    objection_of_model = layout_check(partial(base_model.skeleton, options))
    offloads_models = getattr(options, "offload", False)  # Only the tasks with several models have this flag.

    def objection(layout: Layout) -> str | None:
        if layout.splits and offloads_models:
            return "--offload moves whole models, and a model that is split over ranks needs --parallel.offload instead"
        return objection_of_model(layout)

    # Rollout workers on this machine take a GPU each. Those on a Ray cluster take none of this machine's.
    local_workers = 0
    if is_reinforcement(options) and not options.rollout.ray_address:
        local_workers = options.rollout.workers
    return choose_layout(options.parallel, device, objection, spare_gpus=local_workers)


def _require_one_process(options: LanguageOptions, device: torch.device) -> None:
    """Refuse several ranks and shards for a model that was passed from Python. Warn if it leaves GPUs idle."""
    parallel = options.parallel
    degrees = (parallel.dp or 1, parallel.cp, parallel.ep, parallel.replicas, parallel.tp, parallel.pp)
    launched_ranks = given_ranks() or 1
    remedy = "Save it with save_pretrained(), and pass its folder as the model"
    require(
        max(degrees) == 1 and launched_ranks == 1 and not parallel.offload,
        f"A model in memory trains whole, in this process: other ranks and shards are loaded from files. {remedy}.",
    )
    if parallel.dp is None and device.type == "cuda" and torch.cuda.device_count() > 1:
        notices.warn("one GPU", f"A model in memory trains on one GPU. {remedy} to use them all.")
