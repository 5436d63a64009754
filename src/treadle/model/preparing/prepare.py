"""The one function that changes a stock model for a run, and records which fast paths it will take."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from transformers import PreTrainedModel

from treadle import fallbacks
from treadle.distributed.layout import Layout
from treadle.distributed.mesh import Mesh
from treadle.errors import InputError
from treadle.model.attention.flex import Flex
from treadle.model.attention.flex_probe import probe_flex
from treadle.model.backbone import has_trained_weights
from treadle.model.compiled.blocks import can_compile, compile_blocks
from treadle.model.compiled.layers import PATH as COMPILE_PATH
from treadle.model.compiled.layers import compile_layers
from treadle.model.compiler import Compiled
from treadle.model.experts import routing
from treadle.model.experts.grouped import group_experts, is_expert_stack
from treadle.model.forward.capabilities import NONE, Capabilities
from treadle.model.forward.chunk_pass import PACKING
from treadle.model.forward.paths import ModelPaths
from treadle.model.head.chunked import part_rows
from treadle.model.head.softmax import CompiledSoftmax
from treadle.model.images.vision import Vision
from treadle.model.loading.scalar_head import is_encoder, labels_of
from treadle.model.preparing.capability_probe import capabilities_of, require_causal
from treadle.model.preparing.checkpointing import checkpoint_activations
from treadle.model.preparing.fusing import fuse_layers
from treadle.model.preparing.placement import choose_placement
from treadle.model.preparing.precision import cast_frozen_matrices, read_working_copies, skip_adapter_casts
from treadle.model.shape import shape_of


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """The settings that decide how one of a run's models is prepared."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of the matmuls
    mesh: Mesh = field(default_factory=Mesh)
    compile: bool | None = None  # With None, only a packed model on a GPU is compiled.
    activation_checkpointing: bool = False
    replay_routing: bool = False
    is_policy: bool = True
    other_models: Sequence[PreTrainedModel] = ()  # They may share frozen weights with this one.


def prepare_model(model: PreTrainedModel, preparation: Preparation, vision: Vision | None = None) -> ModelPaths:
    """Change the model in place, and return the paths that it takes. Each path that it cannot take is announced.

    The steps come in this order:

    1. A tiny model of the same architecture shows which fast paths give the stock results. The rest depends on that.
    2. The layers are compiled, or else fused. A compiler does better on the stock code than on fused steps.
    3. The experts are grouped. Adapters, and a frozen model's matrices, are kept in the run's precision. The
       layers are made to read their weights' working copies, unless they are fused and do so by themselves.
    4. Routing replay and activation checkpointing wrap whichever `forward` the steps above have left.
    5. The model's place among the ranks is chosen. The engine moves it there later, by `place`, since it must first
       list every weight.
    """
    device = preparation.device
    capabilities = _capabilities_in_this_run(model, preparation, vision)
    packs_on_gpu = capabilities.packing and device.type == "cuda"
    shape = shape_of(model.config)

    compiled_layers = None
    compiled_softmax = None
    packs_decoder_on_gpu = packs_on_gpu and not is_encoder(model)
    if _should_compile(preparation, packs_on_gpu=packs_decoder_on_gpu):
        compiled_layers = _compile(model, capabilities, packs_on_gpu=packs_decoder_on_gpu)
        if packs_decoder_on_gpu:
            compiled_softmax = CompiledSoftmax(part_rows(device, shape.vocabulary))
    elif capabilities.packing and capabilities.fuses:
        fuse_layers(model, device, preparation.dtype)

    if device.type == "cuda" or preparation.dtype == torch.bfloat16:
        group_experts(model, preparation.dtype, device)
    if preparation.dtype != torch.float32:
        _keep_in_16_bits(model, preparation)

    if labels_of(model) and device.type == "cpu" and preparation.mesh.devices is None:
        _use_sparse_gradient(model.get_input_embeddings())
    if preparation.replay_routing:
        _replay_routing(model, capabilities)
    if preparation.activation_checkpointing:
        checkpoint_activations(model)

    return ModelPaths(
        capabilities=capabilities,
        vision=vision,
        flex=Flex(device, shape.window, probe_flex) if packs_on_gpu else None,
        compiled_layers=compiled_layers,
        compiled_softmax=compiled_softmax,
        replays_routing=preparation.replay_routing,
        placement=choose_placement(model, preparation.mesh, device),
    )


def _can_compile_whole_layers(
    model: PreTrainedModel, capabilities: Capabilities, layout: Layout, dtype: torch.dtype
) -> bool:
    """Return whether this model's layers can be compiled whole on a GPU, under this layout and precision."""
    if not (capabilities.packing and capabilities.compiles):
        return False
    if layout.cp > 1 or layout.ep > 1:
        return False
    # In other types than bfloat16 the experts run in a loop, whose backward pass the compiler cannot follow.
    has_experts = any(is_expert_stack(module) for module in model.modules())
    return dtype == torch.bfloat16 or not has_experts


def _capabilities_in_this_run(model: PreTrainedModel, preparation: Preparation, vision: Vision | None) -> Capabilities:
    capabilities = capabilities_of(model, preparation.device)
    require_causal(model, capabilities)
    if is_encoder(model):
        _announce_unpacked_encoder(capabilities, type(model).__name__)
    else:
        _announce_missing(capabilities, type(model).__name__)
    compiles = _can_compile_whole_layers(model, capabilities, preparation.mesh.layout, preparation.dtype)
    capabilities = replace(capabilities, compiles=compiles)
    if preparation.activation_checkpointing and capabilities != capabilities.checkpointed():
        fallbacks.fell_back("Prefix sharing", "on the stock path it does not work with --activation_checkpointing")
        capabilities = capabilities.checkpointed()
    if vision:
        capabilities = _with_images(capabilities, vision)
    return capabilities


def _announce_unpacked_encoder(capabilities: Capabilities, name: str) -> None:
    if not capabilities.packing:
        how = "with a pass for each length that its samples have"
        fallbacks.fell_back(PACKING, f"{name} takes the stock path, {how}: {capabilities.why_not}")


def _announce_missing(capabilities: Capabilities, name: str) -> None:
    if not capabilities.packing:
        how = "one sample at a time"
        if capabilities.sharing:
            how += ", with prefixes shared through its own cache"
        fallbacks.fell_back(PACKING, f"{name} takes the stock path, {how}: {capabilities.why_not}")
    elif not capabilities.chunks:
        missing = "Cutting long samples" if capabilities.sharing else "Prefix sharing"
        fallbacks.fell_back(missing, f"with it, {name} fails its check: {capabilities.why_not}")
    if not capabilities.fuses:
        fallbacks.fell_back("Fusing layers", f"with it, {name} gives other results than its stock forward pass")
    if not capabilities.head:
        fallbacks.fell_back("The chunked output head", f"it was not found to give {name}'s own logits")


def _with_images(capabilities: Capabilities, vision: Vision) -> Capabilities:
    if not (vision.packs and capabilities.packing and capabilities.head):
        return replace(NONE, head=capabilities.head)
    if vision.bidirectional:
        fallbacks.fell_back("Cutting long samples", "an image's tokens see each other in both directions")
        return replace(capabilities, chunks=False, compiles=False)
    return capabilities


def _should_compile(preparation: Preparation, *, packs_on_gpu: bool) -> bool:
    if preparation.compile is None:
        return packs_on_gpu
    if not preparation.compile:
        return False
    # On a GPU, compiling the first layer shows whether the compiler works.
    if preparation.device.type == "cuda" or can_compile(preparation.device):
        return True
    fallbacks.fell_back(COMPILE_PATH, "it does not work on this machine")
    return False


def _compile(model: PreTrainedModel, capabilities: Capabilities, *, packs_on_gpu: bool) -> Compiled:
    if not packs_on_gpu:
        return compile_blocks(model)
    if capabilities.compiles:
        return compile_layers(model)
    fallbacks.fell_back(
        "Compiling whole layers",
        "they have recurrences, several attentions, image masks, experts not in bfloat16, or cp or ep inside",
    )
    return compile_blocks(model)


def _keep_in_16_bits(model: PreTrainedModel, preparation: Preparation) -> None:
    skip_adapter_casts(model)
    if not (preparation.is_policy or has_trained_weights(model) or preparation.mesh.layout.splits):
        cast_frozen_matrices(model, preparation.other_models, preparation.dtype)
    read_working_copies(model)


def _use_sparse_gradient(embedding: nn.Module) -> None:
    """Give a classifier's embedding a gradient for only the batch's rows. No output head shares its weight."""
    if type(embedding) is nn.Embedding and embedding.weight.dtype == torch.float32:
        embedding.sparse = True


def _replay_routing(model: PreTrainedModel, capabilities: Capabilities) -> None:
    reason = routing.why_not_replayable(model) if capabilities.packing else "the model takes the stock path"
    if reason:
        raise InputError(f"--rollout.reuse_routing cannot work: {reason}.")
    routing.watch_routers(model)
    fallbacks.ran(routing.PATH)
