"""Finds a model's capabilities at start-up: with each, a tiny model of its kind must give the stock gradients."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle import fallbacks
from treadle.batching.planner import paths_of, plan
from treadle.data.sample import Example, Sample
from treadle.engine.hardware import full_precision, out_of_memory
from treadle.errors import require
from treadle.internals.transformers import attention_of
from treadle.model.backbone import layers_of
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection
from treadle.model.forward.capabilities import ALL, NONE, STOCK_ENCODER, STOCK_PREFIX_BLOCK, Capabilities
from treadle.model.forward.logprob_model import LogProbModel
from treadle.model.forward.micro_batch import CarriedState, MicroBatch
from treadle.model.forward.paths import ModelPaths
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.scalar_head import is_encoder
from treadle.model.loading.stock import quietly
from treadle.model.objective import Scores, TokenBatch, Unit
from treadle.model.preparing.encoder_probe import encoder_results, probe_encoder
from treadle.model.preparing.fusing import fuse_layers
from treadle.model.probing.survey import survey
from treadle.model.probing.tiny_config import VOCABULARY, WINDOW
from treadle.model.probing.tiny_model import CannotShrink, tiny_model
from treadle.model.replacing import undo_changes
from treadle.model.shape import shape_of
from treadle.model.token_rows import frozen_part

_VERDICTS: dict[tuple[object, ...], Capabilities] = {}  # by the model's class, its config and the device

# The lengths of the prefix that the probe's samples share. The stock path shares only whole blocks.
_SHORT_PREFIX = WINDOW + 2
_LONG_PREFIX = 2 * STOCK_PREFIX_BLOCK + 2
_TOKEN_BUDGET = 7 * WINDOW  # This cuts the samples into chunks.
# The ways to pack, from the best to the worst. Each is tried only if the one before it has failed.
_WAYS_TO_PACK = (ALL, replace(ALL, chunks=False), replace(ALL, sharing=False, chunks=False))


def capabilities_of(model: PreTrainedModel, device: torch.device) -> Capabilities:
    """Return the fast paths that give this model's own results on this device. The model needs no weights."""
    key = (type(model), model.config.to_json_string(), device)
    if key not in _VERDICTS:
        no_warnings = warnings.catch_warnings(action="ignore")
        with no_warnings, quietly(), fallbacks.not_recording_paths(), torch.enable_grad(), full_precision():
            _VERDICTS[key] = _probe(model, device)
    capabilities = _VERDICTS[key]
    # The tiny model has no adapter on its head, as this one may.
    if has_scalar_head(model) or type(frozen_part(model.get_output_embeddings())) is nn.Linear:
        return capabilities
    return replace(capabilities, head=False)


def require_causal(model: PreTrainedModel, capabilities: Capabilities) -> None:
    """Refuse a language model that the probe has found not to be causal."""
    require(
        capabilities.causal,
        f"{type(model).__name__} is not causal: each position sees the later tokens that it should predict, so its "
        "loss would mean nothing. Use a causal model. For one of BERT's kind, set is_decoder in its config.json.",
    )


def _probe(model: PreTrainedModel, device: torch.device) -> Capabilities:
    least = STOCK_ENCODER if is_encoder(model) else NONE
    try:
        tiny = tiny_model(model).to(device)
        stock = encoder_results(tiny) if is_encoder(model) else _run(tiny, NONE, _SHORT_PREFIX)
    except CannotShrink as error:
        return replace(least, why_not=str(error))
    except Exception as error:  # An unknown model may fail in any way.
        if out_of_memory(error):
            raise
        return replace(least, why_not="its own forward and backward pass fail on a tiny model of its architecture")
    if is_encoder(model):
        return probe_encoder(tiny, stock, device)
    fuse_layers(tiny, device)

    def objection_to(candidate: Capabilities) -> str | None:
        def trial() -> bool:
            if candidate.prefix_block_size <= 1:
                return agrees(stock, _run(tiny, candidate, _SHORT_PREFIX), FLOAT32_MODEL)
            return agrees(_run(tiny, NONE, _LONG_PREFIX), _run(tiny, candidate, _LONG_PREFIX), FLOAT32_MODEL)

        return objection(
            trial,
            differs="a packed batch gives other results than its stock forward pass",
            fails="its layers do not run on a packed batch",
            refusals=(NotImplementedError,),
        )

    head = objection_to(replace(NONE, head=True)) is None
    # Every trial runs the fused layers. If they are at fault, even the stock path now fails, and they are taken out.
    fuses = head or objection_to(NONE) is None
    if not fuses:
        for module in tiny.modules():
            undo_changes(module)
        head = objection_to(replace(NONE, head=True)) is None
    if shape_of(model.config).rotation_switch:
        return replace(NONE, head=head, why_not="its position encoding depends on the longest sample in a batch")

    why_not = ""
    for way_to_pack in _WAYS_TO_PACK:
        candidate = replace(way_to_pack, head=head, fuses=fuses)
        reason = objection_to(candidate)
        if reason is None:
            compiles = survey(tiny).has_one_attention_per_layer(len(layers_of(tiny)))
            return replace(candidate, compiles=compiles, why_not=why_not)
        why_not = reason

    if attention_of(model.config) == "sdpa":  # The stock path runs the attention that the real model has chosen.
        tiny.set_attn_implementation("sdpa")
    stock_path = replace(NONE, head=head, causal=_is_causal(tiny), why_not=why_not)
    with_sharing = replace(stock_path, sharing=True)
    return stock_path if objection_to(with_sharing) else with_sharing


@torch.no_grad()
def _is_causal(tiny: PreTrainedModel) -> bool:
    """Return whether the logits of a sample's first half stay as they are when its second half changes."""
    if has_scalar_head(tiny):  # A reward model may read the whole text in both directions.
        return True
    tokens = torch.arange(1, 2 * WINDOW + 1, device=tiny.device)
    other_ending = torch.cat([tokens[:WINDOW], tokens[WINDOW:] + 2 * WINDOW])
    expected = tiny(input_ids=tokens[None], use_cache=False).logits[0, :WINDOW]
    found = tiny(input_ids=other_ending[None], use_cache=False).logits[0, :WINDOW]
    return agrees(Results([expected]), Results([found]), FLOAT32_MODEL)


class _SumOfLogprobs:
    """An objective that also keeps each log-prob, in the order of the batch."""

    unit: Unit = "token"

    def __init__(self, count: int) -> None:
        self.logprobs = torch.zeros(count)

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        values = scores.values
        if values.ndim > 1:  # These are a classifier's logits.
            values = values.sum(dim=1)
        self.logprobs[scores.index.cpu()] = values.detach().cpu()
        return values.sum(), {}


def _run(tiny: PreTrainedModel, capabilities: Capabilities, prefix: int) -> Results:
    """Return the log-probs and the gradients of the probe's samples, computed with these capabilities."""
    samples = _samples(prefix)
    batch = TokenBatch.of([Example(0, samples)])
    objective = _SumOfLogprobs(batch.token_count)
    carried = CarriedState()
    module = LogProbModel(tiny, ModelPaths(capabilities=capabilities))
    module.zero_grad()
    for chunk in plan(
        [paths_of(samples)], _TOKEN_BUDGET, prefix_block_size=capabilities.prefix_block_size, cut=capabilities.chunks
    ):
        loss = module(MicroBatch(chunk, carried, batch, objective)).loss
        if loss is not None:
            loss.backward()
    gradients = []
    for weight in module.parameters():
        gradients.append(torch.zeros_like(weight) if weight.grad is None else weight.grad)
    return Results([objective.logprobs.to(tiny.device)], gradients)


def _samples(prefix: int) -> tuple[Sample, ...]:
    """Return four samples that are longer than the window. Of the first one's prefix, two share all and half."""
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, size=(4, prefix + 3 * WINDOW - 2))
    half = prefix // 2 + 1
    tokens[1, :prefix] = tokens[0, :prefix]
    tokens[2, :half] = tokens[0, :half]
    return tuple(Sample(row, scored=np.arange(len(row)) > 0) for row in tokens)
