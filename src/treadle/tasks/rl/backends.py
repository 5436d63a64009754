"""Builds an RL task's rollout backend (in this process, on Ray workers or on a server) and its environments."""

from contextlib import closing
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from treadle.data.formats.chat import prompt_tokens
from treadle.inference import sync
from treadle.inference.gap import GapCheck
from treadle.inference.native.cache import training_bytes
from treadle.inference.native.sampler import NativeSampler
from treadle.inference.ray.cluster import require_ray
from treadle.inference.ray.start import started_workers
from treadle.inference.sampler import Sampling
from treadle.inference.service import InferenceService
from treadle.rollout.backends.backend import RolloutBackend
from treadle.rollout.backends.in_process import InProcessBackend
from treadle.rollout.backends.remote import RemoteBackend
from treadle.rollout.background import BackgroundLoop
from treadle.rollout.envs import user_class
from treadle.rollout.envs.environment import Environments
from treadle.rollout.envs.tools import Tools
from treadle.rollout.options import RolloutOptions
from treadle.rollout.user_code import UserFiles
from treadle.tasks.options import ReinforcementOptions
from treadle.tasks.task import POLICY, Context, LoadedModels

if TYPE_CHECKING:
    from treadle.inference.servers.server import HttpServer


def check_sampler(options: ReinforcementOptions) -> None:
    """Refuse a missing Ray or an unfit server before the weights load."""
    if options.rollout.workers:
        require_ray()
    if options.rollout.url:
        _server_class(options.rollout).check(options.rollout.of_server(), options.sync)


def _server_class(options: RolloutOptions) -> "type[HttpServer]":
    return resolve_name(f"treadle.inference.servers.{options.backend}:{options.backend.capitalize()}Server")


def environments_of(options: RolloutOptions, files: UserFiles) -> Environments | None:
    """What gives each rollout its environment; None where a rollout is a single reply, or an agent's."""
    given = options.tools if isinstance(options.tools, list | tuple) else [options.tools] * bool(options.tools)
    functions = [files.named(each, "--rollout.tools") for each in given]
    if options.environment:
        return Environments(user_class.environment_factory(options.environment, functions, options.tool_timeout, files))
    tools = Tools(functions, options.tool_timeout)
    return Environments(lambda: tools) if functions else None


def in_process_backend(
    context: Context,
    models: LoadedModels,
    rollout: RolloutOptions | None = None,
    environments: Environments | None = None,
) -> InProcessBackend:
    """The backend that samples from the policy in the trainer's own ranks. `context.resources` closes it."""
    engine, weightless, rollout = models.engine, models.weightless, rollout or RolloutOptions()
    model = engine.models[POLICY].model if weightless is None else weightless.to(engine.device)
    sampler = NativeSampler(
        model,
        context.tokenizer,
        cache_bytes=rollout.cache_bytes,
        compile=models.compiles,
        check_stop=context.check_stop,
        held_bytes=partial(_held_bytes, models),
    )
    background, onload = _background_loop(context, environments), partial(models.offload.use, POLICY)
    return InProcessBackend(
        engine, POLICY, sampler, weightless, background, onload, rollout.multi_turn, not rollout.agent
    )


def _held_bytes(models: LoadedModels) -> int:
    """Return what this rank's device holds beside the sampler: its shards of all models, and any gathered copy."""
    engine = models.engine
    weights = {weight for model in engine.models.values() for weight in model.parameters()}
    held = training_bytes(weight for weight in weights if weight.device.type == engine.device.type)
    if models.weightless is not None:
        held += sum(weight.nbytes for weight in models.weightless.parameters())
    return held


def _background_loop(context: Context, environments: Environments | None) -> BackgroundLoop:
    loop = BackgroundLoop(context.check_stop, environments.close_all if environments else None)
    return context.resources.enter_context(closing(loop))


def open_backend(
    task_options: ReinforcementOptions,
    context: Context,
    models: LoadedModels,
    sampling: Sampling,
    environments: Environments | None,
) -> tuple[RolloutBackend, GapCheck | None]:
    """The rollout backend, and for a server the check of its log-probs. `context.resources` closes the backend."""
    rollout, options, ranks = task_options.rollout, task_options.sync, context.mesh.ranks
    engine, weightless, free_memory = models.engine, models.weightless, partial(models.offload.use, POLICY)
    if not rollout.remote:
        return in_process_backend(context, models, rollout, environments), None
    assert context.folder is not None
    folder = context.folder / sync.FOLDER
    service = cast(InferenceService, None)  # only the first rank has one, and only it makes calls
    if ranks.first and rollout.workers:
        sent = (weightless, context.tokenizer)
        workers = started_workers(
            rollout.of_workers(), options, engine, sent, folder / "outbox", context.check_stop, compiles=models.compiles
        )
        service = context.resources.enter_context(workers)
    elif ranks.first:
        server = _server_class(rollout)(
            rollout.of_server(), weightless, context.tokenizer, folder / "outbox", context.check_stop
        )
        service = context.resources.enter_context(closing(server))
    background = _background_loop(context, environments)
    prompt = prompt_tokens(context.tokenizer, "Once upon a time, there was")
    gap = GapCheck(engine, POLICY, sampling, prompt, rollout.max_gap, options.verify) if rollout.url else None
    weights = sync.WeightSync(engine, POLICY, service, options, folder, free_memory)
    return RemoteBackend(service, weights, gap, background, ranks, context.state, rollout.server_sleeps), gap
