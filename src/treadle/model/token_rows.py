"""Trains a few tokens' rows of a frozen embedding or output head, as peft's `trainable_token_indices` does.

peft's own layer copies the whole table in every forward pass. This one adds a small correction to the frozen result.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TokenRows(nn.Module):
    """An embedding or an output head whose row `ids[i]` is the frozen one plus `delta[i]`."""

    ids: Tensor
    _disable_adapters = False  # This has the same name and meaning as on peft's layers.

    def __init__(self, base_layer: nn.Embedding | nn.Linear, ids: Sequence[int], delta: nn.Parameter) -> None:
        """A tied embedding and head share one `delta`, [tokens, width]."""
        super().__init__()
        self.base_layer = base_layer
        self.delta = delta
        self.register_buffer("ids", torch.tensor(list(ids), device=delta.device), persistent=False)

    @property
    def weight(self) -> Tensor:
        """The frozen table without `delta`, for its shape and type."""
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        frozen = self.base_layer(x)
        is_head = x.is_floating_point()
        if is_head:
            return frozen.index_add(-1, self.ids, self.logit_changes(x).to(frozen.dtype))
        one_hot = (x[..., None] == self.ids).to(self.delta.dtype)
        scale = getattr(self.base_layer, "embed_scale", 1.0)
        changes = one_hot @ self._changes() * scale
        return frozen + changes.to(frozen.dtype)

    def logit_changes(self, hidden: Tensor) -> Tensor:
        """Return what an output head adds to the logits of its tokens: [..., tokens]."""
        return F.linear(hidden.to(self.delta.dtype), self._changes())

    def _changes(self) -> Tensor:
        return torch.zeros_like(self.delta) if self._disable_adapters else self.delta

    def rows(self) -> Tensor:
        """Return the tokens' rows as they now are, in float32."""
        frozen = self.weight[self.ids.to(self.weight.device)]
        return frozen.detach().float() + self.delta.detach()


def frozen_part(layer: Any) -> Any:
    """Return the layer without any trained token rows."""
    return layer.base_layer if isinstance(layer, TokenRows) else layer
