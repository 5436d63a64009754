"""A LoRA layer as one autograd step, which adds the adapter's output in place. peft's forward makes three copies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from treadle.internals.torch import has_forward_hooks
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.matmul import add_matmul, has_own_forward, matmul
from treadle.model.quantized import QuantizedLinear

# A function, and the two tensors from which it makes a layer's input again, so that the input need not be kept.
Again = tuple[Callable[..., Tensor], Tensor, Tensor]


def is_plain_lora(layer: Any) -> bool:
    """Whether it is peft's LoRA on a stock or quantised linear layer, with no variant such as DoRA."""
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):  # peft is slow to import
        return False
    stock = type(layer.base_layer) in (nn.Linear, QuantizedLinear)
    return stock and not (layer.lora_variant or any(layer.lora_bias.values()))


def forward(layer: Any, x: Tensor, again: Again | None = None) -> Tensor:
    (name, *others), base = layer.active_adapters, layer.base_layer
    linears = (base, layer.lora_A[name], layer.lora_B[name])
    drops = layer.training and not isinstance(layer.lora_dropout[name], nn.Identity)
    float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    other = others or drops or layer.merged or layer.disable_adapters or any(w.requires_grad for w in base.parameters())
    if other or not (torch.is_grad_enabled() and float32 and all(map(_is_one_matmul, linears))):
        return type(layer).forward(layer, x)
    frozen = base if isinstance(base, QuantizedLinear) else _Whole(base.weight)
    return _Adapted.apply(x, frozen, *(each.weight for each in linears[1:]), base.bias, layer.scaling[name], again)


def _is_one_matmul(linear: nn.Module) -> bool:
    whole = isinstance(linear, QuantizedLinear) or (
        type(linear.weight) is nn.Parameter and linear.weight.dtype == torch.float32
    )
    return whole and not (has_forward_hooks(linear) or has_own_forward(linear))


class _Whole:
    """A float32 weight, with the two products of a `QuantizedLinear`."""

    def __init__(self, weight: Tensor) -> None:
        self.weight, self.out_features = weight, len(weight)

    def product(self, rows: Tensor, out: Tensor) -> Tensor:
        return matmul(rows, self.weight.T, out)

    def input_gradient(self, upstream: Tensor) -> Tensor:
        return matmul(upstream, self.weight)


class _Adapted(torch.autograd.Function):
    """x Wᵀ + scale (x Aᵀ) Bᵀ + bias, where W and the bias are frozen."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, frozen: Any, a: Tensor, b: Tensor, bias: Tensor | None, scale: float, again: Again | None
    ) -> Tensor:
        rows, out = x.reshape(-1, x.shape[-1]), x.new_empty((*x.shape[:-1], frozen.out_features))
        low = matmul(rows, a.T).mul_(scale)
        add_matmul(frozen.product(rows, out.view(-1, len(b))), low, b.T)
        ctx.scale, ctx.frozen = scale, frozen
        ctx.make, *kept = again or (lambda same: same, x)
        ctx.save_for_backward(low, a, b, *kept)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (low, a, b, *kept), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = ops.materialized(upstream).view(-1, len(b))
        low_grad = matmul(rows, b).mul_(ctx.scale)
        x_grad = (
            add_matmul(ctx.frozen.input_gradient(rows), low_grad, a).view(*upstream.shape[:-1], -1)
            if needs[0]
            else None
        )
        a_grad = matmul(low_grad.T, ctx.make(*kept).reshape(len(rows), -1)) if needs[2] else None
        return x_grad, None, a_grad, matmul(rows.T, low) if needs[3] else None, None, None, None
