"""Models that share weights with another: a reference or critic made from the policy, and one with a scalar head."""

import copy

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from treadle.errors import InputError


def copy_trained(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy that shares the frozen weights, so that under LoRA it costs only one more adapter."""
    frozen = {id(weight): weight for weight in model.parameters() if not weight.requires_grad}
    return copy.deepcopy(model, memo=frozen)


def with_scalar_head(model: PreTrainedModel) -> PreTrainedModel:
    """Return the same body under a new head of zeros, in the class that transformers uses for reward models."""
    config = model.config
    config.num_labels = 1
    try:
        with torch.device("meta"):
            scorer = AutoModelForSequenceClassification.from_config(config)
        width = scorer.score.in_features
    except (ValueError, AttributeError):
        raise InputError(
            f"transformers has no model with a scalar `score` head for {config.model_type}, "
            "so it cannot be a reward model, a critic or a classifier."
        ) from None
    setattr(scorer, scorer.base_model_prefix, model.base_model)
    scorer.config = config
    if hasattr(model, "storage"):
        scorer.storage = model.storage
    scorer.score = nn.Linear(width, 1, bias=scorer.score.bias is not None, device=model.device)
    for weight in scorer.score.parameters():
        nn.init.zeros_(weight)
    return scorer


def has_scalar_head(model: PreTrainedModel) -> bool:
    """Return whether the model predicts no tokens, because it is a reward model, a critic or a classifier."""
    return type(model).__name__.endswith("ForSequenceClassification")
