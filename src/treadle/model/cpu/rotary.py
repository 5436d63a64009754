"""The rotary embedding as one kernel, in place of the dozen operations of a family's `apply_rotary_pos_emb`."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.fallbacks import fell_back
from treadle.model.checking import FLOAT32_OPERATION, Results, agrees, passes
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.kernels.probe import kernels_accept

_fusing = ContextVar("fusing", default=False)  # true while this thread runs an attention layer in one of our passes


def can_fuse(module: nn.Module) -> bool:
    """Whether it is an attention layer whose rotation the kernel can do. Says so if it has one of another kind."""
    kind = type(module)
    if not (kind.__name__.endswith("Attention") and hasattr(sys.modules[kind.__module__], "apply_rotary_pos_emb")):
        return False
    if not (installed := _install(kind.__module__)):
        fell_back("C++ rotary", f"{kind.__name__} rotates in another way")
    return installed


def attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """An attention layer's own forward, which rotates by the kernel if the pass is ours."""
    token = _fusing.set("treadle_attend" in kwargs and can_fuse(module))
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        _fusing.reset(token)


@cache
def _install(family: str) -> bool:
    """Wrap the rotation in a family's Python module, if the kernel can do it. Other callers still get the stock one."""
    names = vars(sys.modules[family])
    if not _pairs_halves(stock := names["apply_rotary_pos_emb"]):
        return False
    if isinstance(stock, nn.Module):  # the `kernels` package made it one, and unpickles a model by its type
        stock.forward = partial(_rotate, stock.forward)
    else:
        names["apply_rotary_pos_emb"] = partial(_rotate, stock)
    return True


def _pairs_halves(stock: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 4, 3, 8), (1, 2, 3, 8), (1, 3, 8), (1, 3, 8)]
    inputs = [torch.randn(shape, generator=generator) for shape in shapes]
    rotated = Results([ops.rotate(x, *inputs[2:]) for x in inputs[:2]])
    return passes(lambda: agrees(Results(stock(*inputs)), rotated, FLOAT32_OPERATION))


def _rotate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not (_fusing.get() and kernels_accept(*args[:2])):
        return stock(*args, **kwargs)
    if kwargs or len(args) != 4 or not _fits(*args):
        fell_back("C++ rotary", "it rotates only whole heads, by one table of angles that do not train")
        return stock(*args, **kwargs)
    query, key, cos, sin = args
    rotate = _Rotate.apply if torch.is_grad_enabled() else ops.rotate
    return rotate(query, cos, sin), rotate(key, cos, sin)


def _fits(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the kernel takes these: one flat row, whole heads, and angles that do not train."""
    if not kernels_accept(cos, sin) or cos.requires_grad or sin.requires_grad:
        return False
    shape = cos.shape
    if len(shape) != 3 or shape[0] != 1 or shape[2] % 2 or sin.shape != shape:
        return False
    return all(each[0] == 1 and each[2:] == shape[1:] for each in (query.shape, key.shape))


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return ops.rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return ops.rotate(ops.materialized(upstream), *ctx.saved_tensors, back=True), None, None
