"""Writes the weights of a user's module to model/, and loads them back from a checkpoint."""

import logging
from pathlib import Path

import torch
from torch import nn

from treadle.checkpoint.restore import find_checkpoint
from treadle.engine.module_state import buffer_names, extra_state, load_buffers, load_extra_state, saved_buffers
from treadle.errors import require
from treadle.model.options import Dtype
from treadle.model.weights.stream import TypeRule, all_in, own_type
from treadle.model.weights.tensor_files import WEIGHTS, write_tensors

logger = logging.getLogger(__name__)


def save_weights(module: nn.Module, dtype: Dtype, folder: Path) -> None:
    """Write the module's tensors to model.safetensors in the folder. A tied weight is written under each of its names.

    Extra state that is not a tensor is left out, and so is kept only in the checkpoints.
    """
    tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
    # float32 is the default of `--export.dtype`. Like auto, it leaves each tensor of a user's module in its own type.
    type_of: TypeRule = own_type
    if dtype not in ("float32", "auto"):
        type_of = all_in(getattr(torch, dtype))
    write_tensors(folder / WEIGHTS, tensors, type_of)


def load_weights(model: nn.Module, source: str | Path) -> None:
    """Copy the trained weights of a `fit` run, or of one of its checkpoints, into a module."""
    checkpoint = find_checkpoint(Path(source))
    weights_by_model = checkpoint.read("engine", "weights")
    require(
        "model" in weights_by_model,
        f"{source} comes from a language task, and not from treadle.fit. Use treadle.export, or pass it as a task's "
        "model.",
    )
    saved = weights_by_model["model"]
    parameters = dict(model.named_parameters())
    unknown = sorted(saved.keys() - parameters.keys() - buffer_names(model))
    require(not unknown, f"{source} does not fit this model, which has no {', '.join(unknown[:3])}.")

    saved_parameters = {name: weight for name, weight in saved.items() if name in parameters}
    model.load_state_dict(saved_parameters, strict=False)
    device = next(model.parameters()).device
    load_buffers(model, saved_buffers(model) | saved, device)
    saved_extra_state = checkpoint.read("engine", "extra", "model")
    load_extra_state(model, extra_state(model) | saved_extra_state)

    missing = [name for name, weight in parameters.items() if weight.requires_grad and name not in saved]
    if missing:
        logger.warning("%s has no %s, and %d weights stay as they were.", source, missing[0], len(missing))
