"""The form in which the plain runner wants its weights, and how much memory their copies may take."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from treadle.engine.working_copies import autocast_dtype
from treadle.inference.sampling import budget
from treadle.inference.sampling.runners.stacking import base_layer
from treadle.model.backbone import tower_weights
from treadle.model.cpu import packed
from treadle.model.cpu.matmul import HALF_TYPES
from treadle.model.fused.lora import is_linear_lora

_ACTIVATION_BYTES = 1 << 29  # A micro-batch's activations take at least about so much, even in a small model.


@dataclass(frozen=True)
class PlainForm:
    """A `MatmulForm` that copies a matrix only to merge its adapter or to pack it. Stacking alone gains too little.

    Any other matrix is the model's own, or in 16 bits the working copy that training reads too. On a CPU, all that
    lies between the matmuls is float32.
    """

    dtype: torch.dtype | None
    packs: bool
    # Inference mode is a little faster, but in it autocast casts the weights that reach it anew at every step.
    allows_inference_mode: bool
    towers: set[nn.Parameter]  # The runner takes its images from the model itself, so these matrices are not copied.

    @classmethod
    def of(cls, model: PreTrainedModel) -> "PlainForm":
        """Return the form for the present autocast state. A 16-bit model on a CPU runs as it would under autocast."""
        device = model.device
        dtype = autocast_dtype(device)
        if dtype is None and device.type == "cpu" and _is_held_in_16_bits(model):
            dtype = model.dtype
        packs = device.type == "cpu" and dtype is not None and packed.is_usable(dtype)
        has_gpt2_layers = any(isinstance(module, Conv1D) for module in model.modules())
        autocast_casts_weights = dtype is not None and (device.type != "cpu" or has_gpt2_layers)
        return cls(
            dtype=dtype, packs=packs, allows_inference_mode=not autocast_casts_weights, towers=tower_weights(model)
        )

    def wants_copy(self, layer: nn.Module, *, is_stacked: bool) -> bool:
        if base_layer(layer).weight in self.towers:
            return False
        return self.packs or is_linear_lora(layer)

    def type_of(self, module: nn.Module, weight: nn.Parameter) -> torch.dtype:
        if not weight.is_cpu or weight.dtype not in HALF_TYPES:
            return weight.dtype
        is_large = weight.ndim > 1 and not isinstance(module, nn.Conv1d)
        return weight.dtype if is_large else torch.float32


def _is_held_in_16_bits(model: PreTrainedModel) -> bool:
    """Return whether all weights have 16 bits. A float32 run may hold some frozen ones so, and widen them for use."""
    return all(weight.dtype in HALF_TYPES for weight in model.parameters() if weight.is_floating_point())


def room_for_copies(model: PreTrainedModel, *, is_frozen: bool) -> int:
    """Return the bytes that the copies may take.

    Beside training, that is the memory of the gradients or of the activations, which do not exist while the sampler
    runs. So the copies do not raise the run's peak.
    """
    most = budget.kept_bytes(model.device)
    if is_frozen:
        return most
    gradient_bytes = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    return min(most, max(gradient_bytes, _ACTIVATION_BYTES))
