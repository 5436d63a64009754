"""Copies of a model (a reference, a critic, a sampler's) that share the weights that do not train."""

import copy

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification

from treadle.errors import InputError
from treadle.model.backbone import Model
from treadle.model.weights.weightless import weightless_copy as weightless_copy  # It has moved there.


def copy_trained(model: Model) -> Model:
    """A copy that shares the frozen weights, so under LoRA it costs only one more adapter."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters() if not weight.requires_grad})


def with_scalar_head(model: Model) -> Model:
    """The same body under a new head of zeros, in the class that `transformers` uses for reward models."""
    config = model.config
    config.num_labels = 1
    try:
        with torch.device("meta"):
            scalar = AutoModelForSequenceClassification.from_config(config)
        width = scalar.score.in_features
    except (ValueError, AttributeError):
        raise InputError(
            f"transformers has no model with a scalar `score` head for {config.model_type}, "
            "so it cannot be a reward model or a critic."
        ) from None
    setattr(scalar, scalar.base_model_prefix, model.base_model)
    scalar.config = config
    vars(scalar).update({name: value for name, value in vars(model).items() if name == "storage"})
    scalar.score = nn.Linear(width, 1, bias=scalar.score.bias is not None, device=model.device)
    for weight in scalar.score.parameters():
        nn.init.zeros_(weight)
    return scalar


def has_scalar_head(model: Model) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")
