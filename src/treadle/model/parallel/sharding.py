"""Shards a model's weights with PyTorch's FSDP2, so that the ranks' gradients are summed and not averaged."""

from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.overrides import TorchFunctionMode

from treadle.distributed.host_collectives import AllGather, ReduceScatter
from treadle.distributed.mesh import Mesh
from treadle.engine.narrowing import narrowed
from treadle.errors import require
from treadle.internals.torch import hide_fsdp_from_the_compiler, replace_fsdp_cast
from treadle.model.experts.listed import has_listed_experts
from treadle.model.loading.lora import is_dora_layer
from treadle.model.quantized import is_quantized


def shard_layer(
    layer: nn.Module,
    mesh: Mesh,
    *,
    device: torch.device,
    dtype: torch.dtype,
    ignored: set[nn.Parameter],
    keep_weights: bool,
) -> None:
    """Shard one layer but for its `ignored` weights. With `keep_weights`, it stays gathered after a forward pass."""
    precision = _precision(layer, device, dtype)
    sharded = _shard(
        layer, mesh, device, ignored_params=ignored, mp_policy=precision, reshard_after_forward=not keep_weights
    )
    if precision.param_dtype:
        replace_fsdp_cast(sharded, narrowed)
    if has_listed_experts(layer):
        # An expert may have a gradient on some ranks only, so the others send zeros. If no rank has used it, the engine
        # drops the sum.
        require(hasattr(sharded, "set_reduce_scatter_unused_params"), "Sharding this model needs torch 2.13.")
        sharded.set_reduce_scatter_unused_params(True)


def shard_root(root: nn.Module, mesh: Mesh, *, device: torch.device, ignored: set[nn.Parameter]) -> None:
    """Shard what is left after the layers. The embedding and the head are sharded together, since they may be tied."""
    _shard(root, mesh, device, ignored_params=ignored)


def _shard(module: nn.Module, mesh: Mesh, device: torch.device, **settings: Any) -> FSDPModule:
    if mesh.layout.offload:
        settings["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
    with _IntegersStayFrozen():
        sharded = fully_shard(module, mesh=mesh.submesh("dp"), **settings)
    hide_fsdp_from_the_compiler(module)
    sharded.set_gradient_divide_factor(1.0)  # A loss is already divided by a count of the global batch.
    sharded.set_force_sum_reduction_for_comms(True)
    if device.type == "cpu" and mesh.layout.shards > 1:
        # These two have the methods that FSDP calls, but not its private base classes.
        sharded.set_custom_all_gather(AllGather())  # type: ignore[arg-type]
        sharded.set_custom_reduce_scatter(ReduceScatter())  # type: ignore[arg-type]
    return sharded


def _precision(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> MixedPrecisionPolicy:
    """Return the policy that gathers a layer in the matmuls' type, where that is possible.

    Otherwise autocast makes a copy of each whole weight, which stays until the backward pass.
    """
    if dtype == torch.float32:
        return MixedPrecisionPolicy()
    if is_quantized(layer):  # Its matrices are small already, and torch 2.11 would cast their codes.
        return MixedPrecisionPolicy()
    if any(is_dora_layer(module) for module in layer.modules()):  # 16 bits would round its magnitudes' updates away.
        return MixedPrecisionPolicy()
    has_layer_norm = any(isinstance(module, nn.LayerNorm) for module in layer.modules())
    if device.type == "cpu" and has_layer_norm:  # The CPU's LayerNorm takes no weights narrower than its input.
        return MixedPrecisionPolicy()
    return MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)


class _IntegersStayFrozen(TorchFunctionMode):
    """torch 2.11's FSDP makes each shard a trainable parameter at first, which a quantised weight's codes cannot be."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and not args[0].is_floating_point():
            return args[0]
        return func(*args, **kwargs or {})
