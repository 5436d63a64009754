"""Lets AdamW pass over the rows of an embedding that no batch has used yet.

Both moments of such a row are zero, so without weight decay AdamW would leave it exactly as it is. In a small encoder
the embedding is half of the weights, and a data set may use a tenth of its rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_MOMENTS = ("exp_avg", "exp_avg_sq")
_LARGEST_SHARE = 0.25  # With more of the rows in use, copying them out and back takes longer than updating all.
# The fused update rounds the numbers after a tensor's last whole vector differently, so rows must be whole vectors.
_VECTOR_SIZE = 16


class UsedRows:
    """Tracks the rows of one table, whose gradient is sparse, that have ever had a gradient."""

    def __init__(self, table: nn.Parameter, state: dict[str, Tensor]) -> None:
        """`state` is AdamW's for this table, after at least one update."""
        self._table = table
        self._state = state
        self._is_used = torch.zeros(len(table), dtype=torch.bool)
        for name in _MOMENTS:
            self._is_used |= state[name].any(dim=1)

    @staticmethod
    def suits(table: nn.Parameter) -> bool:
        """Return whether updating only some of this weight's rows gives them the same bits as updating all."""
        is_table = table.ndim == 2 and table.is_cpu and table.dtype == torch.float32
        return is_table and table.shape[1] % _VECTOR_SIZE == 0

    @contextmanager
    def only_used(self) -> Iterator[None]:
        """Inside the block, the table, its moments and its gradient, which is then dense, have only the used rows."""
        table = self._table
        sparse_gradient = table.grad
        assert sparse_gradient is not None
        rows_of_batch = sparse_gradient.indices()[0]
        self._is_used[rows_of_batch] = True
        rows = self._is_used.nonzero()[:, 0]
        if len(rows) > _LARGEST_SHARE * len(table):
            table.grad = sparse_gradient.to_dense()
            yield
            return

        tensors = [table, *(self._state[name] for name in _MOMENTS)]
        wholes = [tensor.data for tensor in tensors]
        parts = [whole.index_select(0, rows) for whole in wholes]
        gradient = torch.zeros_like(parts[0])
        gradient.index_copy_(0, torch.searchsorted(rows, rows_of_batch), sparse_gradient.values())
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.data = part
        table.grad = gradient
        try:
            yield
        finally:
            table.grad = None
            for tensor, whole, part in zip(tensors, wholes, parts, strict=True):
                tensor.data = whole.index_copy_(0, rows, part)
