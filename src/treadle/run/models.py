"""From a model source to a task's prepared and probed models, and the engine that trains them."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

from treadle.engine.engine import Engine
from treadle.engine.hardware import choose_dtype, keep_freed_memory, limit_cpu_matmul_cache
from treadle.engine.mesh_engine import MeshEngine
from treadle.engine.offload import Offload
from treadle.engine.options import OptimOptions
from treadle.errors import require
from treadle.model.forward.micro_batcher import MicroBatcher
from treadle.model.loading.copies import weightless_copy
from treadle.model.loading.source import ModelSource
from treadle.model.parallel.placement import place
from treadle.run.fast_paths import on_fastest_paths
from treadle.run.sizing.hardware import Hardware
from treadle.run.sizing.sizes import Sizes, suited_budget
from treadle.tasks.options import LanguageOptions
from treadle.tasks.task import POLICY, LoadedModels, ModelBuilder, Task

logger = logging.getLogger(__name__)


def load_models(
    task: Task[LanguageOptions], source: ModelSource, optim: OptimOptions, budget: int | None, aux_loss_weight: float
) -> tuple[LoadedModels, MicroBatcher]:
    """Load the weights. `budget` is the tokens in a micro-batch, or None for what suits the device."""
    options, device, mesh = task.options, task.context.device, task.context.mesh
    dtype = choose_dtype(options.precision, device)
    limit_cpu_matmul_cache()
    builder = ModelBuilder(task, source, dtype)
    weightless = weightless_copy(builder.start) if task.needs_weightless_copy else None
    roles = task.models(builder)
    if options.quantize and not any(role.model.storage.quantize for role in roles.values()):
        require(
            task.has_reward_model,
            "--quantize holds frozen weights, and this run has none. For QLoRA, add --lora.rank 16.",
        )
    models = on_fastest_paths(task, roles, dtype, aux_loss_weight if task.trains else 0.0)

    def suited(*, compiles: bool) -> int:
        hardware = Hardware.here(device)
        sizes = None if compiles else Sizes(task, source, hardware, compiles=False)
        return suited_budget(task, source, hardware, [role.model for role in roles.values()], sizes)

    sized_here = device.type == "cuda" and options.micro_batch_tokens is None
    batcher = MicroBatcher(
        models,
        budget or mesh.ranks.decide(partial(suited, compiles=True)),
        shift=0 if task.scalar_head else 1,
        mesh=mesh,
        uncompiled_budget=partial(suited, compiles=False) if sized_here else None,
    )
    longest = task.longest_sample()
    if longest > batcher.budget and (mesh.layout.pp > 1 or not models[POLICY].capabilities.chunks):
        logger.warning(
            "%s, a sample is never cut into chunks. So a micro-batch may need memory for %d tokens, and not %d.",
            *("Under a pipeline" if mesh.layout.pp > 1 else "For this model", longest, batcher.budget),
        )

    kind: Any = Engine
    if mesh.devices is not None:
        kind = partial(MeshEngine, mesh=mesh, place=partial(place, mesh=mesh, dtype=dtype))
    engine = kind(
        models,
        batcher.forward,
        split=batcher.split,
        optim=replace(optim, freeze=[]),  # the builder has frozen them
        device=options.device,
        precision=options.precision,
        timers=task.context.timers,
        lr_factors={name: role.lr_factor for name, role in roles.items()},
    )
    if device.type == "cpu":
        keep_freed_memory(frugal=bool(options.quantize))
    offload = Offload(engine, enabled=getattr(options, "offload", False))
    return LoadedModels(engine, offload, weightless, compiles=options.compile is not False), batcher
