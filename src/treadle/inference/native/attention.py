"""Attention over the paged cache, for a chunk of a prompt and for one new token of many samples.

Each class is built once for a forward pass, and keeps its indices and masks for all layers with the same window.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from treadle.inference.native.cache import Pages
from treadle.inference.native.prefixes import Prefix
from treadle.internals.torch import cpu_flash_attention
from treadle.model.attention.interface import AttentionCall

# Finite, so that a row which sees none of the shared keys gets a weight of zero there, and not NaN.
_HIDDEN = np.float32(-1e30)


@dataclass(frozen=True)
class View:
    pages: Tensor
    bias: Tensor  # added to the scores


def _view(pages: Pages, visible: NDArray[np.bool_], device: torch.device) -> View:
    bias = np.where(visible, np.float32(0), _HIDDEN)
    return View(torch.from_numpy(pages.reshape(-1)).to(device), torch.from_numpy(bias).to(device))


class PrefillAttention:
    """The last `size` tokens of one sequence, whose pages from position 0 on are `pages`."""

    def __init__(self, pages: Pages, size: int, lookahead: Pages | None = None) -> None:
        """`lookahead` says for each of the tokens how many later ones it sees, as within some images."""
        self.size, self._lookahead = size, 0 if lookahead is None else lookahead[:, None]
        self._pages = pages
        self._views: dict[tuple[int | None, int], View] = {}

    def __call__(self, query: Tensor, layer: Tensor, call: AttentionCall) -> Tensor:
        """[size, heads, head_dim] to [size, heads, value_dim]."""
        if (call.window, call.grid) not in self._views:
            self._views[call.window, call.grid] = self._plan(call)
        view = self._views[call.window, call.grid]
        query = query.transpose(0, 1)[None]
        stored = layer.index_select(0, view.pages).transpose(0, 1)[None]
        if query.is_cpu or call.softcap or call.sinks is not None:
            output, total = _attend(query, stored, view.bias, call)
            return _with_sinks(output[0].transpose(0, 1), total[0].T, call)
        # The fused GPU kernels that take a mask do not all take grouped heads.
        key, value = _split(stored.repeat_interleave(query.shape[1] // stored.shape[1], dim=1), query)
        return F.scaled_dot_product_attention(query, key, value, view.bias == 0, scale=call.scale)[0].transpose(0, 1)

    def _plan(self, call: AttentionCall) -> View:
        length = len(self._pages)
        queries = np.arange(length - self.size, length)[:, None]
        keys = np.arange(call.first_seen(length - self.size), length)
        visible = (keys <= queries + self._lookahead) & (keys >= call.first_seen(queries))
        return _view(self._pages[keys], visible, call.query.device)


class DecodeAttention:
    """The newest token of a few neighbouring samples.

    Their shared prefixes are read once, in one matmul with all their queries. Each sample's own tokens are a second,
    batched attention. The two results are weighted by their softmax denominators.
    """

    def __init__(self, paths: Sequence[Sequence[Prefix]], own: Sequence[Pages]) -> None:
        self.size = len(own)
        self._paths = paths
        self._own = own
        self._lengths = np.array([path[-1].stop if path else 0 for path in paths]) + [len(pages) for pages in own]
        self._views: dict[tuple[int | None, int], tuple[View, View | None]] = {}

    def __call__(self, query: Tensor, layer: Tensor, call: AttentionCall) -> Tensor:
        """[size, heads, head_dim] to [size, heads, value_dim]."""
        if (call.window, call.grid) not in self._views:
            self._views[call.window, call.grid] = self._plan_own(call), self._plan_shared(call)
        own, shared = self._views[call.window, call.grid]
        rows, heads, width = query.shape
        kv_heads = layer.shape[1]

        # The heads that share a key stand in for the query's length, so each key is read once.
        stored = layer.index_select(0, own.pages).view(rows, -1, *layer.shape[1:]).transpose(1, 2)
        output, total = _attend(query.reshape(rows, kv_heads, -1, width), stored, own.bias, call)
        output, total = output.reshape(rows, heads, -1), total.reshape(rows, heads)
        if shared is None:
            return _with_sinks(output, total, call)
        stored = layer.index_select(0, shared.pages).transpose(0, 1)[None]
        other, other_total = _attend(query.transpose(0, 1)[None], stored, shared.bias, call)
        output = torch.lerp(output, other[0].transpose(0, 1), torch.sigmoid(other_total[0].T - total)[..., None])
        return _with_sinks(output, torch.logaddexp(total, other_total[0].T), call)

    def _plan_own(self, call: AttentionCall) -> View:
        counts = self._lengths - call.first_seen(self._lengths - 1)
        seen = [pages[-count:] for pages, count in zip(self._own, counts, strict=True)]
        lengths = np.array([len(pages) for pages in seen])
        # Short rows repeat a page of their own: one that was never written may hold NaN, which no mask hides.
        table = np.full((self.size, lengths.max()), [pages[:1] for pages in seen])
        visible = np.arange(lengths.max()) < lengths[:, None]
        table[visible] = np.concatenate(seen)
        return _view(table, visible[:, None, None], call.query.device)

    def _plan_shared(self, call: AttentionCall) -> View | None:
        users: dict[Prefix, list[int]] = {}
        for row, path in enumerate(self._paths):
            for prefix in path:
                users.setdefault(prefix, []).append(row)
        if not users:
            return None
        pages = np.concatenate([prefix.pages for prefix in users if prefix.pages is not None])
        visible = np.zeros((self.size, len(pages)), dtype=np.bool_)
        column = 0
        for prefix, rows in users.items():
            visible[rows, column : column + prefix.stop - prefix.start] = True
            column += prefix.stop - prefix.start
        if call.window:
            positions = np.concatenate([np.arange(prefix.start, prefix.stop) for prefix in users])
            visible &= positions >= call.first_seen(self._lengths - 1)[:, None]
            needed = visible.any(axis=0)
            pages, visible = pages[needed], np.ascontiguousarray(visible[:, needed])
        return _view(pages, visible, call.query.device) if len(pages) else None


def _with_sinks(output: Tensor, total: Tensor, call: AttentionCall) -> Tensor:
    """`total` is the log-sum-exp of the keys' scores: [rows, heads]."""
    return output if call.sinks is None else output * torch.sigmoid(total - call.sinks)[..., None]


def _split(stored: Tensor, query: Tensor) -> tuple[Tensor, ...]:
    return stored.tensor_split((query.shape[-1],), dim=-1)


def _attend(query: Tensor, stored: Tensor, bias: Tensor, call: AttentionCall) -> tuple[Tensor, Tensor]:
    """Float32 attention, [batch, heads, queries, value_dim], and its log-sum-exp, [batch, heads, queries]."""
    query = query.float()
    key, value = _split(stored.float(), query)
    if query.is_cpu and not call.softcap and key.shape == value.shape:
        return cpu_flash_attention(query, key, value, bias=bias, scale=call.scale)
    batch, heads, length, width = query.shape
    with torch.autocast(query.device.type, enabled=False):
        scores = (query * call.scale).reshape(batch, key.shape[1], -1, width) @ key.transpose(2, 3)
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        scores = scores.view(batch, heads, length, -1) + bias
        output = scores.softmax(-1).view(batch, key.shape[1], -1, key.shape[2]) @ value
        return output.view(batch, heads, length, -1), scores.logsumexp(-1)
