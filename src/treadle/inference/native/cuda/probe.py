"""Whether the Triton kernels agree with plain PyTorch, at a model's own sizes and in its own precision."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from treadle.inference.native.cuda import plan
from treadle.inference.native.cuda.attention import PagedAttention, empty_layer
from treadle.inference.native.cuda.draw import draw
from treadle.inference.native.scheduler import Scheduler
from treadle.inference.native.sequences import Decoding
from treadle.inference.sampler import Sampling
from treadle.model import backbone
from treadle.model.attention.interface import AttentionCall
from treadle.model.checking import FLOAT32_MODEL, HALF_ATTENTION, Results, agrees

_WINDOW = 11
_PAGES = 256


def attention_agrees(calls: Iterable[AttentionCall], tiling: plan.Tiling) -> bool:
    """`calls` are the model's, one from each layer."""
    kinds = {(c.query.shape, c.key.shape, c.value.shape, c.value.dtype, bool(c.window), c.softcap): c for c in calls}
    return all(_agrees(replace(call, window=call.window and _WINDOW), tiling) for call in kinds.values())


def draw_agrees(model: backbone.Model, hidden: Tensor, logits: Tensor) -> bool:
    """Whether tokens drawn from `logits` get the log-probs that the trainer computes from these hidden states."""
    numbers = torch.arange(len(hidden), device=hidden.device)
    tokens, logprobs = torch.empty_like(numbers), torch.empty_like(numbers, dtype=torch.float32)
    draw(logits, numbers, numbers, Sampling(1), tokens, logprobs)
    expected = backbone.logits(model, hidden).log_softmax(-1)[numbers, tokens]
    return agrees(Results.of_logprobs(expected), Results.of_logprobs(logprobs), FLOAT32_MODEL, may_overflow=True)


def _agrees(call: AttentionCall, tiling: plan.Tiling) -> bool:
    """A prefill and a step, of two samples with a prefix in common and one without. A token's id picks its vectors."""
    device, generator = call.query.device, torch.Generator().manual_seed(0)
    vectors = {
        name: torch.randn(1, like.shape[1], _PAGES, like.shape[3], generator=generator).to(like)
        for name, like in (("query", call.query), ("key", call.key), ("value", call.value))
    }
    vectors["query"] /= call.scale * call.query.shape[3] ** 0.5  # scores of about 1, so that every key counts

    def of(tokens: Tensor | list[int]) -> AttentionCall:
        return replace(call, **{name: each[:, :, tokens] for name, each in vectors.items()})  # type: ignore[arg-type]

    trunk = list(range(plan.LEAST_SHARED + 3))
    prompts = [[*trunk, 100], [*trunk, 101, 102, 103], list(range(110, 180))]
    scheduler = Scheduler([Decoding(n, prompt, n, limit=2) for n, prompt in enumerate(prompts)], _PAGES - 1, 3)
    layers = {call.layer: empty_layer(call, _PAGES).fill_(torch.nan)}

    def attend(planned: plan.Plan) -> Tensor:
        planned = planned.to(device)
        return PagedAttention(layers, planned, tiling)(of(planned.inputs[0]))[0]

    spans = [(row, start, row.length) for row, start in scheduler.admit()]
    prefilled = attend(plan.of_prefill(spans, tiling))
    for number, row in enumerate(scheduler.running):
        row.decoding.tokens.append(200 + number)
    scheduler.grow()
    stepped = attend(plan.of_step(scheduler.running, tiling, scratch=_PAGES - 1))[: len(spans)]

    whole = [_plain(of(row.decoding.all_tokens)) for row in scheduler.running]
    expected = [each[start:stop] for each, (_, start, stop) in zip(whole, spans, strict=True)]
    expected += [each[-1:] for each in whole]
    found = torch.cat([prefilled, stepped]).double()
    return _outputs_agree(torch.cat(expected).to(device), found, call.value.dtype)


def _outputs_agree(expected: Tensor, found: Tensor, dtype: torch.dtype) -> bool:
    """Compare each head's output as a whole, and then each number to within four rounding steps of its type."""
    row_tolerance = FLOAT32_MODEL if dtype == torch.float32 else HALF_ATTENTION
    if not agrees(Results([expected]), Results([found]), row_tolerance):
        return False
    number_tolerance = max(FLOAT32_MODEL, 4 * torch.finfo(dtype).eps)
    return agrees(Results([expected[..., None]]), Results([found[..., None]]), number_tolerance, floor=1.0)


def _plain(call: AttentionCall) -> Tensor:
    """Causal attention by its formula, in float64 on the CPU: [tokens, heads, value_dim]."""
    query, key, value = (each[0].cpu().double() for each in (call.query, call.key, call.value))
    key, value = (each.repeat_interleave(len(query) // len(each), dim=0) for each in (key, value))
    scores = query @ key.mT * call.scale
    if call.softcap:
        scores = call.softcap * torch.tanh(scores / call.softcap)
    back = torch.arange(key.shape[1])[:, None] - torch.arange(key.shape[1])
    hidden = (back < 0) | (back >= (call.window or len(back)))
    return (scores.masked_fill(hidden, -torch.inf).softmax(-1) @ value).transpose(0, 1)
