"""Context parallelism, as in DeepSpeed-Ulysses (arXiv 2309.14509).

A micro-batch's tokens are dealt out to the ranks in turn, which evens out the work of the output head too. For
attention the ranks trade tokens for heads, so each sees the whole forest: sharing, windows and chunks need no change.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batching.forest import Ints
from treadle.distributed.exchange import all_to_all, gather_for_one_loss
from treadle.engine.hardware import upload
from treadle.model.attention.interface import Attend, AttentionCall
from treadle.model.backbone import Model
from treadle.model.probing.survey import survey
from treadle.model.probing.tiny_model import tiny_model
from treadle.model.shape import shape_of


def obstacle(model: Model, ranks: int, tp: int) -> str | None:
    shape = shape_of(model.config)
    if survey(tiny_model(model)).states:
        return "context parallelism takes no model with recurrent or convolutional layers"
    heads, kv_heads = shape.heads // tp, shape.kv_heads // tp
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        return (
            f"{ranks} ranks must divide the {heads} attention heads, "
            f"and divide or be a multiple of the {kv_heads} key-value heads"
        )
    return None


@dataclass(frozen=True)
class TokenSplit:
    """This rank's part of any row: every nth token. Without a `group`, that is the whole row."""

    group: Any = None

    @property
    def ranks(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def own(self, row: Ints) -> Ints:
        """With zeros for filler, so that all ranks have equally many."""
        return np.pad(row, (0, -len(row) % self.ranks))[self.rank :: self.ranks]

    def mine(self, places: Ints) -> Ints:
        """Which of these places in the row this rank has."""
        return np.flatnonzero(places % self.ranks == self.rank)

    def joined(self, own: Tensor, places: Ints) -> Tensor:
        """Every rank's outputs at the places that it has, in the order of `places`."""
        if not self.group:
            return own
        holders = places % self.ranks
        gathered = gather_for_one_loss(own, np.bincount(holders, minlength=self.ranks).tolist(), self.group)
        return gathered[upload(np.argsort(np.argsort(holders, kind="stable")), own.device)]

    def attention(self, whole: Attend, length: int) -> Attend:
        """For this rank's tokens, from the `Attend` function of a row of that length."""
        if not self.group:
            return whole
        ranks, ones = self.ranks, [1] * self.ranks

        def by_heads(tensor: Tensor) -> Tensor:
            """[1, heads, own tokens, width] to [1, own heads, all tokens, width]."""
            tensor = tensor[0].repeat_interleave(max(ranks // tensor.shape[1], 1), 0)
            parts = all_to_all(tensor.unflatten(0, (ranks, -1)), ones, ones, self.group)
            return parts.permute(2, 0, 1, 3).flatten(0, 1)[None, :length].transpose(1, 2)

        def attend(call: AttentionCall) -> Tensor:
            sinks = None if call.sinks is None else call.sinks.chunk(ranks)[self.rank]
            query, key, value = map(by_heads, (call.query, call.key, call.value))
            output = whole(replace(call, query=query, key=key, value=value, sinks=sinks))[0]
            dealt = F.pad(output, (0, 0, 0, 0, 0, -length % ranks)).unflatten(0, (-1, ranks)).transpose(0, 1)
            return torch.cat(all_to_all(dealt, ones, ones, self.group).unbind(), 1)[None]

        return attend
