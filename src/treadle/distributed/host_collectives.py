"""FSDP's all-gather and reduce-scatter for gloo, written as direct exchanges between the ranks.

gloo's own all-gather goes through a second buffer, and its reduce-scatter is a whole all-reduce on a copy.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor


class _Collective:
    """FSDP asks a custom collective to allocate the buffers that it works on."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    """Fills `output_tensor` with every rank's `input_tensor`, in the order of the ranks."""

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> None:
        parts = output_tensor.chunk(group.size())
        own_part = parts[group.rank()]
        if own_part.data_ptr() != input_tensor.data_ptr():
            own_part.copy_(input_tensor)
        _exchange(sent=[input_tensor] * group.size(), received=parts, group=group)


class ReduceScatter(_Collective):
    """Fills `output_tensor` on rank r with the sum, over all ranks, of part r of their `input_tensor`."""

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp,
        async_op: bool = False,
    ) -> None:
        assert op == dist.ReduceOp.SUM
        parts = input_tensor.chunk(group.size())
        next_rank = (group.rank() + 1) % group.size()
        terms = []  # each rank's term of the sum
        for rank in range(group.size()):
            if rank == next_rank:
                terms.append(output_tensor)  # Receiving one term straight into the output saves a buffer.
            elif rank == group.rank():
                terms.append(parts[rank])
            else:
                terms.append(torch.empty_like(output_tensor))
        _exchange(sent=parts, received=terms, group=group)
        for rank, term in enumerate(terms):
            if rank != next_rank:
                output_tensor += term


def _exchange(*, sent: Sequence[Tensor], received: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Send `sent[r]` to every other rank r, and fill `received[r]` with what that rank sends."""
    other_ranks = [rank for rank in range(group.size()) if rank != group.rank()]
    receives = [dist.irecv(received[rank], group=group, group_src=rank) for rank in other_ranks]
    sends = [dist.isend(sent[rank], group=group, group_dst=rank) for rank in other_ranks]
    for work in receives + sends:
        assert work is not None
        work.wait()
