"""The reference form of attention: plain PyTorch, for any device, dtype and option.

It takes the queries in tiles. Each tile attends only to the keys that one of its queries sees, so work and memory grow
with what is visible, and not with the square of the row's length.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from treadle.batching.forest import Ints
from treadle.engine.hardware import upload
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import NEVER, KeyRanges, Window

# These are the numbers of queries in a tile. A large tile wastes products on keys that few of its queries see. A CPU
# minds that waste, while a GPU minds the launches of many small tiles more.
CPU_TILE = 64
_CPU_LARGEST_TILE = 256
_CPU_DECODING_TILE = 4
_GPU_TILE = 512
_GPU_DECODING_TILE = 16

_MOST_KEYS_PER_QUERY = 8  # The copies that a tile with more keys makes are not kept for the backward pass.


@dataclass(frozen=True)
class Tile:
    """Some neighbouring queries, and the keys that any of them sees."""

    places: slice | Tensor  # where those keys lie; a slice, which needs no copy, if they lie together
    bias: Tensor  # [queries, keys]; 0 where the query sees the key, and minus infinity elsewhere
    stacks_heads: bool  # whether the heads that share a key are run as one head with more queries

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the tile is computed."""
        return self.bias.dtype


def plan_tiles(ranges: KeyRanges, window: Window | None, device: torch.device, dtype: torch.dtype) -> list[Tile]:
    """Cut the queries into tiles. The result serves every layer of the pass that has this window."""
    sees = ranges.mask_function(window, device)
    expiry = ranges.expiry(window)
    places = ranges.places()
    if ranges.decoding or (ranges.pages is not None and device.type == "cpu"):
        # The sampler gains little from 16-bit products here, so it takes more exact ones.
        dtype = torch.promote_types(dtype, torch.float32)
    # Stacking reads each key only once, which is the main cost in decoding. A GPU always stacks, because its fused
    # kernels that take a mask do not all take grouped heads.
    stacks_heads = ranges.decoding or device.type != "cpu"

    tiles = []
    for start, stop in pairwise(_tile_bounds(ranges, device)):
        keys = np.flatnonzero((ranges.first < stop) & (ranges.until > start))
        if window is not None:
            keys = keys[_lowest_positions(ranges, keys, start, stop) < expiry[keys]]
        queries = torch.arange(start, stop, device=device)
        visible = sees(queries[:, None], upload(keys, device))
        bias = torch.where(visible, 0.0, -torch.inf).to(dtype)
        tiles.append(Tile(places=_as_index(places[keys], device), bias=bias, stacks_heads=stacks_heads))
    return tiles


def attend(call: AttentionCall, key: Tensor, value: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """Return the attention of the call's queries to keys and values of [1, kv_heads, places, width]."""
    key_rows = key[0].transpose(0, 1)
    value_rows = value[0].transpose(0, 1)

    def attend_tile(query: Tensor, tile: Tile) -> Tensor:
        inputs = (call, query, key_rows, value_rows, tile)
        if torch.is_grad_enabled() and _is_too_large_to_keep(call, tile):
            return checkpoint(_select_and_attend, *inputs, use_reentrant=False)
        return _select_and_attend(*inputs)

    return _tile_by_tile(call, tiles, attend_tile)


def attend_to_cache(call: AttentionCall, cache: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """Return the attention of the call's queries to a cache of [pages, kv_heads, head_dim + value_dim]."""

    def attend_tile(query: Tensor, tile: Tile) -> Tensor:
        # Copying whole pages is three times as fast as copying their keys and their values apart.
        key, value = _select(cache, tile).tensor_split([query.shape[-1]], dim=-1)
        return _attend_tile(call, query, key, value, tile)

    return _tile_by_tile(call, tiles, attend_tile)


def _tile_by_tile(call: AttentionCall, tiles: Sequence[Tile], attend_tile: Callable[[Tensor, Tile], Tensor]) -> Tensor:
    """Run `attend_tile` on each tile's queries, and return all the outputs as [1, tokens, heads, value_dim]."""
    # The heads that share a key are put together: [kv_heads, group, tokens, head_dim].
    grouped = call.query[0].unflatten(0, (call.key.shape[1], -1)).to(tiles[0].dtype)
    queries = grouped.split([len(tile.bias) for tile in tiles], dim=2)
    outputs = []
    with torch.autocast(call.query.device.type, enabled=False):
        for query, tile in zip(queries, tiles, strict=True):
            outputs.append(attend_tile(query, tile).permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)[None].to(call.query.dtype)


def _tile_bounds(ranges: KeyRanges, device: torch.device) -> list[int]:
    """Return the number of each tile's first query, and then the number of queries."""
    length = len(ranges.query_positions)
    bounds = [0]
    while bounds[-1] < length:
        start = bounds[-1]
        size = _tile_size(int(ranges.query_positions[start]), device, decoding=ranges.decoding)
        bounds.append(min(start + size, length))
    return bounds


def _tile_size(position: int, device: torch.device, *, decoding: bool) -> int:
    """Return the number of queries in a tile whose first query has this position."""
    if device.type != "cpu":
        return _GPU_DECODING_TILE if decoding else _GPU_TILE
    if decoding:
        return _CPU_DECODING_TILE
    # Far into a text, the queries share so many keys that a larger tile wastes little.
    multiple = max(position // (3 * CPU_TILE), 1)
    return min(multiple * CPU_TILE, _CPU_LARGEST_TILE)


def _lowest_positions(ranges: KeyRanges, keys: Ints, start: int, stop: int) -> Ints:
    """Return, for each of these keys, the lowest position among the queries of its range that lie in this tile."""
    size = stop - start
    from_diagonal = np.where(np.tri(size, k=-1, dtype=bool), NEVER, ranges.query_positions[start:stop])
    lowest = np.minimum.accumulate(from_diagonal, axis=1)  # Entry [a, b] is the lowest among the queries a to b.
    first = np.maximum(ranges.first[keys], start) - start
    last = np.minimum(ranges.until[keys], stop) - start - 1
    return lowest[first, last]


def _as_index(places: Ints, device: torch.device) -> slice | Tensor:
    if (np.diff(places) == 1).all():
        return slice(int(places[0]), int(places[-1]) + 1)
    return upload(places, device)


def _needs_scores(call: AttentionCall) -> bool:
    """Return whether the call has an option that torch's fused attention lacks."""
    return bool(call.softcap) or call.sinks is not None


def _is_too_large_to_keep(call: AttentionCall, tile: Tile) -> bool:
    """Return whether the backward pass should compute the tile again, rather than keep its scores or its copies."""
    queries, keys = tile.bias.shape
    makes_copies = isinstance(tile.places, Tensor) or tile.stacks_heads  # of the keys, or of the bias
    return _needs_scores(call) or (makes_copies and keys > _MOST_KEYS_PER_QUERY * queries)


def _select(rows: Tensor, tile: Tile) -> Tensor:
    """Return the tile's part of keys or values of [places, kv_heads, width], as [kv_heads, keys, width]."""
    if isinstance(tile.places, slice):
        selected = rows[tile.places]
    else:
        selected = rows.index_select(0, tile.places)
    return selected.to(tile.dtype).transpose(0, 1)


def _select_and_attend(call: AttentionCall, query: Tensor, key_rows: Tensor, value_rows: Tensor, tile: Tile) -> Tensor:
    return _attend_tile(call, query, _select(key_rows, tile), _select(value_rows, tile), tile)


def _attend_tile(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, tile: Tile) -> Tensor:
    """Return the attention of queries of [kv_heads, group, queries, head_dim] to the tile's keys and values."""
    if _needs_scores(call):
        return _by_scores(call, query, key, value, tile.bias)

    kv_heads, group, queries, _ = query.shape
    if tile.stacks_heads:
        query = query.reshape(kv_heads, 1, group * queries, -1)
        key = key[:, None]
        value = value[:, None]
        bias = tile.bias.repeat(group, 1)
    else:
        key = key[:, None].expand(-1, group, -1, -1)
        value = value[:, None].expand(-1, group, -1, -1)
        bias = tile.bias
    output = F.scaled_dot_product_attention(query, key, value, bias, dropout_p=call.dropout, scale=call.scale)
    return output.reshape(kv_heads, group, queries, -1)


def _by_scores(call: AttentionCall, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
    """Return a tile's attention by the formula itself, which keeps the whole matrix of scores."""
    kv_heads, group, queries, _ = query.shape
    scores = (query.flatten(1, 2) @ key.mT).unflatten(1, (group, queries))
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) * call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    scores = scores + bias
    weights = scores.softmax(-1)
    if call.sinks is not None:
        sinks = call.sinks.view(kv_heads, group, 1, 1)
        weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    weights = F.dropout(weights.to(value.dtype), call.dropout)
    return (weights.flatten(1, 2) @ value).unflatten(1, (group, queries))
