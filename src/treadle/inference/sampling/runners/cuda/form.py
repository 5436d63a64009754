"""The form in which the CUDA runner wants its weights."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from treadle import fallbacks
from treadle.inference.sampling.runners.weights import SamplingCopy
from treadle.model.fused.lora import is_linear_lora
from treadle.model.loading.lora import has_lora

MERGED = "merged LoRA"


@dataclass(frozen=True)
class CudaForm:
    """A `MatmulForm` that launches the fewest kernels: all is merged and stacked, and autocast has nothing to cast."""

    dtype: torch.dtype | None
    packs = False

    def wants_copy(self, layer: nn.Module, *, is_stacked: bool) -> bool:
        return is_stacked or is_linear_lora(layer)

    def type_of(self, module: nn.Module, weight: nn.Parameter) -> torch.dtype:
        has_stacked_experts = any(own.ndim == 3 for own in module.parameters(recurse=False))
        if self.dtype and (has_stacked_experts or isinstance(module, nn.Linear | Conv1D)):
            return self.dtype
        return weight.dtype


def report_merging(model: PreTrainedModel, copy: SamplingCopy) -> None:
    """Tell the run whether the copy has merged the model's adapter, and if not, why."""
    if copy.has_merged:
        fallbacks.ran(MERGED)
    elif has_lora(model):
        reason = "it is not on plain linear layers" if copy.had_room else "a merged copy would not fit"
        fallbacks.fell_back(MERGED, f"{reason}, so the sampler runs the adapter beside the weights")
