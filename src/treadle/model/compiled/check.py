"""Checks a compiled module against the stock one: each token's output, and the gradients of its input and weights."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from treadle.distributed.mesh import local
from treadle.model.checking import HALF_LAYER, TF32_LAYER, Results, agrees
from treadle.model.compiler import WrongResult, outside_checkpointing

# Takes a module's input, and returns its output, which may be the first of a tuple.
Forward = Callable[[Tensor], Any]


def check_module(
    compiled: Forward, stock: Forward, hidden: Tensor, weights: Sequence[Tensor], fillers: int = 0
) -> None:
    """Raise `WrongResult` unless both give the same results on `hidden`. It leaves no trace in any gradient.

    The last `fillers` tokens are left out. Ranks that have split the weights between them reach one verdict.
    """
    if fillers:
        compiled = partial(_without_fillers, compiled, fillers)
        stock = partial(_without_fillers, stock, fillers)
    in_16_bits = hidden.dtype != torch.float32 or torch.is_autocast_enabled(hidden.device.type)
    tolerance = HALF_LAYER if in_16_bits else TF32_LAYER
    rounding_error = 2**-7 if in_16_bits else 2**-16
    is_right = agrees(
        # The stock module goes first. Libraries set themselves up on first use, which would void an earlier graph.
        _results(stock, hidden, weights),
        _results(compiled, hidden, weights),
        tolerance,
        may_overflow=True,
        nudged=lambda: _results(stock, _nudged(hidden, rounding_error), weights),
        on_all_ranks=partial(_on_all_ranks, weights),
    )
    if not is_right:
        raise WrongResult("a compiled layer gives other results than the stock one")


def _without_fillers(forward: Forward, fillers: int, hidden: Tensor) -> Tensor:
    return _first(forward(hidden))[:, :-fillers]


def _first(output: Any) -> Tensor:
    return output[0] if isinstance(output, tuple) else output


def _results(forward: Forward, hidden: Tensor, weights: Sequence[Tensor]) -> Results:
    leaf = hidden.detach().requires_grad_(hidden.requires_grad)
    with torch.random.fork_rng([hidden.device] if hidden.is_cuda else []), outside_checkpointing():
        output = _first(forward(leaf))
        gradients: Sequence[Tensor] = ()
        if output.requires_grad:
            trained = [tensor for tensor in (leaf, *weights) if tensor.requires_grad]
            gradients = torch.autograd.grad(output, trained, _noise_like(output), materialize_grads=True)
    return Results([output.detach()], [local(gradient) for gradient in gradients])


def _on_all_ranks(weights: Sequence[Tensor], holds: Tensor) -> bool:
    """Return whether `holds` is true on all ranks that have split these weights.

    Such a module exchanges tensors, so its ranks must all run it equally often.
    """
    split = next((weight for weight in weights if isinstance(weight, DTensor)), None)
    votes = holds.int()
    if split is not None:
        for group in split.device_mesh.get_all_groups():
            dist.all_reduce(votes, dist.ReduceOp.MIN, group)
    return bool(votes)


def _nudged(hidden: Tensor, size: float) -> Tensor:
    nudged = hidden.detach() * (1 + size * _noise_like(hidden).float())
    return nudged.to(hidden.dtype).requires_grad_(hidden.requires_grad)


def _noise_like(tensor: Tensor) -> Tensor:
    generator = torch.Generator(tensor.device).manual_seed(0)
    return torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device=tensor.device)
