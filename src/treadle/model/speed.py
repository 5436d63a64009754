"""Cheaper ways to run a model's norms and feed-forward blocks. Its classes and weights stay as they are."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.model.backbone import Model


@cache
def can_compile(device: torch.device) -> bool:
    """It takes a C++ compiler on a CPU, and Triton on a GPU."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(2, device=device))
    except Exception:  # each missing tool has an error of its own
        return False
    return True


def compile_layers(model: Model) -> None:
    """For any row length. Attention stays eager, because its shape is the forest's."""
    for name, module in model.named_modules():
        if name.endswith(".mlp") or type(module).__name__.endswith("RMSNorm"):
            module.compile(dynamic=True)


def slim_layers(model: Model) -> None:
    """Keep a quarter less for the backward pass on a CPU. A module changes only if its class passes a check."""
    for module in model.modules():
        if _is_rms_norm(module):
            module.forward = partial(_rms_norm, module)
        elif _is_swiglu(module):
            module.forward = partial(_swiglu, module)


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    weight = module.weight
    if not (x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return type(module).forward(module, x)
    if torch.is_grad_enabled():
        return _RmsNorm.apply(x, weight, module.variance_epsilon)
    return (x * _inverse_rms(x, module.variance_epsilon)).mul_(weight)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()


def _swiglu(module: Any, x: Tensor) -> Tensor:
    linears = gate, up, down = module.gate_proj, module.up_proj, module.down_proj
    if not torch.is_grad_enabled():
        return down(nn.functional.silu(gate(x)).mul_(up(x)))
    if x.is_cpu and not torch.is_autocast_enabled("cpu") and all(map(_is_bare, linears)):
        return _FeedForward.apply(x, *(linear.weight for linear in linears))
    return down(_Gate.apply(gate(x), up(x)))


def _is_bare(linear: nn.Module) -> bool:
    """Whether calling it is one product and nothing else: no bias, adapter, shard or hook."""
    plain = type(linear) is nn.Linear and linear.bias is None and type(linear.weight) is nn.Parameter
    return plain and not (linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear))


def _is_rms_norm(module: nn.Module) -> bool:
    if not (type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")):
        return False
    return _agrees(module, _rms_norm, {"weight": nn.Parameter(torch.linspace(-2, 3, 4))})


def _is_swiglu(module: nn.Module) -> bool:
    children = dict(module.named_children())
    if children.keys() != {"gate_proj", "up_proj", "down_proj", "act_fn"}:
        return False
    projections = {"gate_proj": nn.Tanhshrink(), "up_proj": nn.Softplus(), "down_proj": nn.Identity()}
    return _agrees(module, _swiglu, projections | {"act_fn": children["act_fn"]})


def _agrees(module: nn.Module, ours: Callable[[Any, Tensor], Tensor], parts: dict[str, Any]) -> bool:
    """Whether the class's own forward gives our result, on a stand-in with the module's settings and small parts."""
    stand_in = nn.Module.__new__(type(module))
    nn.Module.__init__(stand_in)
    vars(stand_in).update({name: value for name, value in vars(module).items() if not name.startswith("_")})
    for name, part in parts.items():
        setattr(stand_in, name, part)
    x = torch.linspace(-1, 1, 16).view(1, 4, 4) * torch.tensor([1e-3, 1.0, 10.0, 100.0])[:, None]
    x = torch.cat([x, -x], dim=1)
    try:
        with torch.enable_grad():
            return torch.allclose(type(module).forward(stand_in, x), ours(stand_in, x), rtol=1e-5, atol=0)
    except Exception:  # it needs more than we know of
        return False


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = _inverse_rms(x, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, scale = ctx.saved_tensors
        # LayerNorm's fused kernel with a mean of zero, and then its term for the mean put back.
        x_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, weight.requires_grad, False]
        )
        return x_grad.add_((upstream @ weight)[..., None] * scale / len(weight)), weight_grad, None


class _FeedForward(torch.autograd.Function):
    """The whole block. It keeps only the two projections, and its products add straight into the gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> Tensor:
        gate, up = (nn.functional.linear(x, weight) for weight in weights[:2])
        ctx.weights = weights
        ctx.save_for_backward(x, gate, up)
        return nn.functional.linear(nn.functional.silu(gate).mul_(up), weights[2])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, output_grad = (tensor.flatten(0, -2) for tensor in (*ctx.saved_tensors, upstream))
        to_gate, to_up, down = ctx.weights
        inner_grad, active = output_grad @ down, nn.functional.silu(gate)
        up_grad = inner_grad * active
        _add_product(down, output_grad, active.mul_(up))
        gate_grad = torch.ops.aten.silu_backward.grad_input(inner_grad.mul_(up), gate, grad_input=inner_grad)
        _add_product(to_gate, gate_grad, x)
        _add_product(to_up, up_grad, x)
        return (gate_grad @ to_gate).addmm_(up_grad, to_up).view_as(upstream), None, None, None


def _add_product(weight: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    if weight.requires_grad:
        weight.grad = output_grad.T @ inputs if weight.grad is None else weight.grad.addmm_(output_grad.T, inputs)


class _Gate(torch.autograd.Function):
    """silu(gate) * up, which computes silu(gate) again instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        gate_grad = upstream * up
        torch.ops.aten.silu_backward.grad_input(gate_grad, gate, grad_input=gate_grad)
        return gate_grad, nn.functional.silu(gate).mul_(upstream)
