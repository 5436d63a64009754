"""CUDA's fast form of attention: one block-sparse FlexAttention call for a whole micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from treadle.batching.forest import Ints
from treadle.engine.hardware import upload
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import KeyRanges, Window
from treadle.model.compiler import Compiled, WrongResult

PATH = "FlexAttention"
BLOCK = 128
FEWEST_QUERIES = BLOCK + 1  # With fewer queries, torch would run other kernels than the one that was checked.


def _square_tiles(size: int) -> dict[str, int]:
    sides = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")
    return dict.fromkeys(sides, size) | {"num_stages": 1, "num_warps": 4}


# These are the kernel's options, from the fastest to those that need the least shared memory. With wide heads, torch's
# own choice does not fit a consumer GPU.
TILES = {"torch's own": None, "32 by 32": _square_tiles(32), "16 by 16": _square_tiles(16)}


@dataclass(frozen=True)
class Verdict:
    """The result of checking FlexAttention at one size of head: the key of `TILES` that works, or why none does."""

    tiles: str = next(iter(TILES))
    why_not: str | None = None


class Flex:
    """One model's use of FlexAttention, which is given up if `probe` finds a fault or if the kernel fails."""

    def __init__(self, device: torch.device, window: int | None, probe: Callable[[AttentionCall], Verdict]) -> None:
        """`window` is the size of the model's sliding window, if any of its layers has one."""
        self.device = device
        self.window = window
        self.kernel = Compiled(attend, PATH)
        self._probe = probe

    def attend(self, call: AttentionCall, inputs: Callable[[], tuple[Tensor, Tensor, BlockMask]]) -> Tensor | None:
        """Return the attention of a layer that is not compiled, or None once FlexAttention is given up.

        `inputs` gives all the keys, all the values and the mask. It is not called after FlexAttention is given up.
        """

        def check() -> None:
            if call.dropout:
                raise WrongResult("it has no attention dropout")
            verdict = self._probe(call)
            if verdict.why_not:
                raise WrongResult(verdict.why_not)

        def run() -> Tensor:
            key, value, mask = inputs()
            return attend_compiled(self.kernel, call, key, value, mask, tiles=self._probe(call).tiles)

        return self.kernel.run(run, check, kind=(call.layer, call.dropout, torch.is_grad_enabled()))


@dataclass
class InCompiledLayer:
    """One layer's `Attend` function, in a form that the compiler can follow: it holds only tensors and masks."""

    full: BlockMask  # for a layer that has no window
    windowed: BlockMask
    window: int | None
    carried: tuple[Tensor, ...]  # the keys and the values of all earlier chunks, if there are any
    tiles: str
    made: tuple[Tensor, ...] = ()  # this chunk's keys and values, after the call

    @property
    def length(self) -> int:
        return self.full.seq_lengths[0]

    def __call__(self, call: AttentionCall) -> Tensor:
        has_other_window = call.grid > 1 or (call.window and call.window != self.window)
        if call.dropout or has_other_window:
            raise NotImplementedError("FlexAttention cannot take this layer")
        key = call.key
        value = call.value
        self.made = (key, value)
        if self.carried:
            key = torch.cat([self.carried[0], key], dim=2)
            value = torch.cat([self.carried[1], value], dim=2)
        mask = self.windowed if call.window else self.full
        return attend(call.query, key, value, mask, call.scale, call.softcap, call.sinks, self.tiles)


def block_mask(ranges: KeyRanges, window: Window | None, device: torch.device) -> BlockMask:
    """Return FlexAttention's mask for these ranges. The host works out from their bounds which blocks are needed."""
    padded = _padded_to_blocks(ranges)
    query_count = len(ranges.query_positions)
    key_count = len(ranges.key_positions)

    # Each row of these arrays is a block of keys.
    first = padded.first.reshape(-1, BLOCK)
    until = padded.until.reshape(-1, BLOCK)
    expiry = padded.expiry(window).reshape(-1, BLOCK)
    # Each row of these is a block of queries.
    positions = padded.query_positions.reshape(-1, BLOCK)
    first_query = np.arange(0, query_count, BLOCK)[:, None]
    last_query = np.minimum(first_query + BLOCK, query_count) - 1

    # These are [query blocks, key blocks]. The kernel applies no mask to a block in which all queries see all keys.
    may_see_some = (first.min(1) <= last_query) & (first_query < until.max(1))
    may_see_some &= positions.min(1, keepdims=True) < expiry.max(1)
    sees_all = (first.max(1) <= first_query) & (last_query < until.min(1))
    sees_all &= positions.max(1, keepdims=True) < expiry.min(1)

    sees = padded.mask_function(window, device)

    def mask_mod(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return sees(query, key)

    masked_counts, masked_blocks = _block_lists(may_see_some & ~sees_all, device)
    full_counts, full_blocks = _block_lists(sees_all, device)
    return BlockMask.from_kv_blocks(
        kv_num_blocks=masked_counts,
        kv_indices=masked_blocks,
        full_kv_num_blocks=full_counts,
        full_kv_indices=full_blocks,
        BLOCK_SIZE=BLOCK,
        mask_mod=mask_mod,
        seq_lengths=(query_count, key_count),
    )


def _padded_to_blocks(ranges: KeyRanges) -> KeyRanges:
    """Return the ranges with whole blocks of queries and of keys. No query sees the keys that are added."""

    def repeating_last(values: Ints) -> Ints:
        return np.pad(values, (0, -len(values) % BLOCK), mode="edge")

    return KeyRanges(
        query_positions=repeating_last(ranges.query_positions),
        key_positions=repeating_last(ranges.key_positions),
        first=repeating_last(ranges.first),
        until=np.pad(ranges.until, (0, -len(ranges.until) % BLOCK)),
    )


def _block_lists(chosen: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return how many blocks of keys each block of queries has chosen, and a list of them all with the chosen first."""
    counts = chosen.sum(1).astype(np.int32)
    blocks = np.argsort(~chosen, axis=1, kind="stable").astype(np.int32)
    return upload(counts[None, None], device), upload(blocks[None, None], device)


def attend_compiled(
    kernel: Compiled, call: AttentionCall, key: Tensor, value: Tensor, mask: BlockMask, tiles: str
) -> Tensor:
    """Call the compiled `attend` on contiguous copies, because a view or other strides would be compiled anew."""
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in (call.query, key, value)]
    return kernel(*copies, mask, call.scale, call.softcap, call.sinks, tiles)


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
    """Return the attention of queries of [1, heads, tokens, head_dim], as [1, tokens, heads, value_dim]."""

    def capped(score: Tensor, batch: Tensor, head: Tensor, query_number: Tensor, key_number: Tensor) -> Tensor:
        assert softcap
        return softcap * torch.tanh(score / softcap)

    kernel: Any = partial(
        flex_attention,
        query,
        key,
        value,
        score_mod=capped if softcap else None,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=TILES[tiles],
    )
    if sinks is None:
        return kernel().transpose(1, 2)
    output, extras = kernel(return_aux=AuxRequest(lse=True))
    share_of_keys = torch.sigmoid(extras.lse - sinks[:, None])  # The sink takes the rest of the softmax's weight.
    return (output * share_of_keys[..., None].to(output.dtype)).transpose(1, 2)
