"""A LoRA layer as one autograd step, which adds the adapter's output in place. peft's `forward` makes three copies."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from treadle.internals.torch import has_forward_hooks
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.matmul import add_matmul, matmul
from treadle.model.quantized import QuantizedLinear
from treadle.model.replacing import computes_as_its_class, stock_forward

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear


@dataclass(frozen=True)
class Recomputed:
    """Says how to make a layer's input again in the backward pass, from tensors that are kept anyway."""

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]


def is_plain_lora(layer: Any) -> bool:
    """Return whether this is peft's LoRA on a stock or quantised linear layer, with no variant such as DoRA."""
    # The class is known by its name, because peft is slow to import.
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    if type(layer.base_layer) not in (nn.Linear, QuantizedLinear):
        return False
    return not layer.lora_variant and not any(layer.lora_bias.values())


def forward(layer: "LoraLinear", x: Tensor, recomputed: Recomputed | None = None) -> Tensor:
    """Do what the layer's own `forward` does. With `recomputed`, `x` is not kept for the backward pass."""
    if not _can_fuse(layer, x):
        return stock_forward(layer, x)
    (name,) = layer.active_adapters
    base = layer.base_layer
    frozen = base if isinstance(base, QuantizedLinear) else _FrozenWeight(base.weight)
    recomputed = recomputed or Recomputed(lambda same: same, (x,))
    a = layer.lora_A[name].weight
    b = layer.lora_B[name].weight
    return _Adapted.apply(x, frozen, a, b, base.bias, layer.scaling[name], recomputed)


def _can_fuse(layer: "LoraLinear", x: Tensor) -> bool:
    """Return whether this call trains one active adapter, with no dropout, on a frozen layer, in float32."""
    if not torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if not x.is_cpu or x.dtype != torch.float32:
        return False
    if len(layer.active_adapters) != 1 or layer.merged or layer.disable_adapters:
        return False
    (name,) = layer.active_adapters
    if layer.training and not isinstance(layer.lora_dropout[name], nn.Identity):
        return False
    if any(weight.requires_grad for weight in layer.base_layer.parameters()):
        return False
    return all(_is_one_matmul(linear) for linear in (layer.base_layer, layer.lora_A[name], layer.lora_B[name]))


def _is_one_matmul(linear: nn.Module) -> bool:
    if has_forward_hooks(linear) or not computes_as_its_class(linear):
        return False
    if isinstance(linear, QuantizedLinear):
        return True
    return type(linear.weight) is nn.Parameter and linear.weight.dtype == torch.float32


class _FrozenWeight:
    """Gives a float32 weight the two matmuls that a `QuantizedLinear` has."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.out_features = len(weight)

    def multiply(self, rows: Tensor, out: Tensor) -> Tensor:
        return matmul(rows, self.weight.T, out)

    def input_gradient(self, upstream: Tensor) -> Tensor:
        return matmul(upstream, self.weight)


class _Adapted(torch.autograd.Function):
    """Computes x Wᵀ + scale (x Aᵀ) Bᵀ + bias, where W and the bias are frozen."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        frozen: QuantizedLinear | _FrozenWeight,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        scale: float,
        recomputed: Recomputed,
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        low_rank = matmul(rows, a.T).mul_(scale)
        output = x.new_empty((*x.shape[:-1], frozen.out_features))
        output_rows = frozen.multiply(rows, output.view(-1, frozen.out_features))
        add_matmul(output_rows, low_rank, b.T)
        if bias is not None:
            output.add_(bias)

        ctx.scale = scale
        ctx.frozen = frozen
        ctx.make_input = recomputed.function
        ctx.save_for_backward(low_rank, a, b, *recomputed.arguments)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        low_rank, a, b, *arguments = ctx.saved_tensors
        needs_x, _, needs_a, needs_b, *_ = ctx.needs_input_grad
        rows = ops.materialized(upstream).view(-1, len(b))
        low_rank_grad = matmul(rows, b).mul_(ctx.scale)
        x_grad = a_grad = b_grad = None
        if needs_x:
            x_grad = add_matmul(ctx.frozen.input_gradient(rows), low_rank_grad, a)
            x_grad = x_grad.view(*upstream.shape[:-1], -1)
        if needs_a:
            x = ctx.make_input(*arguments)
            a_grad = matmul(low_rank_grad.T, x.reshape(len(rows), -1))
        if needs_b:
            b_grad = matmul(rows.T, low_rank)
        return x_grad, None, a_grad, b_grad, None, None, None
