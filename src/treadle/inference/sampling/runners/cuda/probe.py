"""Checks the Triton kernels against plain PyTorch, at a model's own sizes and in its own precision."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle.inference.requests import Sampling
from treadle.inference.sampling.active_request import ActiveRequest
from treadle.inference.sampling.prefix_cache import PrefixCache
from treadle.inference.sampling.runners.cuda import pass_plan
from treadle.inference.sampling.runners.cuda.attention import TritonOperations
from treadle.inference.sampling.runners.cuda.pass_plan import TOKEN_IDS, PassPlan, Tiling
from treadle.inference.sampling.runners.cuda.picking import RowSettings, pick_tokens
from treadle.inference.sampling.runners.key_value_cache import KeyValueCache
from treadle.inference.sampling.runners.masks import decoding_mask, prefill_mask
from treadle.inference.sampling.scheduler import Scheduler
from treadle.model import backbone
from treadle.model.attention.dispatch import RangeAttention
from treadle.model.attention.interface import AttentionCall
from treadle.model.attention.ranges import KeyRanges
from treadle.model.checking import FLOAT32_MODEL, HALF_ATTENTION, ROUNDING_STEPS, Results, agrees

_WINDOW = 11
_PAGES = 256
_SCRATCH_PAGE = _PAGES - 1
_IMAGE_TOKENS = 5


def attention_agrees(calls: Iterable[AttentionCall], tiling: Tiling) -> bool:
    """Return whether the kernels give the reference's results for each kind of call among those of a model's layers."""
    call_of_kind = {_kind(call): call for call in calls}
    return all(_agrees(_with_short_window(call), tiling) for call in call_of_kind.values())


def picking_agrees(model: PreTrainedModel, hidden: Tensor, logits: Tensor) -> bool:
    """Return whether tokens picked from `logits` get the log-probs that the trainer computes from `hidden`."""
    rows = torch.arange(len(hidden), device=hidden.device)
    tokens = torch.empty_like(rows)
    logprobs = torch.empty_like(rows, dtype=torch.float32)
    settings = RowSettings.of(range(len(hidden)), [Sampling(1)] * len(hidden), hidden.device)
    pick_tokens(logits, settings, positions=rows, tokens=tokens, logprobs=logprobs)
    expected = backbone.logits(model, hidden).log_softmax(-1)[rows, tokens]
    return agrees(Results.of_logprobs(expected), Results.of_logprobs(logprobs), FLOAT32_MODEL, may_overflow=True)


def admitted(prompts: Sequence[list[int]], *, max_new_tokens: int, pages: int) -> Scheduler:
    """Return a scheduler whose batch has a request for each of these prompts, for a pass outside any engine."""
    cache = PrefixCache()
    cache.pool.grow_to(pages)
    scheduler = Scheduler(cache, max_running=len(prompts))
    sampling = Sampling(max_new_tokens)
    scheduler.add([ActiveRequest(number, prompt, number, sampling) for number, prompt in enumerate(prompts)])
    scheduler.admit()
    return scheduler


def _kind(call: AttentionCall) -> tuple[object, ...]:
    sizes = (call.query.shape, call.key.shape, call.value.shape)
    return sizes, call.value.dtype, bool(call.window), call.grid > 1, call.softcap, call.sinks is None


def _with_short_window(call: AttentionCall) -> AttentionCall:
    if not call.window:
        return call
    return replace(call, window=_WINDOW, grid=_WINDOW if call.grid > 1 else 1)


def _agrees(call: AttentionCall, tiling: Tiling) -> bool:
    """Compare a prefill and a step, of two prompts with a prefix in common and one that ends in an image."""
    trunk = list(range(pass_plan.MIN_SHARED + 3))
    prompts = [[*trunk, 100], [*trunk, 101, 102, 103], list(range(110, 180))]
    scheduler = admitted(prompts, max_new_tokens=2, pages=_SCRATCH_PAGE)
    layer = _TrialLayer(call, tiling)

    spans = scheduler.next_prefill(max_tokens=_PAGES)
    lookahead = np.zeros(sum(span.length for span in spans), dtype=np.int64)
    lookahead[-_IMAGE_TOKENS:] = np.arange(_IMAGE_TOKENS)[::-1]
    plan = pass_plan.plan_prefill(spans, tiling, lookahead)
    pages = np.concatenate([span.pages for span in spans])
    expected = [layer.by_reference(plan, prefill_mask(spans, lookahead), pages)]
    found = [layer.by_kernels(plan)]

    for number, row in enumerate(scheduler.take_prefilled()):
        row.request.tokens.append(200 + number)
    rows = scheduler.next_decoding(steps=1)
    plan = pass_plan.plan_step(rows, tiling, _SCRATCH_PAGE)
    pages = np.array([row.reply.pages[-1] for row in rows])
    expected.append(layer.by_reference(plan, decoding_mask(rows), pages))
    found.append(layer.by_kernels(plan)[: len(rows)])

    device = call.query.device
    return _outputs_agree(torch.cat(expected).to(device), torch.cat(found).double(), call.value.dtype)


class _TrialLayer:
    """An attention layer like that of `call`, in which a token's id picks its random query, key and value."""

    def __init__(self, call: AttentionCall, tiling: Tiling) -> None:
        generator = torch.Generator().manual_seed(0)

        def random_like(tensor: Tensor) -> Tensor:
            return torch.randn(1, tensor.shape[1], _PAGES, tensor.shape[3], generator=generator)

        # The scores are about 1, so that every key counts.
        query = (random_like(call.query) / (call.scale * call.query.shape[3] ** 0.5)).to(call.query.dtype)
        key = random_like(call.key).to(call.key.dtype)
        value = random_like(call.value).to(call.value.dtype)
        sinks = None
        if call.sinks is not None:
            sinks = torch.linspace(1, 4, len(call.sinks)).to(call.sinks.dtype)
        on_host = replace(call, query=query, key=key, value=value, sinks=sinks)

        self._tiling = tiling
        self._on_device = _moved(on_host, call.query.device)
        self._in_float64 = _moved(on_host, torch.float64)
        self._device_cache = _cache_of_nan(self._on_device)
        self._float64_cache = _cache_of_nan(self._in_float64)

    def by_kernels(self, plan: PassPlan) -> Tensor:
        plan = plan.to(self._on_device.query.device)
        call = _of_tokens(self._on_device, plan.inputs[TOKEN_IDS])
        return TritonOperations(self._device_cache, plan, self._tiling)(call)[0]

    def by_reference(self, plan: PassPlan, mask: KeyRanges, new_pages: np.ndarray) -> Tensor:
        """Return the pass's outputs as the plain runner computes them, in float64 on the CPU and without fillers."""
        call = _of_tokens(self._in_float64, plan.inputs[TOKEN_IDS, : len(new_pages)])
        self._float64_cache.write(call.layer, torch.from_numpy(new_pages), call.key, call.value)
        return RangeAttention(mask).attend_to_cache(call, self._float64_cache.layers[call.layer])[0]


def _moved(call: AttentionCall, target: torch.device | torch.dtype) -> AttentionCall:
    sinks = None if call.sinks is None else call.sinks.to(target)
    return replace(call, query=call.query.to(target), key=call.key.to(target), value=call.value.to(target), sinks=sinks)


def _of_tokens(call: AttentionCall, tokens: Tensor) -> AttentionCall:
    return replace(call, query=call.query[:, :, tokens], key=call.key[:, :, tokens], value=call.value[:, :, tokens])


def _cache_of_nan(call: AttentionCall) -> KeyValueCache:
    """Return a cache for this one layer, in which reading a page that was never written would show."""
    cache = KeyValueCache({call.layer: call})
    cache.grow_to(_PAGES)
    cache.layers[call.layer].fill_(torch.nan)
    return cache


def _outputs_agree(expected: Tensor, found: Tensor, dtype: torch.dtype) -> bool:
    """Compare each head's output as a whole, and then each number to within a few rounding steps of its type."""
    row_tolerance = FLOAT32_MODEL if dtype == torch.float32 else HALF_ATTENTION
    if not agrees(Results([expected]), Results([found]), row_tolerance):
        return False
    number_tolerance = max(FLOAT32_MODEL, ROUNDING_STEPS * torch.finfo(dtype).eps)
    return agrees(Results([expected[..., None]]), Results([found[..., None]]), number_tolerance, floor=1.0)
