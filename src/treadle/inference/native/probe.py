"""Whether the fast path samples a model correctly, tried on a tiny random model of the same architecture."""

from collections.abc import Callable
from functools import partial

import torch

from treadle.engine.hardware import full_precision
from treadle.fallbacks import unnoticed
from treadle.inference.native import fallback, paged
from treadle.inference.native.sequences import Decoding, TokenWriter
from treadle.inference.sampler import Sampling
from treadle.model.backbone import Model
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection, passes
from treadle.model.forward.speed import fused_forwards, overridden
from treadle.model.probing.tiny_model import WINDOW, CannotShrink, quietly, tiny_model
from treadle.model.shape import shape_of

_NEW_TOKENS = WINDOW + 2
_TRUNK = list(range(1, WINDOW + 3))
# Two levels of sharing, a prompt with a tail of its own, and one that shares nothing.
_PROMPTS = [[*_TRUNK, 20, 21], [*_TRUNK, 20, 21], [*_TRUNK, 30, 31, 32], [40, 41]]


def fallback_reason(model: Model, device: torch.device) -> str | None:
    """Why the model must sample with the stock `generate`, or None if the paged sampler is right for it."""
    if shape_of(model.config).longrope:  # this shows only past the original context, so no short probe can find it
        return "its rotary embedding depends on the longest sequence in the batch"
    return objection(
        partial(_agrees, model, device, paged.generate),
        differs="the fast path gives other log-probs than the stock model",
        fails="the check of the fast path does not run on it",
        refusals=(NotImplementedError, CannotShrink),
    )


def stock_cache_is_wrong(model: Model) -> bool:
    """Whether the model's own cache disagrees with its forward pass, as RWKV's does in a batch."""

    def trial() -> bool:
        try:
            return _agrees(model, model.device, fallback.generate)
        except CannotShrink:  # so nothing speaks against its cache
            return True

    return not passes(trial)


def _agrees(model: Model, device: torch.device, generate: Callable[..., None]) -> bool:
    small = tiny_model(model).to(device)
    decodings = [Decoding(index, prompt, seed=index, limit=_NEW_TOKENS) for index, prompt in enumerate(_PROMPTS)]
    expected = []
    with torch.no_grad(), full_precision(), torch.autocast(device.type, enabled=False), quietly(), unnoticed():
        with overridden({} if generate is fallback.generate else fused_forwards(small, small.device)):
            generate(small, decodings, TokenWriter(Sampling(_NEW_TOKENS)), most_pages=1024, max_running=len(decodings))
        for decoding in decodings:
            tokens = torch.tensor([decoding.all_tokens[:-1]], device=small.device)
            logits = small(input_ids=tokens, use_cache=False).logits.cpu()
            expected.append(logits[0, -_NEW_TOKENS:].log_softmax(-1)[range(_NEW_TOKENS), decoding.tokens])
    found = torch.tensor([decoding.logprobs for decoding in decodings])
    return agrees(Results.of_logprobs(torch.stack(expected)), Results.of_logprobs(found), FLOAT32_MODEL)
