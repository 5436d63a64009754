"""Forest attention as one block-sparse FlexAttention call, for GPUs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from treadle.batching.planner import Chunk
from treadle.engine.hardware import upload
from treadle.model.attention.interface import AttentionCall
from treadle.model.compiler import Compiled, WrongResult

PATH = "FlexAttention"
BLOCK = 128
FEWEST_QUERIES = BLOCK + 1  # fewer would take other kernels than the one that was probed


def _square_tiles(size: int) -> dict[str, int]:
    sides = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
    return dict.fromkeys(sides, size) | {"num_stages": 1, "num_warps": 4}


# The kernel's options, from the fastest to those that need the least shared memory. With wide heads, torch's own choice
# does not fit a consumer GPU.
TILES = {"torch's own": None, "32 by 32": _square_tiles(32), "16 by 16": _square_tiles(16)}


@dataclass(frozen=True)
class Verdict:
    """What a probe has found for attention of one size: the key of `TILES` that works, or why none does."""

    tiles: str = next(iter(TILES))
    why_not: str | None = None


class Flex:
    """One model's use of FlexAttention. It is given up where `probe` finds a fault, or the kernel fails."""

    def __init__(self, device: torch.device, window: int | None, probe: Callable[[AttentionCall], Verdict]) -> None:
        self.device, self.window = device, window
        self.kernel = Compiled(attend, PATH)
        self._probe = probe

    def __call__(self, call: AttentionCall, inputs: Callable[[], tuple[Tensor, Tensor, BlockMask]]) -> Tensor | None:
        """Attend in a layer that is not compiled, or return None. `inputs` gives all keys and values, and the mask."""

        def check() -> None:
            if reason := _obstacle(call) or self._probe(call).why_not:
                raise WrongResult(reason)

        def run() -> Tensor:
            key, value, mask = inputs()
            tensors = [dense(tensor) for tensor in (call.query, key, value)]
            return self.kernel(*tensors, mask, call.scale, call.softcap, call.sinks, self._probe(call).tiles)

        return self.kernel.run(run, check, kind=(call.layer, call.dropout, torch.is_grad_enabled()))


@dataclass
class InCompiledLayer:
    """One layer's `Attend` function in a form that the compiler can follow: nothing but tensors and masks."""

    full: BlockMask
    windowed: BlockMask
    window: int | None
    carried: tuple[Tensor, ...]  # the keys and the values of all earlier chunks, if there are any
    tiles: str
    made: tuple[Tensor, ...] = ()  # this chunk's, after the call

    @property
    def length(self) -> int:
        return self.full.seq_lengths[0]

    def __call__(self, call: AttentionCall) -> Tensor:
        if _obstacle(call) or call.grid > 1 or (call.window and call.window != self.window):
            raise NotImplementedError("FlexAttention cannot take this layer")
        self.made = key, value = call.key, call.value
        if self.carried:
            key, value = torch.cat([self.carried[0], key], dim=2), torch.cat([self.carried[1], value], dim=2)
        mask = self.windowed if call.window else self.full
        return attend(call.query, key, value, mask, call.scale, call.softcap, call.sinks, self.tiles)


def dense(tensor: Tensor) -> Tensor:
    """Copy a tensor into the usual layout. A view, or other strides, would be compiled anew."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _obstacle(call: AttentionCall) -> str | None:
    return "it has no attention dropout" if call.dropout else None


def block_mask(chunk: Chunk, window: int | None, device: torch.device, grid: int = 1) -> BlockMask:
    """For this chunk's queries, and the keys of all chunks so far. It is worked out on the host, block by block."""
    forest, first = chunk.forest, chunk.start_of(0)
    queries, keys = np.arange(chunk.start, chunk.stop), np.arange(first, chunk.stop)

    def blocks(values: np.ndarray, filler: int | None = None) -> np.ndarray:
        padding = -len(values) % BLOCK
        padded = np.append(values, [values[-1] if filler is None else filler] * padding)
        return padded.astype(np.int32).reshape(-1, BLOCK)

    # Key k is seen by the tokens from k up to until[k].
    query, key, until = blocks(queries), blocks(keys), blocks(forest.until[keys], filler=0)
    query_depth, key_depth = blocks(forest.positions[queries]), blocks(forest.positions[keys] // grid * grid)
    low, high = query[:, :1], query[:, -1:]
    some = (key[:, 0] <= high) & (until.max(1) > low)
    full = (key[:, -1] <= low) & (until.min(1) > high)
    if window:
        some &= query_depth.min(1)[:, None] - key_depth.max(1) < window
        full &= query_depth.max(1)[:, None] - key_depth.min(1) < window
    reach = np.full_like(key, window or len(forest))  # a tensor, since a number would be compiled in
    rows = (query, key, until, query_depth, key_depth + reach)
    query_at, key_at, ends, depths, limits = (upload(each.ravel(), device) for each in rows)

    def visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (key_at[k] <= query_at[q]) & (query_at[q] < ends[k]) & (depths[q] < limits[k])

    def listed(chosen: np.ndarray) -> tuple[Tensor, ...]:
        parts = (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))
        return tuple(upload(part.astype(np.int32)[None, None], device) for part in parts)

    (counts, places), (full_counts, full_places) = listed(some & ~full), listed(full)
    return BlockMask.from_kv_blocks(counts, places, full_counts, full_places, BLOCK, visible, (len(queries), len(keys)))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
    tiles: str,
) -> Tensor:
    """[1, heads, tokens, head_dim] in, and [1, tokens, heads, head_dim] out."""
    capping = (lambda score, batch, head, q, k: softcap * torch.tanh(score / softcap)) if softcap else None
    kernel: Any = partial(
        flex_attention, query, key, value, capping, mask, scale=scale, enable_gqa=True, kernel_options=TILES[tiles]
    )
    if sinks is None:
        return kernel().transpose(1, 2)
    output, found = kernel(return_aux=AuxRequest(lse=True))
    return (output * torch.sigmoid(found.lse - sinks[:, None])[..., None].to(output.dtype)).transpose(1, 2)
