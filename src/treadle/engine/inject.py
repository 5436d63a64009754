"""Continuing a backward pass that was begun elsewhere: in a later chunk, or on a later pipeline stage."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def inject(loss: Tensor | None, tensors: Sequence[Tensor], grads: Sequence[Any]) -> Tensor:
    """Return a copy of the loss whose backward pass also sends each of `grads` into the matching one of `tensors`.

    A loss of None counts as zero.
    """
    if loss is None:
        loss = grads[0].new_zeros(())
    return _Inject.apply(loss, grads, *tensors)


class _Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: Sequence[Tensor], *tensors: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # The graph may outlive this pass, and must not keep them in memory.
        # They are not multiplied by `upstream`: they come from an earlier backward pass, so any loss scale is in them.
        return upstream, None, *grads
