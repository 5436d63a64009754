"""Lends a model that may be in training to the sampler."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(model: nn.Module, *, inference_mode: bool = False) -> Iterator[None]:
    """Turn off dropout and gradients inside the block, and afterwards give each module its own mode again."""
    in_training = [module for module in model.modules() if module.training]
    torch.clear_autocast_cache()  # The caller's autocast block may be older than the last update.
    model.eval()
    try:
        with torch.inference_mode() if inference_mode else torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()
        for module in in_training:
            module.training = True
