"""Applies a layout to a language model, one layer at a time, so that no device ever holds the whole model."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from treadle import fallbacks
from treadle.distributed.layout import Layout
from treadle.distributed.mesh import Mesh
from treadle.engine.allocators import return_freed_memory
from treadle.engine.hardware import total_memory
from treadle.engine.mesh_engine import PartialGrads
from treadle.model.backbone import has_weights, layers_of
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.paths import Placement
from treadle.model.head import vocabulary_split
from treadle.model.loading.scalar_head import is_encoder
from treadle.model.parallel import context, experts, sequence, sharding, tensor_parallel
from treadle.model.parallel.stages import Stages, runs_in_stages, stage_bounds
from treadle.model.preparing.build import materialize
from treadle.model.preparing.capability_probe import capabilities_of

_MOST_KEPT_SHARE = 0.1  # of a device's memory, for whole gradients, and again for whole weights


def layout_check(skeleton: Callable[[], PreTrainedModel]) -> Callable[[Layout], str | None]:
    """Return a function that says why a layout does not suit the model, or None if it does.

    `skeleton` builds the model without weights. It is called only if some layout needs a look at the model.
    """
    model = cache(skeleton)
    can_be_staged = cache(lambda: runs_in_stages(model()))

    def why_not(layout: Layout) -> str | None:
        if layout.ep > 1 and (reason := experts.why_not_splittable(model(), layout)):
            return reason
        if layout.tp == layout.pp == layout.cp == 1:
            return None
        if is_encoder(model()):
            return (
                "the model is an encoder, whose head reads a whole text, so only --parallel.dp and "
                "--parallel.replicas can spread it"
            )
        capabilities = capabilities_of(model(), torch.device("cpu"))
        if not (capabilities.packing and capabilities.head):
            cause = capabilities.why_not or "its output head is of an unknown kind"
            return (
                f"the model takes the stock path ({cause}), so only --parallel.dp and --parallel.replicas can spread it"
            )
        depth = len(layers_of(model()))
        if layout.stages > depth:
            return f"it has {layout.stages} pipeline stages, and the model only {depth} layers"
        if layout.pp > 1 and not can_be_staged():
            return "more than hidden states passes between the model's layers, so it cannot be cut into stages"
        if layout.tp > 1 and (reason := tensor_parallel.why_not_splittable(model(), layout.tp)):
            return reason
        if layout.cp > 1:
            return context.why_not_splittable(model(), layout.cp, layout.tp)
        return None

    return why_not


def choose_placement(model: PreTrainedModel, mesh: Mesh, device: torch.device) -> Placement:
    """Decide which part of the model and of each micro-batch this rank will have. The model is not changed yet."""
    layout = mesh.layout
    if not layout.splits:
        return Placement()

    stages = None
    if layout.pp > 1:
        stages = Stages(model, stage_bounds(model, layout.stages), own=mesh.stages)
    memory = total_memory(device)
    if device.type == "cpu":  # All ranks share the machine's memory.
        memory //= layout.size
    keeps_gradients, keeps_weights = kept_whole(model, layout, memory)
    return Placement(
        tokens=context.TokenSplit(mesh.context),
        stages=stages,
        vocabulary=_choose_vocabulary_split(model, mesh),
        sharded=layout.sharded,
        keeps_gradients=keeps_gradients,
        keeps_weights=keeps_weights,
    )


def kept_whole(model: PreTrainedModel, layout: Layout, memory: float) -> tuple[bool, bool]:
    """Return whether a rank's `memory` lets the gradients, and the weights, stay whole for a step under FSDP."""
    if layout.shards == 1 or layout.pp > 1 or layout.offload:
        return False, False
    gradient_bytes = 4 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    if not gradient_bytes:
        return False, False
    weight_bytes = sum(weight.numel() * model.storage.dtype_of(weight).itemsize for weight in model.parameters())
    allowed = _MOST_KEPT_SHARE * memory
    return gradient_bytes <= allowed, weight_bytes <= allowed


def place(wrapper: LogProbModel, mesh: Mesh, dtype: torch.dtype) -> PartialGrads:
    """Leave this rank's part of the model on its device, as `choose_placement` has decided.

    The weights may still be on the disk, in their stored type. The pipeline's cut comes first, so that other stages'
    layers are never read. Each layer is then read, split by tensor and expert parallelism, and sharded. FSDP comes
    last because it shards what the others have left.
    """
    model = wrapper.model
    placement = wrapper.paths.placement
    device = wrapper.device
    layout = mesh.layout
    backward_order = _layer_weights_last_first(wrapper) if layout.pp == 1 else ()
    if not layout.splits:
        wrapper.to(device)
        return PartialGrads(early=backward_order)

    if layout.shards > 1:
        # Otherwise carried keys would take one rank's backward pass through frozen layers, and not another's.
        model.enable_input_require_grads()
    tied: set[str] = set()
    if placement.stages:
        tied = _names_of(placement.stages.drop_other_stages(), wrapper)

    layers = layers_of(model)
    materialize(set(model.parameters()) - set(layers.parameters()), model.storage, device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    if placement.vocabulary:
        vocabulary_split.split_vocabulary(model, mesh.submesh("tp"))
    summed_blocks = None
    if layout.tp > 1:
        summed_blocks = _split_sequence(model, mesh.submesh("tp"))

    summed_across_tp: set[str] = set()
    split_experts: set[nn.Parameter] = set()
    for layer in layers:
        if not has_weights(layer):  # It stands in for a layer of another stage.
            continue
        materialize(layer.parameters(), model.storage, device)
        if layout.tp > 1:
            partial_weights = tensor_parallel.split_layer(model, layer, mesh.submesh("tp"), summed_blocks)
            summed_across_tp |= _names_of(partial_weights, wrapper)
        if layout.ep > 1:
            split_experts |= experts.split_experts(layer, mesh)
        if placement.sharded:
            sharding.shard_layer(
                layer, mesh, device=device, dtype=dtype, ignored=split_experts, keep_weights=placement.keeps_weights
            )
        return_freed_memory()

    if placement.sharded:
        sharding.shard_root(wrapper, mesh, device=device, ignored=split_experts)
        if device.type == "cuda" and layout.pp == 1:
            _prefetch_next_layers(layers)
    return PartialGrads(across_tp=frozenset(summed_across_tp), across_ends=frozenset(tied), early=backward_order)


def _choose_vocabulary_split(model: PreTrainedModel, mesh: Mesh) -> vocabulary_split.VocabularySplit | None:
    if mesh.layout.tp == 1:
        return None
    tables = vocabulary_split.tables_to_split(model)
    if not tables:
        fallbacks.fell_back(vocabulary_split.PATH, "an adapter or new tokens' rows train in the embedding or the head")
        return None
    fallbacks.ran(vocabulary_split.PATH)
    head = tables[-1]
    return vocabulary_split.VocabularySplit(mesh.submesh("tp"), size=len(head.weight))


def _split_sequence(model: PreTrainedModel, ranks: DeviceMesh) -> set[nn.Module] | None:
    """Apply sequence parallelism where the model allows it, and return the blocks whose outputs it sums."""
    if not tensor_parallel.takes_split_sequence(model):
        fallbacks.fell_back(sequence.PATH, "the model's layers need all tokens outside their attention and MLP")
        return None
    blocks = tensor_parallel.summed_blocks(model)
    sequence.split_sequence(model, sequence.OverRanks(ranks), blocks)
    fallbacks.ran(sequence.PATH)
    return blocks


def _prefetch_next_layers(layers: nn.ModuleList) -> None:
    sharded = [layer for layer in layers if isinstance(layer, FSDPModule)]
    for layer, following in pairwise(sharded):
        layer.set_modules_to_forward_prefetch([following])


def _layer_weights_last_first(wrapper: LogProbModel) -> tuple[str, ...]:
    """Return the names of the layers' weights, in the order in which a backward pass finishes their gradients."""
    in_layers = set(layers_of(wrapper.model).parameters())
    names = [name for name, weight in wrapper.named_parameters() if weight in in_layers]
    return tuple(reversed(names))


def _names_of(weights: set[nn.Parameter], module: nn.Module) -> set[str]:
    return {name for name, weight in module.named_parameters() if weight in weights}
