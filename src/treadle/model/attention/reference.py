"""The reference form of attention: plain PyTorch, for any device, dtype and option.

It takes the queries in tiles. Each tile attends only to the keys that one of its queries sees, so work and memory grow
with what is visible, and not with the square of the row's length.
"""

from collections.abc import Sequence
from dataclasses import dataclass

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
CPU_TILE = 192
CPU_DECODING_TILE = 4
GPU_TILE = 512
GPU_DECODING_TILE = 64

_MOST_COPIED_KEYS = 8  # for each query of a tile; a larger copy is not kept for the backward pass


@dataclass(frozen=True)
class Tile:
    """Some neighbouring queries, and the keys that any of them sees."""

    places: slice | Tensor  # where those keys lie; a slice, which needs no copy, if they lie together
    bias: Tensor  # [queries, keys]; 0 where the query sees the key, and minus infinity elsewhere


def plan_tiles(ranges: KeyRanges, window: Window | None, device: torch.device, dtype: torch.dtype) -> list[Tile]:
    """Cut the queries into tiles. The result serves every layer of the pass that has this window."""
    sees = ranges.mask_function(window, device)
    expiry = ranges.expiry(window)
    places = ranges.places()
    length = len(ranges.query_positions)
    size = _tile_size(device, decoding=ranges.decoding)
    if device.type == "cpu" and ranges.pages is not None:
        dtype = torch.float32  # The sampler has too few queries for a CPU to gain from 16-bit products.

    tiles = []
    for start in range(0, length, size):
        stop = min(start + size, length)
        keys = np.flatnonzero((ranges.first < stop) & (ranges.until > start))
        if window is not None:
            keys = keys[_lowest_positions(ranges, keys, start, stop) < expiry[keys]]
        queries = torch.arange(start, stop, device=device)
        visible = sees(queries[:, None], upload(keys, device))
        bias = torch.where(visible, 0.0, -torch.inf).to(dtype)
        tiles.append(Tile(places=_as_index(places[keys], device), bias=bias))
    return tiles


def attend(call: AttentionCall, key: Tensor, value: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """Return the attention of the call's queries to these keys and values, as [1, tokens, heads, value_dim]."""
    queries = call.query.split([len(tile.bias) for tile in tiles], dim=2)
    outputs = []
    with torch.autocast(key.device.type, enabled=False):
        for query, tile in zip(queries, tiles, strict=True):
            if torch.is_grad_enabled() and _is_too_large_to_keep(call, tile):
                output = checkpoint(_attend_tile, query, key, value, tile, call, use_reentrant=False)
            else:
                output = _attend_tile(query, key, value, tile, call)
            outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1).to(call.query.dtype)


def _tile_size(device: torch.device, *, decoding: bool) -> int:
    if device.type == "cpu":
        return CPU_DECODING_TILE if decoding else CPU_TILE
    return GPU_DECODING_TILE if decoding else GPU_TILE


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
    """Return whether the backward pass should compute the tile again, rather than keep its scores or copied keys."""
    queries, keys = tile.bias.shape
    is_copied = isinstance(tile.places, Tensor)
    return _needs_scores(call) or (is_copied and keys > _MOST_COPIED_KEYS * queries)


def _attend_tile(query: Tensor, key: Tensor, value: Tensor, tile: Tile, call: AttentionCall) -> Tensor:
    """Return one tile's attention, as [1, heads, queries, value_dim]."""
    dtype = tile.bias.dtype
    key = _select(key, tile.places).to(dtype)
    value = _select(value, tile.places).to(dtype)
    # The heads that share a key become one entry of a batch: [kv_heads, group, queries, head_dim].
    query = query[0].unflatten(0, (len(key), -1)).to(dtype)
    if _needs_scores(call):
        output = _by_scores(query, key, value, tile.bias, call)
    else:
        output = _by_fused_kernel(query, key, value, tile.bias, call)
    return output.flatten(0, 1)[None]


def _select(tensor: Tensor, places: slice | Tensor) -> Tensor:
    """Return the keys or the values in these places, as [kv_heads, keys, width]."""
    if isinstance(places, slice):
        return tensor[0, :, places]
    by_token = tensor[0].transpose(0, 1)  # A token's heads lie together, so this order is the faster one to copy.
    return by_token.index_select(0, places).transpose(0, 1)


def _by_fused_kernel(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, call: AttentionCall) -> Tensor:
    # The fused GPU kernels that take a mask do not all take grouped heads. Expanding the keys copies nothing.
    group = query.shape[1]
    key = key[:, None].expand(-1, group, -1, -1)
    value = value[:, None].expand(-1, group, -1, -1)
    return F.scaled_dot_product_attention(query, key, value, bias, dropout_p=call.dropout, scale=call.scale)


def _by_scores(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, call: AttentionCall) -> Tensor:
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
