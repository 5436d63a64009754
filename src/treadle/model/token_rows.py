"""Training a few tokens' rows of a frozen embedding or output head, as peft's `trainable_token_indices` does.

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
    _disable_adapters = False  # as on peft's layers

    def __init__(self, base_layer: Any, ids: Sequence[int], delta: nn.Parameter) -> None:
        """A tied embedding and head share one `delta`, [tokens, width]."""
        super().__init__()
        self.base_layer, self.delta = base_layer, delta
        self.register_buffer("ids", torch.tensor(list(ids), device=delta.device), persistent=False)

    @property
    def weight(self) -> Tensor:
        """The frozen table without `delta`, for its shape and type."""
        return self.base_layer.weight

    def forward(self, x: Tensor) -> Tensor:
        frozen = self.base_layer(x)
        if x.is_floating_point():
            return frozen.index_add(-1, self.ids, self.logit_changes(x).to(frozen.dtype))
        changes = (x[..., None] == self.ids).to(self.delta.dtype) @ self._changes()
        return frozen + (changes * getattr(self.base_layer, "embed_scale", 1.0)).to(frozen.dtype)

    def logit_changes(self, hidden: Tensor) -> Tensor:
        """What an output head adds to the logits of its tokens: [..., tokens]."""
        return F.linear(hidden.to(self.delta.dtype), self._changes())

    def _changes(self) -> Tensor:
        return torch.zeros_like(self.delta) if self._disable_adapters else self.delta

    def rows(self) -> Tensor:
        """The tokens' rows as they now are, in float32."""
        return self.weight[self.ids.to(self.weight.device)].detach().float() + self.delta.detach()

    def merged(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A copy of the table with the trained rows in it."""
        table = self.weight.detach().to(device, dtype, copy=True)
        return table.index_copy_(0, self.ids.to(device), self.rows().to(table))


def frozen_part(layer: Any) -> Any:
    """The layer without any trained token rows."""
    return layer.base_layer if isinstance(layer, TokenRows) else layer
