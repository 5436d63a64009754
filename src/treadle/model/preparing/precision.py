"""Keeps work and weights in 16 bits where autocast alone would leave them in float32."""

from collections.abc import Iterable

import torch
from torch import nn
from transformers import PreTrainedModel

from treadle.model.experts.grouped import is_expert_stack


def skip_adapter_casts(model: PreTrainedModel) -> None:
    """Stop peft from casting each adapter's input up to float32, since autocast would cast it straight back."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def cast_frozen_matrices(model: PreTrainedModel, others: Iterable[PreTrainedModel], dtype: torch.dtype) -> None:
    """Hold a frozen model's matrices in the type that each matmul casts them to anyway, so that no result changes.

    Weights that it shares with the `others` stay as they are. So do its embeddings, whose type is that of the residual
    stream.
    """
    kept: set[nn.Parameter] = set()
    for other in others:
        kept.update(other.parameters())
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            kept.update(module.parameters())

    for module in model.modules():
        if not (isinstance(module, nn.Linear) or is_expert_stack(module)):
            continue
        for weight in module.parameters(recurse=False):
            if weight not in kept and weight.ndim > 1 and weight.is_floating_point():
                weight.data = weight.data.to(dtype)
