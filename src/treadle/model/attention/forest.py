"""Attention over one micro-batch of a forest: each token sees its own segment causally, and its ancestors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.utils.checkpoint import checkpoint

from treadle import fallbacks
from treadle.batching.forest import Ints, grow
from treadle.batching.planner import Chunk, paths_of
from treadle.data.sample import Sample
from treadle.engine.hardware import upload
from treadle.internals.torch import cpu_flash_attention, cpu_flash_attention_backward
from treadle.model.attention import flex as flex_kernel
from treadle.model.attention.flex import Flex, InCompiledLayer, block_mask
from treadle.model.attention.interface import Attend, AttentionCall
from treadle.model.compiler import EXAMPLE_TOKENS, resized
from treadle.model.cpu.kernels import attention as kernel
from treadle.model.recurrent.forest import ForestScan
from treadle.model.recurrent.interface import RecurrentCall

# What one chunk leaves for each operation: keys and values of [1, kv_heads, tokens, head_dim], or recurrent states.
KeysValues = dict[int, tuple[Tensor, ...]]

_TILE = 512  # queries that share one explicit mask


@dataclass(frozen=True)
class _Span:
    """A segment that this micro-batch can see."""

    chunk: int
    keys: slice  # within the chunk of that number
    position: int  # of its first token
    below: slice  # its descendants within this micro-batch


class ForestAttention:
    """The `Attend` function of one micro-batch, which also `Recurs`. `carried` holds what earlier chunks left."""

    def __init__(
        self,
        chunk: Chunk,
        carried: Sequence[KeysValues] = (),
        *,
        flex: Flex | None = None,
        lookahead: Ints | None = None,
    ) -> None:
        """`lookahead` says for each token of an uncut forest how many later ones it sees, as within some images."""
        self.made: KeysValues = {}  # kept only where a later chunk needs them
        self._chunk, self._lookahead = chunk, lookahead
        self._flex = flex if chunk.stop - chunk.start >= flex_kernel.FEWEST_QUERIES else None
        self._masks: dict[tuple[int | None, int], BlockMask] = {}  # by window and grid
        self._ranges: dict[int, kernel.Ranges] = {}  # by grid
        self._carried = carried[: chunk.number]
        self._depth = int(chunk.forest.positions[chunk.start : chunk.stop].max()) + 1
        self._spans, number = [], 0
        for segment in chunk.forest.segments(chunk.cuts):
            number += segment.start == chunk.cuts[number + 1]
            if segment.start < chunk.stop and segment.until > chunk.start:
                keys = slice(segment.start - chunk.start_of(number), segment.stop - chunk.start_of(number))
                below = slice(max(segment.stop - chunk.start, 0), min(segment.until, chunk.stop) - chunk.start)
                self._spans.append(_Span(number, keys, int(chunk.forest.positions[segment.start]), below))

    def __call__(self, call: AttentionCall) -> Tensor:
        self._keep(call.layer, call.key, call.value)
        chunks = [*(layers[call.layer] for layers in self._carried), (call.key, call.value)]
        if self._lookahead is not None:
            return self._by_segment(call, chunks)
        window = call.window if call.window and call.window < self._depth else None
        if self._flex:
            output = self._flex(call, partial(self._flex_inputs, chunks, window, call.grid))
            if output is not None:
                return output
        flat = [tensor for pair in chunks for tensor in pair]
        if call.fits_kernel:
            return kernel.attend(self._ranges_on(call.grid), call.query, flat, call.scale, window, call.sinks)
        simple = not (window or call.softcap or call.dropout) and call.key.shape == call.value.shape
        if simple and call.sinks is None and call.query.device.type == "cpu":
            return _MergedBlocks.apply(self._spans, call.scale, call.query, *flat).transpose(1, 2)
        return self._by_segment(call, chunks)

    def recur(self, call: RecurrentCall) -> Tensor:
        output, states = self._scan(call, [layers[call.layer] for layers in self._carried])
        if not self._chunk.last:
            self.made[call.layer] = states
        return output

    @cached_property
    def _scan(self) -> ForestScan:
        return ForestScan(self._chunk)

    @property
    def length(self) -> int:
        return self._chunk.stop - self._chunk.start

    @property
    def can_be_traced(self) -> bool:
        """Only FlexAttention can run inside a compiled layer, and it takes no very short micro-batch."""
        return self._flex is not None

    @contextmanager
    def traced(self, layer: int, tiles: str) -> Iterator[Attend]:
        """Give this attention for one compiled layer."""
        assert self._flex
        window, device = self._flex.window, self._flex.device
        carried = _joined([layers[layer] for layers in self._carried]) if self._carried else ()
        attend = InCompiledLayer(self._mask(None, device), self._mask(window, device), window, carried, tiles)
        yield attend
        if attend.made:
            self._keep(layer, *attend.made)
            fallbacks.ran(flex_kernel.PATH)

    def example(self, layer: int) -> "ForestAttention":
        """Return the attention of a fixed forest, whose chunk follows an earlier one if this micro-batch does."""
        chunk = _example_chunk(continues=bool(self._carried))
        carried: list[KeysValues] = []
        if self._carried:
            carried.append({layer: tuple(resized(side, 2, chunk.start) for side in self._carried[0][layer])})
        return ForestAttention(chunk, carried, flex=self._flex)

    def reference(self) -> Attend:
        return ForestAttention(self._chunk, self._carried)

    def _keep(self, layer: int, key: Tensor, value: Tensor) -> None:
        if not self._chunk.last:
            guests = max(self._chunk.guests - self._chunk.start, 0)
            self.made[layer] = (key[:, :, guests:], value[:, :, guests:])

    def _ranges_on(self, grid: int) -> kernel.Ranges:
        if grid in self._ranges:
            return self._ranges[grid]
        chunk, forest = self._chunk, self._chunk.forest
        starts = np.array([chunk.start_of(number) for number in range(chunk.number + 1)])
        keys = np.arange(starts[0], chunk.stop)
        chunks = np.searchsorted(starts, keys, side="right") - 1
        self._ranges[grid] = kernel.Ranges(
            forest.positions[chunk.start : chunk.stop],
            source=chunks,
            slot=keys - starts[chunks],
            first=keys - chunk.start,
            until=forest.until[keys] - chunk.start,
            position=forest.positions[keys],
            grid=grid,
        )
        return self._ranges[grid]

    def _flex_inputs(
        self, chunks: list[tuple[Tensor, ...]], window: int | None, grid: int
    ) -> tuple[Tensor, Tensor, BlockMask]:
        key, value = _joined(chunks) if self._carried else chunks[0]
        return key, value, self._mask(window, key.device, grid)

    def _mask(self, window: int | None, device: torch.device, grid: int = 1) -> BlockMask:
        if (window, grid) not in self._masks:
            self._masks[window, grid] = block_mask(self._chunk, window, device, grid)
        return self._masks[window, grid]

    def _by_segment(self, call: AttentionCall, chunks: list[tuple[Tensor, ...]]) -> Tensor:
        """For any device and option: each segment attends to its ancestors' keys and values, joined with its own."""
        outputs = []
        path: list[_Span] = []
        for span in self._spans:
            path = [*(above for above in path if above.position < span.position), span]
            if span.chunk < len(self._carried):
                continue
            key, value = (torch.cat([chunks[s.chunk][side][:, :, s.keys] for s in path], dim=2) for side in (0, 1))
            stop = span.position
            for query in call.query[:, :, span.keys].split(_TILE, dim=2):
                start, stop = stop, stop + query.shape[2]
                last = np.arange(start, stop)  # the position of the last key that each query sees
                if self._lookahead is not None:
                    last += self._lookahead[last - span.position + span.keys.start]
                seen = slice(call.first_seen(start), last[-1] + 1)
                inputs = (query, key[:, :, seen], value[:, :, seen], start, last, call)
                # These need the whole score matrix, which is too large to keep for the backward pass.
                explicit = call.softcap or call.sinks is not None
                outputs.append(checkpoint(_tile, *inputs, use_reentrant=False) if explicit else _tile(*inputs))
        return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


@cache
def _example_chunk(*, continues: bool) -> Chunk:
    """Return the last `EXAMPLE_TOKENS` of a forest that has a tree with two branches, and one with none."""
    earlier = 301 if continues else 0
    trunk = np.zeros(earlier + 150, np.int64)
    rows = [np.append(trunk, np.full(350, 1)), np.append(trunk, np.full(250, 2)), np.full(EXAMPLE_TOKENS - 750, 3)]
    forest = grow(paths_of([Sample(row, np.ones(len(row), bool)) for row in rows], shift=0))
    if continues:
        return Chunk(forest, (0, earlier, len(forest)), number=1)
    return Chunk(forest, (0, len(forest)))


def _joined(chunks: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Several chunks' keys as one tensor, and their values as another."""
    return tuple(torch.cat(side, dim=2) for side in zip(*chunks, strict=True))


def _tile(query: Tensor, key: Tensor, value: Tensor, start: int, last: Ints, call: AttentionCall) -> Tensor:
    """Attention for the queries from position `start` on, each up to the position `last`. The keys end there too."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    queries = torch.arange(start, start + query.shape[2], device=query.device)
    keys = torch.arange(last[-1] + 1 - key.shape[2], last[-1] + 1, device=query.device)
    mask = keys <= upload(last, query.device)[:, None]
    if call.window:
        mask &= queries[:, None] - keys // call.grid * call.grid < call.window
    if not call.softcap and call.sinks is None:
        return F.scaled_dot_product_attention(query, key, value, mask, call.dropout, scale=call.scale)
    scores = (query @ key.mT).float() * call.scale
    scores = (call.softcap * torch.tanh(scores / call.softcap) if call.softcap else scores).masked_fill(
        ~mask, -torch.inf
    )
    weights = scores.softmax(-1)
    if call.sinks is not None:
        weights = weights * torch.sigmoid(scores.logsumexp(-1) - call.sinks[:, None])[..., None]
    return F.dropout(weights.to(value.dtype), call.dropout) @ value


class _MergedBlocks(torch.autograd.Function):
    """The CPU's flash kernel on two blocks for each segment: itself, and all its descendants at once.

    No key is copied. Blocks are merged through their log-sum-exps, and the kernel's backward, given
    the merged output and log-sum-exp, yields each block's exact share of the gradient.
    """

    @staticmethod
    def forward(ctx: Any, spans: list[_Span], scale: float, query: Tensor, *chunks: Tensor) -> Tensor:
        own = [(span, span.keys, True) for span in spans if span.chunk == len(chunks) // 2 - 1]
        blocks = own + [(span, span.below, False) for span in spans if span.below.start < span.below.stop]
        _, heads, length, width = query.shape
        output = query.new_empty((1, length, heads, width), dtype=torch.float32).transpose(1, 2)
        total = query.new_empty((1, length, heads), dtype=torch.float32).transpose(1, 2)
        for span, rows, causal in blocks:
            key, value = (chunks[2 * span.chunk + side][:, :, span.keys] for side in (0, 1))
            part, weight = cpu_flash_attention(query[:, :, rows], key, value, scale=scale, causal=causal)
            if causal:
                output[:, :, rows], total[:, :, rows] = part, weight
            else:
                output[:, :, rows].lerp_(part.float(), torch.sigmoid(weight - total[:, :, rows])[..., None])
                total[:, :, rows] = torch.logaddexp(total[:, :, rows], weight)
        output = output.to(query.dtype)
        ctx.blocks, ctx.scale = blocks, scale
        ctx.save_for_backward(output, total, query, *chunks)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        output, total, query, *chunks = ctx.saved_tensors
        query_grad, *grads = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, *chunks))
        for span, rows, causal in ctx.blocks:
            key, value = (chunks[2 * span.chunk + side][:, :, span.keys] for side in (0, 1))
            inputs = (upstream[:, :, rows], query[:, :, rows], key, value, output[:, :, rows], total[:, :, rows])
            parts = cpu_flash_attention_backward(*inputs, scale=ctx.scale, causal=causal)
            query_grad[:, :, rows].add_(parts[0])
            for side in (0, 1):
                grads[2 * span.chunk + side][:, :, span.keys].add_(parts[1 + side])
        return None, None, query_grad, *grads
