"""Collectives that autograd can follow, for context and expert parallelism."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(rows: Tensor, sent: Sequence[int], received: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """Send the next `sent[r]` rows to each rank r in turn, and return the `received[r]` rows from each, in order."""
    return _AllToAll.apply(rows, list(sent), list(received), group)


def gather_shards(shard: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return all ranks' shards, which must be of one size, concatenated.

    Each rank uses the result in its own way, so a shard's gradient is the sum over all ranks.
    """
    sizes = [len(shard)] * group.size()
    return all_to_all(_repeat_rows(shard, group.size()), sent=sizes, received=sizes, group=group)


def gather_for_one_loss(own: Tensor, sizes: Sequence[int], group: dist.ProcessGroup) -> Tensor:
    """Return all ranks' rows, concatenated. Rank r has `sizes[r]` of them.

    Every rank computes the same loss from the result, so each keeps the gradient of its own rows, and none is sent.
    """
    repeated = _repeat_rows(own.detach(), group.size())
    gathered = all_to_all(repeated, sent=[len(own)] * group.size(), received=sizes, group=group)
    parts = list(gathered.split(list(sizes)))
    parts[group.rank()] = own
    return torch.cat(parts)


def _repeat_rows(rows: Tensor, times: int) -> Tensor:
    other_dimensions = [1] * (rows.ndim - 1)
    return rows.repeat(times, *other_dimensions)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.sent = sent
        ctx.received = received
        ctx.group = group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(
            result, rows.contiguous(), output_split_sizes=received, input_split_sizes=sent, group=group
        )
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grad = all_to_all(upstream, sent=ctx.received, received=ctx.sent, group=ctx.group)
        return grad, None, None, None
