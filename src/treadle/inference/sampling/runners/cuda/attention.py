"""Launches the Triton kernels for a forward pass's attention, in a form that compiled layers can call too."""

import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from triton import next_power_of_2

from treadle.inference.sampling.runners.cuda import kernels, pass_plan
from treadle.inference.sampling.runners.cuda.pass_plan import POSITIONS, PassPlan, Tiling
from treadle.inference.sampling.runners.key_value_cache import KeyValueCache
from treadle.model.attention.interface import Attend, AttentionCall
from treadle.model.recurrent.interface import RecurrentCall

_NO_WINDOW = 2**30
_TILE_QUERIES = 64
_MIN_BLOCK = 16  # Triton multiplies no smaller matrices.
_MAX_BLOCK_KEYS = 64
_BLOCK_BYTES = 16384  # of the keys that a program reads at once
_INTERPRETER_PROCESSORS = 4

_traced_layer = threading.local()  # While a compiled layer runs, this has its `number` and its pass's `operations`.


def tiling_for(calls: Collection[AttentionCall], device: torch.device, *, lean: bool = False) -> Tiling:
    """Return the sizes that suit this device, and a model whose layers make these calls."""
    processors = _INTERPRETER_PROCESSORS
    if device.type == "cuda":
        processors = torch.cuda.get_device_properties(device).multi_processor_count
    largest_group = max((call.query.shape[1] // call.key.shape[1] for call in calls), default=1)
    fewest_kv_heads = min((call.key.shape[1] for call in calls), default=1)
    tokens = _tile_queries(lean) // largest_group
    return Tiling(tokens=max(1, tokens), programs=max(1, 2 * processors // fewest_kv_heads), lean=lean)


@dataclass(frozen=True)
class TritonOperations:
    """The attention and the recurrences of one pass. It caches the pass's keys and values, and is `Traceable`."""

    cache: KeyValueCache
    plan: PassPlan
    tiling: Tiling
    recur: Callable[[RecurrentCall], Tensor] | None = None
    can_be_traced: bool = True

    def __call__(self, call: AttentionCall) -> Tensor:
        if self.plan.tails is None:
            return self._prefill(call)
        return self._step(call)

    @property
    def length(self) -> int:
        return self.plan.length

    @contextmanager
    def traced(self, layer: int, tiles: str) -> Iterator[Attend]:
        """Give attention as one opaque operation, so that one compiled graph serves every layer, plan and cache."""
        _traced_layer.operations = self
        _traced_layer.number = layer
        try:
            yield _attend_opaquely
        finally:
            del _traced_layer.operations

    def example(self, layer: int) -> "TritonOperations":
        return self  # The first pass is a warm-up of a fixed length.

    def reference(self) -> Attend:
        return self  # The kernels have a probe of their own.

    def _prefill(self, call: AttentionCall) -> Tensor:
        assert self.plan.new_pages is not None and self.plan.last_seen is not None
        # Writing first lets a token attend to earlier ones of the same pass.
        self.cache.write(call.layer, self.plan.new_pages, call.key, call.value)
        outputs, _ = self._attend_tiles(call, self.plan.last_seen, programs=len(self.plan.tiles), parts=1)
        return outputs

    def _step(self, call: AttentionCall) -> Tensor:
        plan = self.plan
        _, heads, rows, _ = call.query.shape
        _, kv_heads, _, value_width = call.value.shape
        parts = pass_plan.max_parts(rows) if len(plan.tiles) else 1
        programs = min(len(plan.tiles), self.tiling.programs)
        # A row's sinks count once, where its parts are merged.
        without_sinks = replace(call, sinks=None)
        outputs, log_totals = self._attend_tiles(without_sinks, plan.inputs[POSITIONS], programs=programs, parts=parts)
        merged = call.value.new_empty(1, rows, heads, value_width)
        kernels.attend_rows[rows, kv_heads](
            *_with_strides(call.query),
            *_with_strides(call.key),
            *_with_strides(call.value),
            positions=plan.inputs[POSITIONS],
            tails=plan.tails,
            outputs=outputs,
            log_totals=log_totals,
            merged=merged,
            max_parts=parts,
            QUERIES=max(_MIN_BLOCK, next_power_of_2(heads // kv_heads)),
            **self._common_arguments(call),
        )
        return merged

    def _attend_tiles(
        self, call: AttentionCall, last_seen: Tensor, *, programs: int, parts: int
    ) -> tuple[Tensor, Tensor]:
        """Return the output of each part of each token, and the log-sum-exp of its scores."""
        _, heads, tokens, _ = call.query.shape
        _, kv_heads, _, value_width = call.value.shape
        outputs = call.value.new_empty(1, tokens * parts, heads, value_width)
        log_totals = call.value.new_empty(tokens * parts, heads, dtype=torch.float32)
        if programs > 0:
            kernels.attend_tiles[programs, kv_heads](
                *_with_strides(call.query),
                positions=self.plan.inputs[POSITIONS],
                last_seen=last_seen,
                tiles=self.plan.tiles,
                tile_count=self.plan.tile_count,
                outputs=outputs,
                log_totals=log_totals,
                max_parts=parts,
                QUERIES=max(_tile_queries(self.tiling.lean), next_power_of_2(heads // kv_heads)),
                **self._common_arguments(call),
            )
        return outputs, log_totals

    def _common_arguments(self, call: AttentionCall) -> dict[str, object]:
        """Return the keywords that both kernels take."""
        cache = self.cache.layers[call.layer]
        _, heads, _, key_width = call.query.shape
        _, kv_heads, _, value_width = call.value.shape
        key_lanes = max(_MIN_BLOCK, next_power_of_2(key_width))
        keys_that_fit = _BLOCK_BYTES // (key_lanes * cache.itemsize)
        block_keys = min(_MAX_BLOCK_KEYS, max(_MIN_BLOCK, keys_that_fit))
        return {
            "cache": cache,
            "table": self.plan.table,
            "sinks": call.sinks,
            "scale": float(call.scale),
            "window": call.window or _NO_WINDOW,
            "WINDOW_GRID": call.grid,
            "CAP": float(call.softcap or 0),
            "HEADS": heads,
            "KV_HEADS": kv_heads,
            "KEY": key_width,
            "VALUE": value_width,
            "KEY_LANES": key_lanes,
            "VALUE_LANES": max(_MIN_BLOCK, next_power_of_2(value_width)),
            "KEYS": _MIN_BLOCK if self.tiling.lean else block_keys,
            "num_warps": 4,
            "num_stages": 1 if self.tiling.lean else 3,
        }


def _tile_queries(lean: bool) -> int:
    return _MIN_BLOCK if lean else _TILE_QUERIES


def _with_strides(tensor: Tensor) -> tuple[Tensor, int, int]:
    """Return [1, heads, tokens, width] as the kernels take it: with its strides for a head and for a token."""
    if tensor.stride(3) != 1:
        tensor = tensor.contiguous()
    return tensor, tensor.stride(1), tensor.stride(2)


def _attend_opaquely(call: AttentionCall) -> Tensor:
    window = call.window or _NO_WINDOW
    cap = float(call.softcap or 0)
    return _paged_attention(call.query, call.key, call.value, call.sinks, float(call.scale), window, call.grid, cap)


@torch.library.custom_op("treadle::paged_attention", mutates_args=())
def _paged_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, scale: float, window: int, grid: int, cap: float
) -> Tensor:
    call = AttentionCall(
        layer=_traced_layer.number,
        query=query,
        key=key,
        value=value,
        scale=scale,
        window=window,
        softcap=cap,
        dropout=0.0,
        sinks=sinks,
        grid=grid,
    )
    return _traced_layer.operations(call)


@_paged_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *settings: object) -> Tensor:
    return value.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
