"""The rotary embedding as one kernel, in place of the dozen operations of a family's `apply_rotary_pos_emb`."""

import sys
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from treadle.fallbacks import fell_back
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, passes
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.kernels.probe import kernels_accept
from treadle.model.replacing import Forward, stock_forward, wrap_family_function

PATH = "C++ rotary"
_FUNCTION = "apply_rotary_pos_emb"

_fusing = ContextVar("fusing", default=False)  # whether this thread is in a fused attention layer, in a pass of ours


def can_fuse(module: nn.Module) -> bool:
    """Return whether this is an attention layer whose rotation the kernel can do. The run is told of any other kind."""
    layer_class = type(module)
    family = layer_class.__module__
    if not (layer_class.__name__.endswith("Attention") and hasattr(sys.modules[family], _FUNCTION)):
        return False
    if _install(family):
        return True
    fell_back(PATH, f"{layer_class.__name__} rotates in another way")
    return False


def attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run an attention layer's own `forward`, which rotates by the kernel if the pass is one of ours."""
    token = _fusing.set("treadle_attend" in kwargs and can_fuse(module))
    try:
        return stock_forward(module, *args, **kwargs)
    finally:
        _fusing.reset(token)


@cache
def _install(family: str) -> bool:
    """Wrap the rotation in a family's Python module if the kernel can do it, and return whether it can."""
    if not _kernel_agrees(getattr(sys.modules[family], _FUNCTION)):
        return False
    wrap_family_function(family, _FUNCTION, _rotate)
    return True


def _kernel_agrees(stock: Forward) -> bool:
    generator = torch.Generator().manual_seed(0)
    query = torch.randn(1, 4, 3, 8, generator=generator)
    key = torch.randn(1, 2, 3, 8, generator=generator)
    cos = torch.randn(1, 3, 8, generator=generator)
    sin = torch.randn(1, 3, 8, generator=generator)

    def trial() -> bool:
        expected = Results(stock(query, key, cos, sin))
        found = Results([ops.rotate(query, cos, sin), ops.rotate(key, cos, sin)])
        return agrees(expected, found, FLOAT32_OPERATION)

    return passes(trial)


def _rotate(stock: Forward, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not _fusing.get() or not kernels_accept(*args[:2]):
        return stock(*args, **kwargs)
    if kwargs or len(args) != 4 or not _fits_kernel(*args):
        fell_back(PATH, "it rotates only whole heads, by one table of angles that do not train")
        return stock(*args, **kwargs)
    query, key, cos, sin = args
    rotate = _Rotate.apply if torch.is_grad_enabled() else ops.rotate
    return rotate(query, cos, sin), rotate(key, cos, sin)


def _fits_kernel(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Return whether these are one flat row of whole heads, with angles that do not train."""
    if not kernels_accept(cos, sin) or cos.requires_grad or sin.requires_grad:
        return False
    if cos.ndim != 3 or sin.shape != cos.shape:
        return False
    rows, tokens, width = cos.shape
    if rows != 1 or width % 2:
        return False
    return all(len(heads) == 1 and heads.shape[2:] == (tokens, width) for heads in (query, key))


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return ops.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return ops.rotate(ops.materialized(upstream), cos, sin, transposed=True), None, None
