"""The private names of torch that treadle uses."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

# What a checkpoint's index names, beside the records of torch.distributed.checkpoint.metadata.
CHECKPOINT_INDEX_HELPERS = ("torch.serialization._get_layout", "torch.distributed.checkpoint.filesystem._StorageInfo")
COMPILER_MODULE = "torch._dynamo"  # it takes seconds to import


# Modules


def parameter_slots(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Return the module's own parameters by name, including those that are None, such as a missing bias."""
    return dict(module._parameters)


def child_slots(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the module's children by name, including those that are None or that appear twice."""
    return dict(module._modules)


def persistent_buffer_slots(module: nn.Module) -> list[str]:
    """Return the names of the module's own buffers that belong in a checkpoint, including those that are None."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def shallow_copy(
    module: nn.Module,
    *,
    parameters: Mapping[str, Tensor | None] | None = None,
    children: Mapping[str, nn.Module | None] | None = None,
) -> Any:
    """Return a module that shares everything with this one, except that it may have other parameters or children."""
    clone = copy.copy(module)
    if parameters is not None:
        vars(clone)["_parameters"] = dict(parameters)
    if children is not None:
        vars(clone)["_modules"] = dict(children)
    return clone


def put_in_parameter_slot(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Make the module read this tensor as its parameter. Unlike `setattr`, it takes the result of an operation."""
    vars(module)["_parameters"][name] = tensor


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


# Operations


def edit_count(tensor: Tensor) -> int:
    """Return how often autograd has seen the tensor change in place. It misses edits through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def norms_of(tensors: Sequence[Tensor]) -> Tensor:
    """Return the Euclidean norm of each tensor, in a few launches for all of them."""
    return torch.stack(torch._foreach_norm(list(tensors)))


def multiply_each(tensors: Sequence[Tensor], factor: float) -> None:
    torch._foreach_mul_(list(tensors), factor)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless the condition holds, without waiting for the device."""
    torch._assert_async(condition, message)


def pack_linear_weight(weight: Tensor, *, rows: int) -> Tensor:
    """Return a copy of a linear layer's weight in the layout that oneDNN prefers for inputs of this many rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def linear_with_packed_weight(x: Tensor, packed: Tensor) -> Tensor:
    """Return `x @ weight.T`, for the result of `pack_linear_weight` and a matrix `x` of the same type."""
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


# The three functions below use plain bytes, and not the quantised dtypes that torch has deprecated.


def quantize_vectors(vectors: Tensor) -> Tensor:
    """Turn each float32 row into a byte for each number, followed by the row's scale and minimum in float32."""
    return torch.ops.quantized.embedding_bag_byte_prepack(vectors)


def dequantize_vectors(quantized: Tensor) -> Tensor:
    """Return the float32 rows that the result of `quantize_vectors` stands for."""
    return torch.ops.quantized.embedding_bag_byte_unpack.default(quantized)


def weighted_sums_of_vectors(quantized: Tensor, indices: Tensor, starts: Tensor, factors: Tensor) -> Tensor:
    """Return sums of `factors[i] * quantized[indices[i]]`. Sum n takes the i from `starts[n]` to `starts[n + 1]`."""
    # Keywords would take half as long again. The last argument says that `starts` also has the end of the last sum.
    operation = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
    return operation(quantized, indices, starts, False, 0, False, factors, None, True)


# Devices


def cpu_multiplies_bfloat16() -> bool:
    """Return whether oneDNN can use bfloat16 instructions here. Without those, torch only emulates such matmuls."""
    has_amx = torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
    if not (has_amx or torch.cpu._is_avx512_bf16_supported()):
        return False
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def configure_allocator(settings: str) -> None:
    """Apply settings in the form of PYTORCH_ALLOC_CONF, which torch may have read already."""
    torch._C._accelerator_setAllocatorSettings(settings)


# The compiler


@contextmanager
def compiling_for_every_length() -> Iterator[None]:
    """Set the compiler so that one graph serves every length, and so that any failure comes in the forward pass."""
    import torch._functorch.config
    import torch.fx.experimental._config

    with (
        # FlexAttention cannot compile a soft cap that is a symbol. A hook that is added later must not be skipped.
        torch._dynamo.config.patch(specialize_float=True, recompile_limit=64, skip_nnmodule_hook_guards=False),
        # A length that happens to equal the model's width must not be taken for it.
        torch.fx.experimental._config.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # The backward pass is compiled now, where a failure can still fall back.
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def refusing_to_recompile() -> AbstractContextManager[Any]:
    """Inside the block, a compiled function that would need one more graph raises a `recompile_error()`."""
    return torch._dynamo.config.patch(error_on_recompile=True)


def recompile_error() -> type[Exception]:
    return torch._dynamo.exc.RecompileError


def hide_fsdp_from_the_compiler(module: nn.Module) -> None:
    """Dynamo makes a symbol of every number on a module that FSDP has marked, and then cannot compile the head size.

    The mark is for compiling across FSDP's hooks. A layer's `forward` is compiled between them, on whole weights.
    """
    for part in module.modules():
        vars(part).pop("_is_fsdp_managed_module", None)


def replace_fsdp_cast(module: Any, cast: Callable[[Tensor, torch.dtype], Tensor]) -> None:
    """Make FSDP cast this sharded module's weights with `cast` before it gathers them. Other modules are unaffected.

    FSDP's public hook for this needs a subclass of Tensor, which optimizers and checkpoints would then have to know.
    """
    from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_param

    class OwnCast(_fsdp_param.FSDPParam):
        has_own_cast = True

        @property
        def all_gather_inputs(self) -> list[Tensor]:
            shard = self._sharded_param_data.to(self.device, non_blocking=True)
            return [cast(shard, self.param_dtype or shard.dtype)]

    group = module._get_fsdp_state()._fsdp_param_group
    if group is None:  # All of the module's weights are left out of the sharding.
        return
    for parameter in group.fsdp_params:
        parameter.__class__ = OwnCast
    stock = _fsdp_collectives._get_param_all_gather_inputs
    if not isinstance(stock, partial):
        _fsdp_collectives._get_param_all_gather_inputs = partial(_all_gather_inputs, stock)


def _all_gather_inputs(stock: Callable[..., list[list[Tensor]]], parameters: Sequence[Any]) -> list[list[Tensor]]:
    """FSDP's own function casts all shards at once, and so passes over each one's `all_gather_inputs`."""
    if any(hasattr(parameter, "has_own_cast") for parameter in parameters):
        return [parameter.all_gather_inputs for parameter in parameters]
    return stock(parameters)


# Ranks


def shard_bounds(tensor: Any) -> tuple[slice, ...]:
    """Return where this rank's shard of a DTensor lies in the whole tensor."""
    [chunk] = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def join_fake_ranks(rank: int, size: int) -> None:
    """Make this process one rank of a default process group whose other ranks do not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore  # the import registers the backend

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)


def separate_group(store: dist.Store, rank: int, size: int, *, host: str, nccl: bool, timeout: timedelta) -> Any:
    """Return a process group that has nothing to do with the default one. Over gloo, it listens on `host`."""
    backends: Any = dist
    if nccl:
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return backends.ProcessGroupNCCL(store, rank, size, options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = timeout
    options._devices = [backends.ProcessGroupGloo.create_device(hostname=host)]
    return backends.ProcessGroupGloo(store, rank, size, options)
