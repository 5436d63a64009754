"""RMSNorm and SwiGLU with backward passes of their own, which keep less and go over memory fewer times."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.internals.torch import has_forward_hooks
from treadle.model.cpu import lora
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.kernels.probe import kernels_accept
from treadle.model.cpu.matmul import add_matmul, has_own_forward, linear, matmul


def rms_norm(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    if not (x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return type(module).forward(module, x)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, module.variance_epsilon)
    if kernels_accept(x, weight):
        return ops.rms_norm(x, weight, module.variance_epsilon)
    return (x * _inverse_rms(x, module.variance_epsilon)).mul_(weight)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        fused = kernels_accept(x, weight)
        scale = x.new_empty((*x.shape[:-1], 1)) if fused else _inverse_rms(x, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return ops.rms_norm(x, weight, epsilon, scale) if fused else (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        if kernels_accept(x, weight):
            return *ops.rms_norm_backward(upstream, x, weight, scale), None
        # LayerNorm's fused kernel with a mean of zero, and then its term for the mean put back.
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, weight.requires_grad, False]
        )
        return x_grad.add_((upstream @ weight)[..., None] * scale / len(weight)), weight_grad, None


def swiglu(module: Any, x: Tensor) -> Tensor:
    linears = gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    if not torch.is_grad_enabled():
        return down(_gate(gate(x), up(x)))
    if (x.is_cpu or x.is_meta) and not torch.is_autocast_enabled("cpu") and all(map(_is_bare, linears)):
        return _FeedForward.apply(x, *(layer.weight for layer in linears))
    sides = gate(x), up(x)
    if getattr(down.forward, "func", None) is lora.forward and not has_forward_hooks(down):
        return lora.forward(down, _Gate.apply(*sides), (_gate, *sides))
    return down(_Gate.apply(*sides))


def _is_bare(layer: nn.Module) -> bool:
    """Whether calling it is one matmul and nothing else: no bias, adapter, shard or hook."""
    stock = type(layer) is nn.Linear and layer.bias is None and type(layer.weight) is nn.Parameter
    return stock and not (has_forward_hooks(layer) or has_own_forward(layer))


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return ops.gate(gate, up) if kernels_accept(gate, up) else F.silu(gate).mul_(up)


def _gate_backward(upstream: Tensor, gate: Tensor, up: Tensor, *, again: bool = False) -> tuple[Tensor, ...]:
    """The gradients of silu(gate) * up for both inputs, and with `again` its output too."""
    if kernels_accept(gate, up):
        return ops.gate_backward(upstream, gate, up, again=again)
    gate_grad, active = upstream * up, F.silu(gate)
    torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
    return (gate_grad, upstream * active, active.mul_(up)) if again else (gate_grad, active.mul_(upstream))


class _FeedForward(torch.autograd.Function):
    """A whole SwiGLU MLP. It saves only the two projections, and its matmuls add straight into the gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        gate, up = (linear(x, weight) for weight in weights[:2])
        ctx.weights = weights
        ctx.save_for_backward(x, gate, up)
        return linear(_gate(gate, up), weights[2])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, output_grad = (tensor.flatten(0, -2) for tensor in (*ctx.saved_tensors, upstream))
        to_gate, to_up, down = ctx.weights
        gate_grad, up_grad, inner = _gate_backward(matmul(output_grad, down), gate, up, again=True)
        _add_gradient(down, output_grad, inner)
        _add_gradient(to_gate, gate_grad, x)
        _add_gradient(to_up, up_grad, x)
        return add_matmul(matmul(gate_grad, to_gate), up_grad, to_up).view_as(upstream), None, None, None


def _add_gradient(weight: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    if weight.requires_grad:
        factors = (output_grad.T, inputs)
        weight.grad = matmul(*factors) if weight.grad is None else add_matmul(weight.grad, *factors)


class _Gate(torch.autograd.Function):
    """silu(gate) * up, which computes silu(gate) again instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gate(gate, up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return _gate_backward(upstream, *ctx.saved_tensors)
