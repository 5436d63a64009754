"""Muon: momentum, orthogonalised by Newton-Schulz iteration.

`torch.optim.Muon` always iterates in bfloat16, which is very slow on most CPUs, and refuses stacked experts.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from treadle.distributed.mesh import local, own_part, whole

_ELEMENTS_AT_ONCE = 2**24  # the most that are orthogonalised in one batched matmul
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    """The Muon optimizer. Its iteration runs in `dtype` on `device`, even where the weights are offloaded."""

    def __init__(
        self, groups: list[dict[str, Any]], *, momentum: float, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(groups, {"momentum": momentum})
        self._dtype = dtype
        self._device = device

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, parameters in by_shape.items():
                count = max(_ELEMENTS_AT_ONCE // shape.numel(), 1)
                for start in range(0, len(parameters), count):
                    self._update(parameters[start : start + count], group)

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Update parameters that have the same shape, with one batched iteration for all of them."""
        # Each direction is gathered whole, because orthogonalising a shard would give something else.
        directions = [whole(self._nesterov_direction(parameter, group["momentum"])) for parameter in parameters]
        updates = _orthogonalise(torch.stack(directions).to(self._device), self._dtype)
        updates = updates.to(directions[0].device)
        # This gives the update AdamW's typical size, so one learning rate serves both (arXiv 2502.16982).
        scale = 0.2 * max(parameters[0].shape[-2:]) ** 0.5
        for parameter, update in zip(parameters, updates, strict=True):
            shard = local(parameter)
            shard.mul_(1 - group["lr"] * group["weight_decay"])
            if shard.numel():
                shard.add_(own_part(update, like=parameter), alpha=-group["lr"] * scale)

    def _nesterov_direction(self, parameter: Tensor, momentum: float) -> Tensor:
        """Advance the parameter's momentum buffer, and return its gradient with Nesterov momentum applied."""
        assert parameter.grad is not None
        state = self.state[parameter]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = local(state["momentum_buffer"])
        average.lerp_(local(parameter.grad), 1 - momentum)
        direction = parameter.grad.clone()
        local(direction).lerp_(average, momentum)
        return direction


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return an approximation of the nearest semi-orthogonal matrix to each of [..., rows, columns]."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices  # A wide matrix has the smaller Gram matrix.
    x = x.flatten(0, -3)
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    x = x.to(dtype)
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        # X <- a X + (b G + c G G) X, where G = X X^T
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    if is_tall:
        x = x.mT
    return x.unflatten(0, matrices.shape[:-2])
