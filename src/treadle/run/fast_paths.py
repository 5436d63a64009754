"""Choosing the fastest way to run each of a task's models. Every path that is left out is announced."""

from dataclasses import replace

import torch

from treadle import fallbacks
from treadle.errors import require
from treadle.inference.native.probe import fallback_reason
from treadle.model import routing
from treadle.model.backbone import Model
from treadle.model.capabilities import NONE, Capabilities
from treadle.model.forward import compiled, half
from treadle.model.forward.compiled_blocks import can_compile, compile_blocks
from treadle.model.forward.logprob_model import PACKING, LogProbModel
from treadle.model.forward.speed import fuse_layers
from treadle.model.images.probe import vision_of
from treadle.model.images.vision import Vision
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.prepare import checkpoint_activations
from treadle.model.probing.probe import capabilities_of
from treadle.tasks.options import LanguageOptions, replays_routing
from treadle.tasks.task import POLICY, REFERENCE, ModelRole, Task

_NOT_WHOLE = "they have recurrences, several attentions, image masks, experts not in bfloat16, or cp or ep inside"


def on_fastest_paths(
    task: Task[LanguageOptions], roles: dict[str, ModelRole], dtype: torch.dtype, aux_loss_weight: float
) -> dict[str, LogProbModel]:
    device, compiling, models = task.context.device, _compiles(task), {}
    cuda = device.type == "cuda"
    for name, role in roles.items():
        can = _in_this_run(_announced(role.model, device), role.model, task, dtype)
        if task.options.activation_checkpointing and can != can.checkpointed():
            fallbacks.fell_back("Prefix sharing", "on the fallback it does not work with --activation_checkpointing")
            can = can.checkpointed()
        if vision := vision_of(role.model, task.context.tokenizer):
            can = _with_images(can, vision)
        fast = can.packing
        models[name] = LogProbModel(
            role.model,
            can,
            flex=fast and cuda,
            compiled=fast and cuda and compiling,
            scalar=has_scalar_head(role.model),
            device=device,
            dropout=role.dropout,
            temperature=role.temperature,
            teacher=role.teacher,
            vision=vision,
            aux_loss_weight=aux_loss_weight if name == POLICY else 0.0,
        )
        if replays_routing(task.options) and name in (POLICY, REFERENCE):
            _replay_routing(models[name])
        if task.options.activation_checkpointing:
            checkpoint_activations(role.model)
        if fast and not compiling:  # the probe ran them too
            fuse_layers(role.model, device)
        elif compiling and fast and cuda and not can.compiles:
            fallbacks.fell_back("Compiling whole layers", _NOT_WHOLE)
            models[name].compiled_code.append(compile_blocks(role.model))
        elif task.options.compile and compiling and not (fast and cuda):
            models[name].compiled_code.append(compile_blocks(role.model))
    if cuda or dtype == torch.bfloat16:
        bare = {name: role.model for name, role in roles.items()}
        keep_in_precision(bare, dtype, device, task.context.mesh.layout.splits)
    return models


def compiles_whole_layers(task: Task[LanguageOptions], model: Model, can: Capabilities, dtype: torch.dtype) -> bool:
    """Return whether this model's layers are compiled whole when the task runs on CUDA."""
    wanted = task.options.compile is not False and not _compile_conflict(task.options)
    return wanted and can.packing and _in_this_run(can, model, task, dtype).compiles


def _in_this_run(can: Capabilities, model: Model, task: Task[LanguageOptions], dtype: torch.dtype) -> Capabilities:
    layout = task.context.mesh.layout
    has_experts = any(map(half.is_expert_stack, model.modules()))
    experts_loop = has_experts and dtype != torch.bfloat16  # the compiler cannot follow that loop's backward pass
    return replace(can, compiles=can.compiles and layout.cp == layout.ep == 1 and not experts_loop)


def _announced(model: Model, device: torch.device) -> Capabilities:
    """The model's capabilities. Says which it lacks, and why."""
    name, can = type(model).__name__, capabilities_of(model, device)
    if not can.packing:
        how = "one sample at a time" + can.sharing * ", with prefixes shared through its own cache"
        fallbacks.fell_back(PACKING, f"{name} takes the fallback path, {how}: {can.why_not}")
    elif not can.chunks:
        lacking = "Cutting long samples" if can.sharing else "Prefix sharing"
        fallbacks.fell_back(lacking, f"with it, {name} fails its check: {can.why_not}")
    if not can.head:
        fallbacks.fell_back("The chunked output head", f"it was not found to give {name}'s own logits")
    return can


def _with_images(can: Capabilities, vision: Vision) -> Capabilities:
    if not (vision.packs and can.packing and can.head):
        return replace(NONE, head=can.head)
    if vision.bidirectional:
        fallbacks.fell_back("Cutting long samples", "an image's tokens see each other in both directions")
    return replace(can, chunks=False, compiles=False) if vision.bidirectional else can


def _replay_routing(wrapper: LogProbModel) -> None:
    """The reference does so too: under LoRA it may be the policy itself, and the KL between them starts at 0."""
    slow = not wrapper.capabilities.packing or fallback_reason(wrapper.model, wrapper.device)
    reason = "the model takes the fallback path" if slow else routing.obstacle(wrapper.model)
    require(not reason, f"--rollout.reuse_routing cannot work: {reason}.")
    wrapper.replays_routing = bool(routing.watch_routers(wrapper.model))
    fallbacks.ran(routing.PATH)


def _compiles(task: Task[LanguageOptions]) -> bool:
    options, device = task.options, task.context.device
    if not (device.type == "cuda" if options.compile is None else options.compile):
        return False
    reason = _compile_conflict(options)
    if not reason and device.type != "cuda" and not can_compile(device):  # on CUDA, the first layer tells
        reason = "it does not work on this machine"
    if reason:
        fallbacks.fell_back(compiled.PATH, reason)
    return not reason


def _compile_conflict(options: LanguageOptions) -> str | None:
    if replays_routing(options):
        return "it does not work with --rollout.reuse_routing"
    return None


def keep_in_precision(models: dict[str, Model], dtype: torch.dtype, device: torch.device, sharded: bool) -> None:
    for name, model in models.items():
        half.group_experts(model, dtype, device)
        if dtype != torch.float32:
            half.skip_adapter_casts(model)
            if name != POLICY and not sharded and not any(weight.requires_grad for weight in model.parameters()):
                half.narrow_reference(model, [other for other in models.values() if other is not model], dtype)
