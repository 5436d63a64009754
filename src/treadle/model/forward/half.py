"""On a GPU, the places where autocast alone would leave work or weights in float32."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from treadle import fallbacks
from treadle.engine.hardware import autocast_kind
from treadle.model.backbone import Model

EXPERTS = "grouped matmul"
_GROUPING_GPUS = (9, 10)  # major compute capabilities


def skip_adapter_casts(model: Model) -> None:
    """peft casts each adapter's input up to its float32 weights, and autocast would cast it straight back."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def is_expert_stack(module: nn.Module) -> bool:
    return {"is_transposed", "num_experts"} <= vars(module).keys()  # as transformers marks them


def group_experts(model: Model, dtype: torch.dtype, device: torch.device) -> None:
    """Run each layer's experts as two grouped matmuls in 16 bits, and tell the run if torch has no such kernel."""
    stacks = [module for module in model.modules() if is_expert_stack(module)]
    reason = _why_experts_loop(dtype, device) if stacks else None
    if reason:
        fallbacks.fell_back(EXPERTS, f"{reason}, so the experts run one by one")
    if dtype != torch.float32:
        for stack in stacks:
            stack.forward = MethodType(_experts, stack)  # with a partial, each layer would be compiled on its own


def _why_experts_loop(dtype: torch.dtype, device: torch.device) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] not in _GROUPING_GPUS:
        return "torch has that kernel only for Hopper and Blackwell data-centre GPUs"
    return None if dtype == torch.bfloat16 else "it needs --precision bfloat16"


def _experts(module: nn.Module, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    from transformers.integrations.moe import grouped_mm_experts_forward

    kind = autocast_kind(hidden_states)
    if not torch.is_autocast_enabled(kind):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    dtype = torch.get_autocast_dtype(kind)
    # A compiled layer is first checked against this function uncompiled, which records the path.
    if not torch.compiler.is_compiling() and not _why_experts_loop(dtype, hidden_states.device):
        fallbacks.ran(EXPERTS)
    stand_in: Any = _Cast(module, dtype)
    return grouped_mm_experts_forward(stand_in, hidden_states, *args, **kwargs)


class _Cast:
    """A module whose weights are cast as they are read. Autocast does not know the grouped matmul."""

    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        self._module = module
        self._dtype = dtype

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._module, name)
        return value.to(self._dtype) if isinstance(value, Tensor) else value


def narrow_reference(model: Model, others: Iterable[Model], dtype: torch.dtype) -> None:
    """Hold a frozen model's matmul weights in the type that they are cast to anyway, so that no result changes."""
    kept = {weight for other in others for weight in other.parameters()}
    kept |= {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for module in model.modules():
        grouped = getattr(vars(module).get("forward"), "__func__", None) is _experts
        if isinstance(module, nn.Linear) or grouped:
            for weight in set(module.parameters(recurse=False)) - kept:
                if weight.ndim > 1 and weight.is_floating_point():
                    weight.data = weight.data.to(dtype)
