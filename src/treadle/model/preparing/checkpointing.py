"""Activation checkpointing: only each layer's input is kept for the backward pass, which computes the rest again."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from treadle.errors import require
from treadle.model.backbone import our_operations
from treadle.model.replacing import Change, Forward, change_forward
from treadle.model.running import current_pass


def checkpoint_activations(model: PreTrainedModel) -> None:
    """Make each of the model's layers run a second time in the backward pass."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    require(layers, f"{type(model).__name__} does not support --activation_checkpointing.")
    for layer in layers:
        change_forward(layer, Change.CHECKPOINTING, partial(_run_checkpointed, model))


def _run_checkpointed(model: PreTrainedModel, forward: Forward, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The second run comes during the backward pass, when the model has its stock operations back.
    second_run: AbstractContextManager[None] = nullcontext()
    forward_pass = current_pass()
    if forward_pass:
        second_run = our_operations(model, replace(forward_pass))
    contexts = (nullcontext(), second_run)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=lambda: contexts)
