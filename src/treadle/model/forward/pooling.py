"""Lets an encoder's own head work on a packed row.

A stock head takes a batch of [samples, tokens, width], and reads each sample's first token, or the mean of its tokens.
So somewhere before the head, the packed row of [1, tokens, width] becomes such a batch, in which each sample has only
that one vector. All that comes later runs unchanged.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from treadle.model.backbone import has_weights, layers_of
from treadle.model.replacing import Forward


@dataclass(frozen=True, kw_only=True)
class Pooling:
    """Says at which module's output a packed row is pooled, and how. A probe finds what suits a model."""

    path: str  # below the last layer if `in_last_layer` is set, and else below the model's body
    in_last_layer: bool = False
    mean: bool = False  # whether a sample's vector is the mean of its tokens, and not its first token

    def module_in(self, model: PreTrainedModel) -> nn.Module:
        root = layers_of(model)[-1] if self.in_last_layer else model.base_model
        return root.get_submodule(self.path)


def poolings_to_try(model: PreTrainedModel) -> Iterator[Pooling]:
    """Yield the earliest places first. After the last attention, only the tokens that the head reads need computing."""
    layers = layers_of(model)
    if layers:
        for name, part in layers[-1].named_children():
            if has_weights(part):
                yield Pooling(path=name, in_last_layer=True)
        yield Pooling(path="", in_last_layer=True)
    if hasattr(model.base_model, "encoder"):  # ALBERT runs one layer many times.
        yield Pooling(path="encoder")
    yield Pooling(path="", mean=True)


@dataclass(frozen=True)
class Pool:
    """Wraps a module's `forward` for one micro-batch, and pools the hidden states in its output."""

    pooling: Pooling
    starts: Tensor  # [samples]; where each begins in the row
    lengths: Tensor  # [samples]

    def __call__(self, forward: Forward, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if isinstance(output, ModelOutput):
            output.last_hidden_state = self._pooled(output.last_hidden_state)
            return output
        if isinstance(output, tuple):
            return (self._pooled(output[0]), *output[1:])
        return self._pooled(output)

    def _pooled(self, hidden: Tensor) -> Tensor:
        """Turn [1, tokens, width] into [samples, 1, width]."""
        row = hidden.squeeze(0)
        if not self.pooling.mean:
            return row.index_select(0, self.starts)[:, None]
        sample_of_token = torch.repeat_interleave(self.lengths, output_size=len(row))
        zeros = row.new_zeros(len(self.lengths), row.shape[1], dtype=torch.float32)
        means = zeros.index_add(0, sample_of_token, row.float()) / self.lengths[:, None]
        return means.to(row.dtype)[:, None]
