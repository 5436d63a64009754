"""Context parallelism, as in DeepSpeed-Ulysses (arXiv 2309.14509).

A micro-batch's tokens are dealt out to the ranks in turn, which evens out the work of the output head too. For
attention, the ranks exchange tokens for heads. Each rank then sees the whole forest for some of the heads, so shared
prefixes, windows and chunks need no change.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from treadle.batching.forest import Ints
from treadle.distributed.exchange import all_to_all, gather_for_one_loss
from treadle.engine.hardware import upload
from treadle.model.attention.interface import Attend, AttentionCall
from treadle.model.probing.survey import survey
from treadle.model.probing.tiny_model import tiny_model
from treadle.model.shape import shape_of


def why_not_splittable(model: PreTrainedModel, ranks: int, tp: int) -> str | None:
    """Return why the model's tokens cannot be split over this many ranks, beside `tp` tensor-parallel ones, or None."""
    if survey(tiny_model(model)).states:
        return "context parallelism takes no model with recurrent or convolutional layers"
    shape = shape_of(model.config)
    heads = shape.heads // tp
    kv_heads = shape.kv_heads // tp
    kv_heads_fit = kv_heads % ranks == 0 or ranks % kv_heads == 0
    if heads % ranks or not kv_heads_fit:
        return (
            f"{ranks} ranks must divide the {heads} attention heads, "
            f"and divide or be a multiple of the {kv_heads} key-value heads"
        )
    return None


@dataclass(frozen=True)
class TokenSplit:
    """How a row's tokens are dealt out to a group of n ranks: each has every nth. With no group, one rank has all."""

    group: ProcessGroup | None = None

    @property
    def ranks(self) -> int:
        return self.group.size() if self.group else 1

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def own_entries(self, row: Ints) -> Ints:
        """Return this rank's entries of a row. The row is padded with zeros, so that all ranks get equally many."""
        padded = np.pad(row, (0, -len(row) % self.ranks))
        return padded[self.rank :: self.ranks]

    def own_indices(self, places: Ints) -> Ints:
        """Return the indices of those of these places in the row whose tokens this rank has."""
        return np.flatnonzero(places % self.ranks == self.rank)

    def gather(self, own: Tensor, places: Ints) -> Tensor:
        """Gather the outputs at all these places in the row, in their order. `own` has those at this rank's places."""
        if not self.group:
            return own
        owners = places % self.ranks
        counts = np.bincount(owners, minlength=self.ranks).tolist()
        by_rank = gather_for_one_loss(own, counts, self.group)
        gathered_order = np.argsort(owners, kind="stable")
        return by_rank[upload(np.argsort(gathered_order), own.device)]

    def attention(self, whole: Attend, length: int) -> Attend:
        """Return the `Attend` function for this rank's tokens, given the one for the whole row of `length` tokens."""
        if not self.group:
            return whole

        def attend(call: AttentionCall) -> Tensor:
            own_heads = replace(
                call,
                query=self._to_own_heads(call.query, length),
                key=self._to_own_heads(call.key, length),
                value=self._to_own_heads(call.value, length),
                sinks=None if call.sinks is None else call.sinks.chunk(self.ranks)[self.rank],
            )
            return self._to_own_tokens(whole(own_heads))

        return attend

    def _to_own_heads(self, tensor: Tensor, length: int) -> Tensor:
        """Turn [1, all heads, own tokens, width] into [1, own heads, all tokens, width]."""
        heads = tensor[0]
        # If there are fewer key-value heads than ranks, several ranks get a copy of the same one.
        copies = max(self.ranks // len(heads), 1)
        outgoing = heads.repeat_interleave(copies, dim=0).unflatten(0, (self.ranks, -1))
        incoming = self._exchange(outgoing)  # [ranks, own heads, each rank's tokens, width]
        row = incoming.permute(2, 0, 1, 3).flatten(0, 1)[:length]
        return row.transpose(0, 1)[None]

    def _to_own_tokens(self, output: Tensor) -> Tensor:
        """Turn [1, all tokens, own heads, width] into [1, own tokens, all heads, width]."""
        row = output[0]
        padded = F.pad(row, (0, 0, 0, 0, 0, -len(row) % self.ranks))
        outgoing = padded.unflatten(0, (-1, self.ranks)).transpose(0, 1)
        incoming = self._exchange(outgoing)  # [ranks, own tokens, each rank's heads, width]
        return torch.cat(incoming.unbind(), dim=1)[None]

    def _exchange(self, parts: Tensor) -> Tensor:
        """Send part r to rank r, and return the parts that the ranks have sent to this one."""
        assert self.group is not None
        one_each = [1] * self.ranks
        return all_to_all(parts, one_each, one_each, self.group)
