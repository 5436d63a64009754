"""Checks whether a runner samples a model correctly, on a tiny random model of the same architecture."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from treadle import fallbacks
from treadle.engine.hardware import full_precision
from treadle.inference.requests import Completion, Request, Sampling
from treadle.inference.sampling.budget import CacheBudget
from treadle.inference.sampling.engine import SamplingEngine
from treadle.inference.sampling.runners.plain import PlainRunner
from treadle.inference.sampling.runners.runner import Runner
from treadle.inference.sampling.runners.stock import StockRunner
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection, passes
from treadle.model.loading.stock import quietly
from treadle.model.probing.tiny_config import WINDOW
from treadle.model.probing.tiny_model import CannotShrink, tiny_model
from treadle.model.shape import shape_of

_NEW_TOKENS = WINDOW + 2
_TRUNK = list(range(1, WINDOW + 3))
# These have two levels of sharing, a prompt with a tail of its own, and a prompt that shares nothing.
_PROMPTS = [[*_TRUNK, 20, 21], [*_TRUNK, 20, 21], [*_TRUNK, 30, 31, 32], [40, 41]]


def why_not_paged(model: PreTrainedModel, device: torch.device) -> str | None:
    """Return why the model must be sampled by the stock runner, or None if the paged cache is right for it."""
    if shape_of(model.config).rotation_switch:  # This shows only in long sequences, so no short probe can find it.
        return "its rotary embedding depends on the longest sequence in the batch"
    return objection(
        partial(_agrees, model, device, PlainRunner),
        differs="the fast path gives other log-probs than the stock model",
        fails="the check of the fast path does not run on it",
        refusals=(NotImplementedError, CannotShrink),
    )


def stock_cache_is_right(model: PreTrainedModel) -> bool:
    """Return whether the model's own cache agrees with its forward pass. RWKV's does not, in a batch."""

    def trial() -> bool:
        try:
            return _agrees(model, model.device, StockRunner)
        except CannotShrink:  # Then nothing speaks against its cache.
            return True

    return passes(trial)


def _agrees(model: PreTrainedModel, device: torch.device, runner_of: Callable[[PreTrainedModel, None], Runner]) -> bool:
    small = tiny_model(model).to(device)
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.no_grad(), full_precision(), no_autocast, quietly(), fallbacks.not_recording_paths():
        completions = _sample(runner_of(small, None))
        pairs = zip(_PROMPTS, completions, strict=True)
        expected = torch.stack([_stock_logprobs(small, prompt, completion.tokens) for prompt, completion in pairs])
    found = torch.tensor([completion.logprobs for completion in completions])
    return agrees(Results.of_logprobs(expected), Results.of_logprobs(found), FLOAT32_MODEL)


def _sample(runner: Runner) -> list[Completion]:
    engine = SamplingEngine(runner, CacheBudget(pages=1024), max_running=len(_PROMPTS))
    sampling = Sampling(_NEW_TOKENS)
    request_ids = [engine.add_request(Request(prompt, seed), sampling) for seed, prompt in enumerate(_PROMPTS)]
    completions = {}
    with runner.running():
        while engine.has_requests:
            for output in engine.step():
                if output.completion:
                    completions[output.request_id] = output.completion
    return [completions[request_id] for request_id in request_ids]


def _stock_logprobs(model: PreTrainedModel, prompt: list[int], reply: list[int]) -> Tensor:
    tokens = torch.tensor([prompt + reply[:-1]], device=model.device)
    logits = model(input_ids=tokens, use_cache=False).logits.cpu()
    return logits[0, -len(reply) :].log_softmax(-1)[range(len(reply)), reply]
