"""Probe, then trust: whether FlexAttention runs here at a model's sizes, and gives the plain kernel's results."""

import warnings
from functools import cache

import numpy as np
import torch
from torch import Tensor

from treadle.data.planner import Piece, paths_of, plan
from treadle.data.sample import Sample
from treadle.model.attention import AttentionCall
from treadle.model.backbone import Model
from treadle.model.flex import BLOCK
from treadle.model.forest_attention import ForestAttention


def why_not_flex(model: Model, device: torch.device, dtype: torch.dtype) -> str | None:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    group = heads // (getattr(config, "num_key_value_heads", None) or heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    return _probe(group, width, getattr(config, "attn_logit_softcapping", None), device, dtype)


@cache
def _probe(group: int, width: int, softcap: float | None, device: torch.device, dtype: torch.dtype) -> str | None:
    """Two trees with a branch, over several blocks and two chunks, with and without a window."""
    tokens = np.random.default_rng(0).integers(0, 99, size=(3, 2 * BLOCK + 21))
    tokens[1, : BLOCK + 9] = tokens[0, : BLOCK + 9]
    paths = paths_of([Sample(row, np.arange(len(row)) > 0) for row in tokens])
    piece = next(piece for piece in plan([paths], 4 * BLOCK + 5) if piece.last)
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2
    try:
        with warnings.catch_warnings(action="ignore"), torch.enable_grad():
            for window in (None, BLOCK + 30):
                plain, flex = (
                    _run(piece, group, width, softcap, window, device, dtype, flex) for flex in (False, True)
                )
                if not all((a - b).norm() <= tolerance * b.norm() for a, b in zip(flex, plain, strict=True)):
                    return "it gives other results than the plain kernel"
    except Exception as error:  # a missing compiler, a head size that it lacks: the plain kernel is right for all
        return f"it does not run here ({str(error).strip().splitlines()[0][:120]})"
    return None


def _run(
    piece: Piece,
    group: int,
    width: int,
    softcap: float | None,
    window: int | None,
    device: torch.device,
    dtype: torch.dtype,
    flex: bool,
) -> list[Tensor]:
    generator, size = torch.Generator().manual_seed(0), piece.stop - piece.start

    def drawn(heads: int, length: int) -> Tensor:
        return torch.randn(1, length, heads, width, generator=generator).transpose(1, 2).to(device, dtype)

    shapes = [(2 * group, size), (2, size), (2, size), (2, piece.start), (2, piece.start)]
    query, key, value, *carried = inputs = [drawn(*shape).requires_grad_() for shape in shapes]
    attention = ForestAttention(piece, [{0: (carried[0], carried[1])}], flex=flex)
    output = attention(AttentionCall(0, query, key, value, width**-0.5, window, softcap, 0.0))
    grads = torch.autograd.grad(output, inputs, drawn(2 * group, size).transpose(1, 2))
    return [tensor.float() for tensor in (output.detach(), *grads)]
