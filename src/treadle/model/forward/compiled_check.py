"""Checks a compiled module against the stock one: each token's output, and the gradients of its input and weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle.distributed.mesh import local
from treadle.model.compiler import WrongResult, aside

Forward = Callable[[Tensor], Any]  # from a module's input to its output, which may be the first of a tuple

_TOLERANCE_16_BITS = 5e-2
_TOLERANCE_32_BITS = 5e-3  # a GPU may use TF32
_ROUNDING_FACTOR = 4  # our rounding errors and those of a nudged input are two draws of about the same size


@dataclass(frozen=True)
class _Results:
    output: Tensor
    gradients: list[Tensor]


def check_module(
    compiled: Forward, stock: Forward, hidden: Tensor, weights: Sequence[Tensor], fillers: int = 0
) -> None:
    """Raise `WrongResult` unless both give the same results on `hidden`. It leaves no trace in any gradient.

    Some modules magnify rounding errors, as when a token goes to another expert. Where the results differ by more than
    the tolerance, they may therefore still differ by as much as the stock module's do when its input is rounded anew.
    The last `fillers` tokens are left out.
    """
    if fillers:
        compiled = partial(_without_fillers, compiled, fillers)
        stock = partial(_without_fillers, stock, fillers)
    in_16_bits = hidden.dtype != torch.float32 or torch.is_autocast_enabled(hidden.device.type)
    tolerance = _TOLERANCE_16_BITS if in_16_bits else _TOLERANCE_32_BITS
    # The stock module goes first. Libraries set themselves up on first use, which would void a graph from before that.
    expected = _results(stock, hidden, weights)
    found = _results(compiled, hidden, weights)
    errors = _errors(found, expected)
    del found  # its gradients are as large as the layer
    if _within(errors, tolerance, expected):
        return
    nudged = _results(stock, _nudged(hidden, 2**-7 if in_16_bits else 2**-16), weights)
    bounds = (_ROUNDING_FACTOR * _errors(nudged, expected)).clamp(min=tolerance)
    if not _within(errors, bounds, expected):
        raise WrongResult("a compiled layer gives other results than the stock one")


def _without_fillers(forward: Forward, fillers: int, hidden: Tensor) -> Tensor:
    return _first(forward(hidden))[:, :-fillers]


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _results(forward: Forward, hidden: Tensor, weights: Sequence[Tensor]) -> _Results:
    leaf = hidden.detach().requires_grad_(hidden.requires_grad)
    with torch.random.fork_rng([hidden.device] if hidden.is_cuda else []), aside():
        output = _first(forward(leaf))
        gradients: Sequence[Tensor] = ()
        if output.requires_grad:
            trained = [tensor for tensor in (leaf, *weights) if tensor.requires_grad]
            gradients = torch.autograd.grad(output, trained, _noise_like(output), materialize_grads=True)
    return _Results(output.detach(), [local(gradient) for gradient in gradients])


def _errors(found: _Results, expected: _Results) -> Tensor:
    """Return the relative error of the worst token's output, and then that of each gradient."""
    errors = [_relative_error(found.output, expected.output, dim=-1).max()]
    for ours, stock in zip(found.gradients, expected.gradients, strict=True):
        error = _relative_error(ours, stock, dim=None)
        errors.append(error.where(stock.isfinite().all(), 0.0))  # a gradient may overflow in float16
    return torch.stack(errors)


def _relative_error(ours: Tensor, stock: Tensor, dim: int | None) -> Tensor:
    difference = torch.linalg.vector_norm(ours - stock, dim=dim, dtype=torch.float32)
    size = torch.linalg.vector_norm(stock, dim=dim, dtype=torch.float32)
    return difference / size.clamp(min=torch.finfo(torch.float32).tiny)


def _within(errors: Tensor, bounds: Tensor | float, expected: _Results) -> bool:
    """A stock output that is not finite proves nothing against the compiled one."""
    return bool((errors <= bounds).all() | ~expected.output.isfinite().all())


def _nudged(hidden: Tensor, size: float) -> Tensor:
    nudged = hidden.detach() * (1 + size * _noise_like(hidden).float())
    return nudged.to(hidden.dtype).requires_grad_(hidden.requires_grad)


def _noise_like(tensor: Tensor) -> Tensor:
    generator = torch.Generator(tensor.device).manual_seed(0)
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device=tensor.device)
