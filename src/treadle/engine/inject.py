"""Continuing a backward pass that was begun elsewhere: in a later chunk, or on a later pipeline stage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def inject(loss: Tensor | None, tensors: Sequence[Tensor], grads: Sequence[Any]) -> Tensor:
    """The same loss, whose backward pass also starts at each tensor, with the gradient given for it."""
    return _Inject.apply(grads[0].new_zeros(()) if loss is None else loss, grads, *tensors)


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # They come from an earlier backward pass, so any loss scale is in them already.
        return upstream, None, *vars(ctx).pop("grads")
