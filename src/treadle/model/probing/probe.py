"""Finds a model's capabilities at start-up: a tiny model of its architecture must give the stock gradients on each."""

import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from treadle import fallbacks
from treadle.batching.planner import paths_of, plan
from treadle.data.sample import Example, Sample
from treadle.engine.hardware import full_precision, out_of_memory
from treadle.internals.transformers import attention_of
from treadle.model.backbone import Model, layers_of
from treadle.model.capabilities import ALL, CACHE_GRAIN, NONE, Capabilities
from treadle.model.checking import FLOAT32_MODEL, Results, agrees, objection
from treadle.model.forward.logprob_model import CarriedState, LogProbModel, MicroBatch
from treadle.model.forward.speed import fuse_layers
from treadle.model.loading.copies import has_scalar_head
from treadle.model.objective import Scores, TokenBatch, Unit
from treadle.model.probing.survey import survey
from treadle.model.probing.tiny_model import VOCABULARY, WINDOW, CannotShrink, quietly, tiny_model
from treadle.model.shape import shape_of
from treadle.model.token_rows import frozen_part

_VERDICTS: dict[tuple[object, ...], Capabilities] = {}
_TRUNK = WINDOW + 2
_DIFFERS = "a packed batch gives other results than its stock forward pass"
_FAILS = "its layers do not run on a packed batch"
# From the most to the least. Each is tried only where the one before it has failed.
_LAYOUTS = (ALL, replace(ALL, chunks=False), replace(ALL, sharing=False, chunks=False))


class _Sum:
    unit: Unit = "token"

    def __init__(self, count: int) -> None:
        self.seen = torch.zeros(count)

    def loss(self, scores: Scores, batch: TokenBatch) -> tuple[Tensor, dict[str, Tensor]]:
        self.seen[scores.index.cpu()] = scores.values.detach().cpu()
        return scores.values.sum(), {}


def capabilities_of(model: Model, device: torch.device) -> Capabilities:
    """The model needs no weights."""
    key = (type(model), model.config.to_json_string(), device)
    if key not in _VERDICTS:
        no_warnings = warnings.catch_warnings(action="ignore")
        with no_warnings, quietly(), fallbacks.unnoticed(), torch.enable_grad(), full_precision():
            _VERDICTS[key] = _probe(model, device)
    plain_head = has_scalar_head(model) or type(frozen_part(model.get_output_embeddings())) is nn.Linear
    return _VERDICTS[key] if plain_head else replace(_VERDICTS[key], head=False)


def _probe(model: Model, device: torch.device) -> Capabilities:
    try:
        small = tiny_model(model).to(device)
        stock = _run(small, NONE)
    except CannotShrink as error:
        return replace(NONE, why_not=str(error))
    except Exception as error:
        if out_of_memory(error):
            raise
        return replace(NONE, why_not="its own forward and backward pass fail on a tiny model of its architecture")
    fuse_layers(small, device)

    def gives_stock_results(trial: Capabilities) -> bool:
        trunk = _TRUNK if trial.grain <= 1 else 2 * CACHE_GRAIN + 2
        expected = stock if trunk == _TRUNK else _run(small, NONE, trunk)
        return agrees(expected, _run(small, trial, trunk), FLOAT32_MODEL)

    def fault(trial: Capabilities) -> str | None:
        return objection(partial(gives_stock_results, trial), _DIFFERS, _FAILS, refusals=(NotImplementedError,))

    head, why_not = fault(replace(NONE, head=True)) is None, ""
    if shape_of(model.config).longrope:
        return replace(NONE, head=head, why_not="its position encoding depends on the longest sample in a batch")
    for layout in _LAYOUTS:
        if (reason := fault(replace(layout, head=head))) is None:
            calls = survey(small)
            compiles = not calls.states and len(calls.attention) == len(layers_of(small))
            return replace(layout, head=head, compiles=compiles, why_not=why_not)
        why_not = reason
    by_cache = replace(NONE, sharing=True, head=head, why_not=why_not)
    if attention_of(model.config) == "sdpa":  # the fallback runs the model's own choice
        small.set_attn_implementation("sdpa")
    return replace(by_cache, sharing=fault(by_cache) is None)


def _run(model: Model, capabilities: Capabilities, trunk: int = _TRUNK) -> Results:
    """Outputs and gradients for two trees, with branches within `trunk` tokens, samples past the window, a cut."""
    module = LogProbModel(model, capabilities, scalar=has_scalar_head(model))
    tokens = np.random.default_rng(0).integers(1, VOCABULARY, size=(4, trunk + 3 * WINDOW - 2))
    tokens[1, :trunk], tokens[2, : trunk // 2 + 1] = tokens[0, :trunk], tokens[0, : trunk // 2 + 1]
    samples = tuple(Sample(row, np.arange(len(row)) > 0) for row in tokens)
    batch = TokenBatch.of([Example(0, samples)])
    objective, carried = _Sum(batch.token_count), CarriedState()
    module.zero_grad()
    for chunk in plan([paths_of(samples)], 7 * WINDOW, grain=capabilities.grain, cut=capabilities.chunks):
        loss = module(MicroBatch(chunk, carried, batch, objective)).loss
        if loss is not None:
            loss.backward()
    grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in module.parameters()]
    return Results([objective.seen.to(model.device)], grads)
