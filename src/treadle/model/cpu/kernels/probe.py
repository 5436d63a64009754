"""Whether the C++ kernels may be used: they must build here, and give torch's own results and gradients."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.errors import TreadleError
from treadle.fallbacks import fell_back
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, objection
from treadle.model.cpu.kernels import attention, library, ops, recurrent

_DENSE = (Tensor, nn.Parameter)  # a subclass, such as a shard, may have no memory of its own


def kernels_accept(*tensors: Tensor) -> bool:
    dense = all(each.is_cpu and each.dtype is torch.float32 and type(each) in _DENSE for each in tensors)
    return dense and kernels_work()


def kernels_work() -> bool:
    """Whether the kernels may be used on this machine. Where they may not, the run is told why."""
    if reason := obstacle():
        fell_back("The C++ kernel library", reason)
    return reason is None


@cache
def obstacle() -> str | None:
    if library.instructions() is None:
        return "it needs Linux and an x86 CPU with AVX2"
    return objection_to_kernel(_agree)


def objection_to_kernel(trial: Callable[[], bool]) -> str | None:
    """Run a trial of C++ kernels, which builds them if needed. Return why they cannot be trusted, or None."""

    def in_new_thread() -> bool:
        library.library()
        # Modes such as autocast belong to a thread, so a new thread meets none of those of the first caller.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(trial).result()

    return objection(
        in_new_thread,
        differs="as built here, it gives wrong results",
        fails="it cannot be built or run here",
        refusals=(TreadleError,),
    )


def _agree() -> bool:
    return all(
        agrees(Results([theirs.flatten()]), Results([ours.flatten()]), FLOAT32_OPERATION)
        for ours, theirs in _comparisons()
    )


def _comparisons() -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).requires_grad_()

    x, other, upstream, weight, scales = noise(21, 52), noise(21, 52), noise(21, 52), noise(52), noise(21).detach()
    yield ops.few_rows(x, other, scales), F.linear(x, other, scales)
    yield ops.matmul(x, other.T), x @ other.T
    yield ops.matmul(x.T, other, torch.ones(52, 52, dtype=torch.float32), add=True), x.T @ other + 1

    normed = F.rms_norm(x, (52,), weight, 0.1)
    yield ops.rms_norm(x, weight, 0.1, scales), normed
    grads = ops.rms_norm_backward(upstream, x, weight, scales)
    yield from zip(grads, torch.autograd.grad(normed, (x, weight), upstream), strict=True)

    gated = F.silu(x) * other
    yield ops.gate(x, other), gated
    expected = (*torch.autograd.grad(gated, (x, other), upstream), gated)
    yield from zip(ops.gate_backward(upstream, x, other, again=True), expected, strict=True)

    table, targets, probabilities = x.log_softmax(-1), torch.arange(21), x.detach().clone()
    expected = (table.diagonal(), -(table.exp() * table).sum(-1), table.exp())
    yield from zip((*ops.softmax_(probabilities, targets), probabilities), expected, strict=True)

    codes, levels = torch.arange(0, 252, 3, dtype=torch.uint8), noise(16).detach()
    widened = levels[torch.stack([codes // 16, codes % 16], 1).long()].view(21, 8) * scales[:, None]
    yield ops.widen_4bit(codes, scales, levels, 8, torch.empty_like(widened)), widened

    query, upstream, cos, sin = noise(1, 6, 90, 40), noise(1, 6, 90, 40), noise(1, 90, 40), noise(1, 90, 40)
    rotated = query * cos + torch.cat((-query[..., 20:], query[..., :20]), -1) * sin
    yield ops.rotate(query, cos, sin), rotated
    yield ops.rotate(upstream, cos, sin, back=True), torch.autograd.grad(rotated, query, upstream)[0]

    inputs, places = (query, noise(1, 2, 90, 40), noise(1, 2, 90, 40)), np.arange(90)
    stock = F.scaled_dot_product_attention(*inputs, is_causal=True, scale=0.2, enable_gqa=True)
    for narrow in (True, False):
        ranges = attention.Ranges(places, slot=places, first=places, until=90, position=places, narrow=narrow)
        ours = attention.attend(ranges, query, inputs[1:], 0.2, None).transpose(1, 2)
        yield ours, stock
    yield from zip(*(torch.autograd.grad(each, inputs, upstream) for each in (ours, stock)), strict=True)

    x, weight = noise(2, 9, 21), noise(21, 3)
    yield recurrent.convolve(x, weight, None), F.conv1d(x.mT, weight[:, None], groups=21).mT

    sizes = ((2, 19, 3, 20), (2, 19, 3, 20), (2, 19, 3, 40), (2, 19, 3), (2, 19, 3), (2, 3, 20, 40))
    leaves = [(0.3 * noise(*size).detach()).requires_grad_() for size in sizes]
    both = [
        torch.cat([part.flatten() for part in scan(leaves[:5], leaves[5])])
        for scan in (recurrent.delta_rule, _delta_rule)
    ]
    yield both[0], both[1]
    yield from zip(*(torch.autograd.grad(each, leaves, both[1].detach()) for each in both), strict=True)


def _delta_rule(inputs: Sequence[Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for query, key, value, decay, beta in zip(*(each.unbind(1) for each in inputs), strict=True):
        state = state * decay[..., None, None]
        change = (value - (state * key[..., None]).sum(-2)) * beta[..., None]
        state = state + key[..., None] * change[..., None, :]
        outputs.append((state * query[..., None]).sum(-2) * query.shape[-1] ** -0.5)
    return torch.stack(outputs, 1), state
