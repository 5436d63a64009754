"""An embedding whose backward pass adds its few rows to the table's gradient. torch's fills a second table first."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from treadle.model.backbone import Model
from treadle.model.forward.speed import overridden


def adding_rows(model: Model) -> AbstractContextManager[None]:
    """Inside the block, the input embedding works that way, if it is a plain one that trains in float32."""
    table = model.get_input_embeddings()
    plain = isinstance(table, nn.Embedding) and not (table.max_norm or table.scale_grad_by_freq)
    trains = plain and type(table.weight) is nn.Parameter and table.weight.requires_grad
    return overridden({table: partial(_forward, table)} if trains and table.weight.dtype == torch.float32 else {})


def _forward(table: nn.Embedding, *args: Any, **kwargs: Any) -> Tensor:
    with _OurLookup():  # within the class's own forward, which may scale the rows
        return type(table).forward(table, *args, **kwargs)


class _OurLookup(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _Lookup.apply(*args, kwargs["padding_idx"]) if func is F.embedding else func(*args, **kwargs or {})


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.tokens, ctx.weight, ctx.padding = tokens.flatten(), weight, padding
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        weight, rows = ctx.weight, upstream.reshape(len(ctx.tokens), -1)
        if ctx.padding is not None:
            rows = rows.masked_fill(ctx.tokens[:, None] == ctx.padding, 0)
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        weight.grad.index_add_(0, ctx.tokens, rows)
        return None, None, None
