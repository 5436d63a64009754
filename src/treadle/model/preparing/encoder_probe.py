"""Finds an encoder's capabilities: packed, a tiny model of its kind must give the stock logits and gradients."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from treadle.batching.planner import paths_of, plan
from treadle.data.sample import Example, whole_text
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection
from treadle.model.forward.capabilities import STOCK_ENCODER, Capabilities
from treadle.model.forward.encoder_pass import EncoderPass
from treadle.model.forward.micro_batch import CarriedState, MicroBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.forward.pooling import poolings_to_try
from treadle.model.objective import TokenBatch
from treadle.model.preparing.fusing import fuse_layers
from treadle.model.probing.tiny_config import VOCABULARY, WINDOW

_LENGTHS = (4 * WINDOW, 3, 2 * WINDOW + 3)


def probe_encoder(tiny: PreTrainedModel, stock: Results, device: torch.device) -> Capabilities:
    """Return the capabilities of an encoder. `stock` is what `encoder_results` has given on the stock path."""
    fuse_layers(tiny, device)

    def gives_stock_results(candidate: Capabilities) -> bool:
        return agrees(stock, encoder_results(tiny, candidate), FLOAT32_MODEL)

    reason = None
    for pooling in poolings_to_try(tiny):
        candidate = replace(STOCK_ENCODER, packing=True, pooling=pooling)
        reason = objection(
            partial(gives_stock_results, candidate),
            differs="a packed batch gives other results than its stock forward pass",
            fails="its layers do not run on a packed batch",
            refusals=(NotImplementedError,),
        )
        if reason is None:
            return candidate
    return replace(STOCK_ENCODER, why_not=reason or "")


def encoder_results(tiny: PreTrainedModel, capabilities: Capabilities = STOCK_ENCODER) -> Results:
    """Return the logits and the gradients of the probe's samples, computed with these capabilities."""
    batch = _batch(tiny)
    [chunk] = plan([paths_of(batch.samples, shift=0)], sum(_LENGTHS), prefix_block_size=0, cut=False)
    micro = MicroBatch(chunk, CarriedState(), batch, objective=None)
    tiny.zero_grad()
    logits = EncoderPass(tiny, ModelPaths(capabilities=capabilities), micro, tiny.device).logits()
    upstream = torch.arange(logits.numel(), device=logits.device).view_as(logits).cos()
    logits.backward(upstream)
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in tiny.parameters()]
    return Results([logits.detach().flatten()], gradients)


def _batch(tiny: PreTrainedModel) -> TokenBatch:
    """Return samples on both sides of the window's length. The first is a pair of texts, and has a pad token."""
    generator = np.random.default_rng(0)
    first, *others = [generator.integers(1, VOCABULARY, length) for length in _LENGTHS]
    first[2] = 0
    token_types = None
    if getattr(tiny.config, "type_vocab_size", 0) > 1:
        token_types = np.repeat([0, 1], len(first) // 2)
    samples = (whole_text(first, token_types), *(whole_text(tokens) for tokens in others))
    return TokenBatch.of([Example(0, samples)])
