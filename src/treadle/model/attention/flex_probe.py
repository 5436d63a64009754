"""Checks that FlexAttention runs here at a model's sizes, and gives the results of segment-by-segment attention."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from treadle.batching.planner import Chunk, paths_of, plan
from treadle.data.sample import Sample
from treadle.engine.hardware import full_precision
from treadle.model.attention import flex
from treadle.model.attention.flex import BLOCK, PATH, TILES, Verdict, block_mask
from treadle.model.attention.forest import ForestAttention
from treadle.model.attention.interface import AttentionCall
from treadle.model.checking import FLOAT32_MODEL, HALF_ATTENTION, Results, agrees, objection
from treadle.model.compiler import DOES_NOT_COMPILE, Compiled, aside, first_that_fits


@dataclass(frozen=True)
class _Kernel:
    """What the compiler makes a kernel of its own for."""

    heads: int
    kv_heads: int
    width: int
    value_width: int
    sinks: bool
    scale: float
    softcap: float | None
    device: torch.device
    dtype: torch.dtype


def probe_flex(call: AttentionCall) -> Verdict:
    """Find the largest tiles with which FlexAttention runs such calls, and check its results with them."""
    _, heads, _, width = call.query.shape
    sizes = (heads, call.key.shape[1], width, call.value.shape[3], call.sinks is not None)
    return _probe(_Kernel(*sizes, call.scale, call.softcap, call.key.device, call.key.dtype))


@cache
def _probe(kernel: _Kernel) -> Verdict:
    verdicts: dict[str, bool] = {}  # for the tiles that fit the GPU

    def try_tiles(tiles: str) -> None:
        verdicts[tiles] = _agrees(kernel, tiles)

    def trial() -> bool:
        with warnings.catch_warnings(action="ignore"), full_precision(), aside():
            return verdicts[first_that_fits(list(TILES), try_tiles)]

    if reason := objection(trial, "it gives other results than segment-by-segment attention", DOES_NOT_COMPILE):
        return Verdict(why_not=reason)
    (tiles,) = verdicts
    return Verdict(tiles=tiles)


def _agrees(kernel: _Kernel, tiles: str) -> bool:
    """Try two trees with a branch, over several blocks and two chunks; with and without a window, and gradients."""
    tokens = np.random.default_rng(0).integers(0, 99, size=(3, 2 * BLOCK + 21))
    tokens[1, : BLOCK + 9] = tokens[0, : BLOCK + 9]
    paths = paths_of([Sample(row, np.arange(len(row)) > 0) for row in tokens])
    chunk = next(chunk for chunk in plan([paths], 4 * BLOCK + 5) if chunk.last)
    tolerance = FLOAT32_MODEL if kernel.dtype == torch.float32 else HALF_ATTENTION
    for window, gradients in product((None, BLOCK + 30), (True, False)):
        with torch.set_grad_enabled(gradients):
            found = _run(kernel, chunk, window, partial(_by_flex, chunk, tiles))
            expected = _run(kernel, chunk, window, partial(_by_segment, chunk))
        if not agrees(expected, found, tolerance):
            return False
    return True


def _by_flex(chunk: Chunk, tiles: str, call: AttentionCall, carried: tuple[Tensor, ...]) -> Tensor:
    key = torch.cat([carried[0], call.key], dim=2)
    value = torch.cat([carried[1], call.value], dim=2)
    dense = [flex.dense(tensor) for tensor in (call.query, key, value)]
    mask = block_mask(chunk, call.window, key.device)
    return Compiled(flex.attend, PATH)(*dense, mask, call.scale, call.softcap, call.sinks, tiles)


def _by_segment(chunk: Chunk, call: AttentionCall, carried: tuple[Tensor, ...]) -> Tensor:
    return ForestAttention(chunk, [{0: carried}])(call)


def _run(kernel: _Kernel, chunk: Chunk, window: int | None, attention: Callable[..., Tensor]) -> Results:
    generator, size, half = torch.Generator().manual_seed(0), chunk.stop - chunk.start, kernel.dtype != torch.float32

    def drawn(heads: int, length: int, width: int) -> Tensor:
        values = torch.randn(1, length, heads, width, generator=generator)
        return values.transpose(1, 2).to(kernel.device, kernel.dtype)

    sides = product((size, chunk.start), (kernel.width, kernel.value_width))
    shapes = [(kernel.heads, size, kernel.width), *((kernel.kv_heads, *side) for side in sides)]
    sinks = torch.linspace(0, 5, kernel.heads, device=kernel.device) if kernel.sinks else None
    query, key, value, *carried = inputs = [drawn(*shape).requires_grad_(torch.is_grad_enabled()) for shape in shapes]
    call = AttentionCall(0, query, key, value, kernel.scale, window, kernel.softcap, 0.0, sinks)
    with torch.autocast(kernel.device.type, kernel.dtype if half else None, enabled=half):
        output = attention(call, tuple(carried))
    upstream = drawn(kernel.heads, size, kernel.value_width).transpose(1, 2)
    grads = torch.autograd.grad(output, inputs, upstream) if output.requires_grad else ()
    return Results([output.detach().float()], [grad.float() for grad in grads])
