"""A forward pass's attention over the paged cache, in a form that compiled layers can call too."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from treadle.inference.native.cuda import kernels
from treadle.inference.native.cuda.plan import Plan, Tiling, most_parts
from treadle.model.attention.interface import Attend, AttentionCall

_NO_WINDOW = 2**30
_TILE_QUERIES = 64
_LEAST_BLOCK = 16  # Triton multiplies no smaller matrices
_BLOCK_BYTES = 16384  # of the keys that a program reads at once

_current = threading.local()


def tiling_for(calls: Iterable[AttentionCall], device: torch.device, *, lean: bool = False) -> Tiling:
    heads = [(call.query.shape[1], call.key.shape[1]) for call in calls]
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 4
    tokens = (_LEAST_BLOCK if lean else _TILE_QUERIES) // max(queries // keys for queries, keys in heads)
    return Tiling(max(1, tokens), max(1, 2 * processors // min(keys for _, keys in heads)), lean)


def empty_layer(call: AttentionCall, pages: int) -> Tensor:
    """The cache of the layer that makes such calls: [pages, kv_heads, head_dim + value_dim]."""
    return call.value.new_empty(pages, call.key.shape[1], call.key.shape[3] + call.value.shape[3])


@dataclass(frozen=True)
class PagedAttention:
    """An `Attend` function that is `Traceable`. It caches the pass's keys and values."""

    layers: Mapping[int, Tensor]
    plan: Plan
    tiling: Tiling

    def __call__(self, call: AttentionCall) -> Tensor:
        return self._attend(call.layer, *_arguments(call))

    @property
    def length(self) -> int:
        return self.plan.inputs.shape[1]

    @property
    def can_be_traced(self) -> bool:
        return True

    @contextmanager
    def traced(self, layer: int, tiles: str) -> Iterator[Attend]:
        """The compiler sees one opaque operation, so its graph serves every layer, every plan and every cache."""
        _current.attend = partial(self._attend, layer)
        try:
            yield _traced
        finally:
            del _current.attend

    def example(self, layer: int) -> "PagedAttention":
        return self  # the first pass is a warm-up of a fixed length

    def reference(self) -> Attend:
        return self  # the kernels have a probe of their own

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, cap: float
    ) -> Tensor:
        plan, cache = self.plan, self.layers[layer]
        _, heads, tokens, width = query.shape
        _, kv_heads, _, value_width = value.shape
        key_lanes, value_lanes = (max(16, next_power_of_2(each)) for each in (width, value_width))
        group = next_power_of_2(heads // kv_heads)
        lean = self.tiling.lean
        keys = min(64, max(_LEAST_BLOCK, _BLOCK_BYTES // (key_lanes * cache.itemsize)))
        settings = {
            "scale": scale,
            "window": window,
            "CAP": cap,
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "KEY": width,
            "VALUE": value_width,
            "KEY_LANES": key_lanes,
            "VALUE_LANES": value_lanes,
            "KEYS": _LEAST_BLOCK if lean else keys,
            "num_warps": 4,
            "num_stages": 1 if lean else 3,
        }
        queries, reading = _strided(query), (plan.inputs[1], cache, plan.table)

        parts = 1 if plan.tails is None or not len(plan.tiles) else most_parts(tokens)
        outputs = value.new_empty(1, tokens * parts, heads, value_width)
        totals = value.new_empty(tokens * parts, heads, dtype=torch.float32)
        if plan.pages is not None:  # first, so that a token can attend to earlier ones of the same pass
            cache.index_copy_(0, plan.pages, torch.cat((key[0].transpose(0, 1), value[0].transpose(0, 1)), -1))
        if len(plan.tiles):
            programs = len(plan.tiles) if plan.tails is None else min(len(plan.tiles), self.tiling.programs)
            kernels.attend_tiles[programs, kv_heads](
                *(*queries, *reading, plan.tiles, plan.tile_count, outputs, totals, parts),
                **settings,
                QUERIES=max(_LEAST_BLOCK if lean else _TILE_QUERIES, group),
            )
        if plan.tails is None:
            return outputs
        merged = value.new_empty(1, tokens, heads, value_width)
        kernels.attend_rows[tokens, kv_heads](
            *(*queries, *_strided(key), *_strided(value), *reading, plan.tails, outputs, totals, merged, parts),
            **settings,
            QUERIES=max(_LEAST_BLOCK, group),
        )
        return merged


def _strided(tensor: Tensor) -> tuple[Tensor, int, int]:
    """[1, heads, tokens, width] as the kernels take it: with its strides for a head and for a token."""
    tensor = tensor if tensor.stride(3) == 1 else tensor.contiguous()
    return tensor, tensor.stride(1), tensor.stride(2)


def _arguments(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor, float, int, float]:
    return call.query, call.key, call.value, float(call.scale), call.window or _NO_WINDOW, float(call.softcap or 0)


def _traced(call: AttentionCall) -> Tensor:
    return _paged_attention(*_arguments(call))


@torch.library.custom_op("treadle::paged_attention", mutates_args=())
def _paged_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int, cap: float) -> Tensor:
    return _current.attend(query, key, value, scale, window, cap)


@_paged_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
    return value.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
