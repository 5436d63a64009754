"""Applying a layout to a language model, one layer at a time, so that no device ever holds the whole."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.overrides import TorchFunctionMode

from treadle import fallbacks
from treadle.distributed.host_collectives import AllGather, ReduceScatter
from treadle.distributed.layout import Layout
from treadle.distributed.mesh import Mesh
from treadle.engine.hardware import return_freed_memory, total_memory
from treadle.engine.mesh_engine import PartialGrads
from treadle.errors import require
from treadle.internals.torch import hide_fsdp_from_the_compiler
from treadle.model.backbone import Model, layers_of
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.loading.prepare import settle
from treadle.model.parallel import context, experts, sequence, tensor_parallel, vocabulary
from treadle.model.parallel.stages import Stages, runs_in_stages, stage_bounds
from treadle.model.probing.probe import capabilities_of
from treadle.model.quantized import is_quantized

_KEPT_SHARE = 0.1


def obstacles(skeleton: Callable[[], Model]) -> Callable[[Layout], str | None]:
    """A function that says why a layout does not suit the model. The model needs no weights."""
    model = cache(skeleton)
    stageable = cache(lambda: runs_in_stages(model()))

    def obstacle(layout: Layout) -> str | None:
        if layout.ep > 1 and (reason := experts.obstacle(model(), layout)):
            return reason
        if layout.tp == layout.pp == layout.cp == 1:
            return None
        can = capabilities_of(model(), torch.device("cpu"))
        if not (can.packing and can.head):
            why = can.why_not or "its output head is of an unknown kind"
            return f"the model needs a fallback ({why}), so only --parallel.dp and --parallel.replicas can spread it"
        depth = len(layers_of(model()))
        if layout.stages > depth:
            return f"it has {layout.stages} pipeline stages, and the model only {depth} layers"
        if layout.pp > 1 and not stageable():
            return "more than hidden states passes between the model's layers, so it cannot be cut into stages"
        reason = tensor_parallel.obstacle(model(), layout.tp) if layout.tp > 1 else None
        return reason or (context.obstacle(model(), layout.cp, layout.tp) if layout.cp > 1 else None)

    return obstacle


def place(wrapper: LogProbModel, mesh: Mesh, dtype: torch.dtype) -> PartialGrads:
    """Leave this rank's part of the model on its device. Its weights may still be on the disk, in the stored type."""
    model, layout, device = wrapper.model, mesh.layout, wrapper.device
    inside = set(layers_of(model).parameters()) if layout.pp == 1 else set()
    early = tuple(name for name, weight in wrapper.named_parameters() if weight in inside)[::-1]
    if not layout.splits:
        wrapper.to(device)
        return PartialGrads(early=early)
    wrapper.split = context.TokenSplit(mesh.context)
    wrapper.keeps_gradients, wrapper.keeps_weights = kept_whole(
        model, layout, total_memory(device) // (layout.size if device.type == "cpu" else 1)
    )
    split = set[nn.Parameter]()  # the experts
    if layout.shards > 1:
        # Carried keys would take one rank's backward pass through frozen layers, and not another's.
        model.enable_input_require_grads()
    tied = frozenset[str]()
    if layout.pp > 1:
        wrapper.stages = Stages(model, stage_bounds(model, layout.stages), mesh.stages)
        tied = _names(wrapper, wrapper.stages.tied)
        wrapper.stages.tied.clear()

    def shard(module: nn.Module, **settings: Any) -> None:
        if layout.offload:
            settings["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        with _IntegersStayFrozen():
            sharded: Any = fully_shard(module, mesh=mesh.devices["dp"], ignored_params=split, **settings)
        hide_fsdp_from_the_compiler(module)
        sharded.set_gradient_divide_factor(1.0)  # a loss is already divided by the global batch's count
        sharded.set_force_sum_reduction_for_comms(True)
        if module is not wrapper and any(isinstance(part, nn.ModuleList) for part in module.modules()):
            # Such a list may be of experts, and one that got no token has a gradient on some ranks only.
            require(hasattr(sharded, "set_reduce_scatter_unused_params"), "Sharding this model needs torch 2.13.")
            sharded.set_reduce_scatter_unused_params(True)
        if device.type == "cpu" and layout.shards > 1:
            sharded.set_custom_all_gather(AllGather())
            sharded.set_custom_reduce_scatter(ReduceScatter())

    layers, summed = layers_of(model), frozenset[str]()
    settle(set(model.parameters()) - set(layers.parameters()), model.storage, device)
    for buffer in model.buffers():
        buffer.data = buffer.data.to(device)
    blocks = _split_outside_blocks(wrapper, mesh.devices["tp"]) if layout.tp > 1 else None
    for layer in (layer for layer in layers if any(True for _ in layer.parameters())):
        settle(layer.parameters(), model.storage, device)
        if layout.tp > 1:
            summed |= _names(wrapper, tensor_parallel.split_layer(model, layer, mesh.devices["tp"], blocks))
        if layout.ep > 1:
            split |= experts.split_experts(layer, mesh)
        if layout.sharded:
            shard(layer, mp_policy=_precision(layer, device, dtype), reshard_after_forward=not wrapper.keeps_weights)
        return_freed_memory()
    if layout.sharded:
        shard(wrapper)  # the embeddings and the head, which may be one weight
        wrapper.sharded = True
        own: list[Any] = [layer for layer in layers if isinstance(layer, FSDPModule)]
        for layer, following in pairwise(own) if device.type == "cuda" and layout.pp == 1 else ():
            layer.set_modules_to_forward_prefetch([following])
    return PartialGrads(summed, tied, early)


class _IntegersStayFrozen(TorchFunctionMode):
    """torch 2.11's FSDP makes each shard a trainable parameter at first, which a quantised weight's codes cannot be."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **kwargs or {})


def _split_outside_blocks(wrapper: LogProbModel, ranks: Any) -> set[nn.Module] | None:
    """Split the vocabulary and the sequence, where the model allows. Returns what `split_layer` takes as `summed`."""
    model = wrapper.model
    if tables := vocabulary.tables_to_split(model):
        wrapper.vocabulary = vocabulary.split_vocabulary(tables, ranks)
        fallbacks.ran(vocabulary.PATH)
    elif wrapper.stages is None or wrapper.stages.at_an_end:
        fallbacks.fell_back(vocabulary.PATH, "an adapter or new tokens' rows train in the embedding or the head")
    if not tensor_parallel.takes_split_sequence(model):
        fallbacks.fell_back(sequence.PATH, "the model's layers need all tokens outside their attention and MLP")
        return None
    blocks = tensor_parallel.summed_blocks(model)
    sequence.split_sequence(model, sequence.OverRanks(ranks), blocks)
    fallbacks.ran(sequence.PATH)
    return blocks


def kept_whole(model: Model, layout: Layout, memory: float) -> tuple[bool, bool]:
    """Whether a rank's memory lets the gradients, and the weights, stay whole for a step, and so travel only once."""
    if layout.shards == 1 or layout.pp > 1 or layout.offload:
        return False, False
    trained = 4 * sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    whole = sum(weight.numel() * model.storage.dtype_of(weight).itemsize for weight in model.parameters())
    return 0 < trained <= _KEPT_SHARE * memory, trained > 0 and whole <= _KEPT_SHARE * memory


def _names(module: nn.Module, weights: set[nn.Parameter]) -> frozenset[str]:
    return frozenset(name for name, weight in module.named_parameters() if weight in weights)


def _precision(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> MixedPrecisionPolicy:
    """Gather in the matmuls' type. Autocast's own copy of a weight would stay, whole, until the backward pass."""
    if is_quantized(layer):
        return MixedPrecisionPolicy()  # its matrices are small already, and torch 2.11 would cast their codes
    if dtype == torch.float32 or (device.type == "cpu" and any(isinstance(m, nn.LayerNorm) for m in layer.modules())):
        return MixedPrecisionPolicy()  # the CPU's LayerNorm takes no weights narrower than its input
    return MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
