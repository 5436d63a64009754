"""Large matmuls, by torch's routine or, on the CPUs where that one is slow, by our kernel.

The choice depends on the kind of CPU alone. One made by timing would round differently from start to start.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.model.cpu.kernels import library, ops
from treadle.model.cpu.kernels.probe import kernels_accept


@cache
def kernel_is_faster() -> bool:
    """Return whether our matmul beats torch's. That one is MKL's, which is at its best only on Intel's CPUs."""
    cpu_info = Path("/proc/cpuinfo")
    return library.instructions() == "AVX512" and cpu_info.exists() and "AuthenticAMD" in cpu_info.read_text()


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """Return `left @ right` for two matrices. No gradient is recorded."""
    if not _use_kernel(left, right):
        return torch.mm(left, right, out=out)
    if out is None or out.is_contiguous():
        return ops.matmul(left, right, out)
    return out.copy_(ops.matmul(left, right))


def add_matmul(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to `total` in place, and return it. No gradient is recorded."""
    if _use_kernel(total, left, right) and total.is_contiguous():
        return ops.matmul(left, right, total, add=True)
    return total.addmm_(left, right)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what `F.linear` does, with gradients."""
    if _use_kernel(x, weight) and (bias is None or _use_kernel(bias)):
        return _Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


def linear_layer(layer: nn.Linear, x: Tensor) -> Tensor:
    """Do what the `forward` of `nn.Linear` does."""
    return linear(x, layer.weight, layer.bias)


def _use_kernel(*tensors: Tensor) -> bool:
    if not kernel_is_faster() or torch.is_autocast_enabled("cpu"):
        return False
    return kernels_accept(*tensors) and all(tensor.numel() > 0 for tensor in tensors)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight_trains = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if weight_trains else None, weight)
        output = x.new_empty((*x.shape[:-1], len(weight)))  # The caller could not change a view in place.
        ops.matmul(x.reshape(-1, x.shape[-1]), weight.T, output.view(-1, len(weight)))
        if bias is not None:
            output.add_(bias)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = ops.materialized(upstream).view(-1, len(weight))
        x_grad = weight_grad = bias_grad = None
        if needs_x:
            x_grad = matmul(rows, weight).view(*upstream.shape[:-1], -1)
        if needs_weight:
            weight_grad = matmul(rows.T, x.reshape(len(rows), -1))
        if needs_bias:
            bias_grad = rows.sum(0)
        return x_grad, weight_grad, bias_grad
