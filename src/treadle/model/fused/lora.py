"""A LoRA layer as one autograd step on a CPU, which adds the adapter's output in place. peft makes three copies.

In a 16-bit run, the input and the output's gradient are each rounded once, for the frozen weight and the adapter alike.
The adapter's output is computed and added in float32, so that it counts however small it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from treadle.engine.working_copies import matmul_dtype, working_copy
from treadle.internals.torch import has_forward_hooks
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.matmul import Operand, add_matmul, input_operand, matmul, operand, restored_operand, saved_form
from treadle.model.quantized import QuantizedLinear
from treadle.model.replacing import Change, changes_of, computes_as_its_class, stock_forward

if TYPE_CHECKING:
    from peft.tuners.lora import Linear as LoraLinear


@dataclass(frozen=True)
class Recomputed:
    """Says how to make a layer's input again in the backward pass, from tensors that are kept anyway."""

    function: Callable[..., Tensor]
    arguments: tuple[Tensor, ...]


def is_linear_lora(layer: Any) -> bool:
    """Return whether this is peft's LoRA or DoRA on a stock or quantised linear layer, with no bias of its own."""
    # The class is known by its name, because peft is slow to import.
    if (type(layer).__module__, type(layer).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    if type(layer.base_layer) not in (nn.Linear, QuantizedLinear):
        return False
    variants = {type(variant).__name__ for variant in layer.lora_variant.values()}
    return variants <= {"DoraLinearVariant"} and not any(layer.lora_bias.values())


def is_plain_lora(layer: Any) -> bool:
    """Return whether this is peft's LoRA on a stock or quantised linear layer, with no variant such as DoRA."""
    return is_linear_lora(layer) and not layer.lora_variant


def forward(layer: "LoraLinear", x: Tensor, recomputed: Recomputed | None = None) -> Tensor:
    """Do what the layer's own `forward` does. With `recomputed`, `x` is not kept for the backward pass."""
    if not _can_fuse(layer, x):
        return stock_forward(layer, x)
    (name,) = layer.active_adapters
    base = layer.base_layer
    a = layer.lora_A[name].weight
    b = layer.lora_B[name].weight
    if isinstance(base, QuantizedLinear):
        frozen: QuantizedLinear | _FrozenWeight = base
        dtype = matmul_dtype(x)
    else:
        frozen = _FrozenWeight(base.weight)
        dtype = matmul_dtype(base.weight)
    settings = _Settings(frozen=frozen, bias=base.bias, scale=layer.scaling[name], dtype=dtype, recomputed=recomputed)
    return _Adapted.apply(x, a, b, settings)


def _can_fuse(layer: "LoraLinear", x: Tensor) -> bool:
    """Return whether this call has a float32 input, a frozen base layer, and one active adapter with no dropout."""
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
    if Change.DECODING in changes_of(linear):  # The sampler has a faster form for its few rows.
        return False
    return isinstance(linear, QuantizedLinear) or type(linear.weight) is nn.Parameter


class _FrozenWeight:
    """Gives a plain weight the two matmuls that a `QuantizedLinear` has."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def multiply(self, rows: Operand, out: Tensor) -> Tensor:
        return matmul(rows, working_copy(self.weight, rows.dtype).T, out)

    def input_gradient(self, upstream: Operand, out: Tensor) -> Tensor:
        return matmul(upstream, working_copy(self.weight, upstream.dtype), out)


@dataclass(frozen=True, kw_only=True)
class _Settings:
    """The parts of a LoRA layer's call that take no gradient."""

    frozen: QuantizedLinear | _FrozenWeight
    bias: Tensor | None
    scale: float
    dtype: torch.dtype  # of the matmuls
    recomputed: Recomputed | None


class _Adapted(torch.autograd.Function):
    """Computes x Wᵀ + scale (x Aᵀ) Bᵀ + bias, where W and the bias are frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, b: Tensor, settings: _Settings) -> Tensor:
        rows = input_operand(x, settings.dtype)
        low_rank = matmul(rows, working_copy(a, settings.dtype).T).mul_(settings.scale)
        output = x.new_empty((*x.shape[:-1], len(b)))
        output_rows = settings.frozen.multiply(rows, output.view(-1, len(b)))
        add_matmul(output_rows, low_rank, b.T.float())
        if settings.bias is not None:
            output.add_(settings.bias)

        ctx.frozen = settings.frozen
        ctx.scale = settings.scale
        ctx.dtype = settings.dtype
        if settings.recomputed:
            ctx.make_input = settings.recomputed.function
            ctx.save_for_backward(low_rank, a, b, *settings.recomputed.arguments)
        else:
            ctx.make_input = None
            ctx.save_for_backward(low_rank, a, b, saved_form(rows))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        low_rank, a, b, *saved_input = ctx.saved_tensors
        needs_x, needs_a, needs_b, _ = ctx.needs_input_grad
        tokens = len(low_rank)
        width = a.shape[1]
        rows = operand(ops.materialized(upstream).view(tokens, -1), ctx.dtype)
        low_rank_grad = matmul(rows, working_copy(b, ctx.dtype)).mul_(ctx.scale)
        x_grad = a_grad = b_grad = None
        if needs_b:
            # The transposed product takes little more than half the time, since it reads `rows` in their own order.
            b_grad = matmul(low_rank.T, rows).T.contiguous()
        if needs_a:
            if ctx.make_input:
                x = operand(ctx.make_input(*saved_input).reshape(tokens, width), ctx.dtype)
            else:
                x = restored_operand(saved_input[0], tokens)
            a_grad = matmul(low_rank_grad.T, x)
        if needs_x:
            x_grad = upstream.new_empty((*upstream.shape[:-1], width))
            x_grad_rows = ctx.frozen.input_gradient(rows, x_grad.view(tokens, width))
            add_matmul(x_grad_rows, low_rank_grad, a.float())
        return x_grad, a_grad, b_grad, None
