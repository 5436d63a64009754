"""The check that FlexAttention runs on this GPU at a model's sizes, and agrees with the reference form of attention."""

import warnings
from dataclasses import dataclass
from functools import cache, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from treadle.batching.planner import paths_of, plan
from treadle.data.sample import Sample
from treadle.engine.hardware import full_precision
from treadle.model.attention import flex, reference
from treadle.model.attention.flex import BLOCK, PATH, TILES, Verdict
from treadle.model.attention.forest import ranges_of
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import KeyRanges
from treadle.model.checking import FLOAT32_MODEL, HALF_ATTENTION, Results, agrees, objection
from treadle.model.compiler import DOES_NOT_COMPILE, Compiled, outside_checkpointing


@dataclass(frozen=True)
class _Variant:
    """The properties of a call for which the compiler makes a kernel of its own."""

    heads: int
    kv_heads: int
    width: int
    value_width: int
    has_sinks: bool
    scale: float
    softcap: float | None
    device: torch.device
    dtype: torch.dtype


def probe_flex(call: AttentionCall) -> Verdict:
    """Find the largest tiles with which FlexAttention runs calls like this one, and check its results with them."""
    variant = _Variant(
        heads=call.query.shape[1],
        kv_heads=call.key.shape[1],
        width=call.query.shape[3],
        value_width=call.value.shape[3],
        has_sinks=call.sinks is not None,
        scale=call.scale,
        softcap=call.softcap,
        device=call.key.device,
        dtype=call.key.dtype,
    )
    return _probe(variant)


@cache
def _probe(variant: _Variant) -> Verdict:
    """Check each size of tiles in turn. A size that does not fit the GPU's shared memory fails to compile."""
    for tiles in TILES:
        trial = partial(_agrees, variant, tiles)
        reason = objection(trial, differs="it gives other results than plain attention", fails=DOES_NOT_COMPILE)
        if reason is None:
            return Verdict(tiles=tiles)
    return Verdict(why_not=reason)


def _agrees(variant: _Variant, tiles: str) -> bool:
    """Return whether FlexAttention agrees with the reference, with and without a window and gradients."""
    ranges = _example_ranges()
    tolerance = FLOAT32_MODEL if variant.dtype == torch.float32 else HALF_ATTENTION
    for window, gradients in product((None, BLOCK + 30), (True, False)):
        with (
            warnings.catch_warnings(action="ignore"),
            full_precision(),
            outside_checkpointing(),
            torch.set_grad_enabled(gradients),
        ):
            call = _example_call(variant, ranges, window)
            found = _results(call, _by_flex(call, ranges, tiles))
            expected = _results(call, _by_reference(call, ranges))
        if not agrees(expected, found, tolerance):
            return False
    return True


def _example_ranges() -> KeyRanges:
    """Return the mask of the second of two chunks, which spans several blocks and two trees, one with a branch."""
    tokens = np.random.default_rng(0).integers(0, 99, size=(3, 2 * BLOCK + 21))
    tokens[1, : BLOCK + 9] = tokens[0, : BLOCK + 9]
    paths = paths_of([Sample(row, np.arange(len(row)) > 0) for row in tokens])
    chunks = plan([paths], budget=4 * BLOCK + 5)
    return ranges_of(next(chunk for chunk in chunks if chunk.last))


def _example_call(variant: _Variant, ranges: KeyRanges, window: int | None) -> AttentionCall:
    """Return a call with random tensors. Its keys and values are all those of the ranges, and not only a chunk's."""
    generator = torch.Generator().manual_seed(0)

    def noise(heads: int, length: int, width: int) -> Tensor:
        values = torch.randn(1, length, heads, width, generator=generator).transpose(1, 2)
        return values.to(variant.device, variant.dtype).requires_grad_(torch.is_grad_enabled())

    return AttentionCall(
        layer=0,
        query=noise(variant.heads, len(ranges.query_positions), variant.width),
        key=noise(variant.kv_heads, len(ranges.key_positions), variant.width),
        value=noise(variant.kv_heads, len(ranges.key_positions), variant.value_width),
        scale=variant.scale,
        window=window,
        softcap=variant.softcap,
        dropout=0.0,
        sinks=torch.linspace(0, 5, variant.heads, device=variant.device) if variant.has_sinks else None,
    )


def _by_flex(call: AttentionCall, ranges: KeyRanges, tiles: str) -> Tensor:
    device = call.key.device
    mask = flex.block_mask(ranges, ranges.window(call.window), device)
    # A run's layers call the kernel under autocast, and a graph that was compiled without it would not serve them.
    is_half = call.key.dtype != torch.float32
    with torch.autocast(device.type, call.key.dtype if is_half else None, enabled=is_half):
        return flex.attend_compiled(Compiled(flex.attend, PATH), call, call.key, call.value, mask, tiles)


def _by_reference(call: AttentionCall, ranges: KeyRanges) -> Tensor:
    tiles = reference.plan_tiles(ranges, ranges.window(call.window), call.key.device, call.key.dtype)
    return reference.attend(call, call.key, call.value, tiles)


def _results(call: AttentionCall, output: Tensor) -> Results:
    """Return the output and, if it has any, the gradients of the call's queries, keys and values."""
    if not output.requires_grad:
        return Results([output.float()])
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    gradients = torch.autograd.grad(output, (call.query, call.key, call.value), upstream)
    return Results([output.detach().float()], [gradient.float() for gradient in gradients])
