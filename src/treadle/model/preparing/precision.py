"""Keeps work and weights in 16 bits where autocast alone would leave them in float32."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from treadle.engine.narrowing import narrowed
from treadle.engine.working_copies import trainable_working_copy
from treadle.internals.torch import put_in_parameter_slot
from treadle.model.backbone import layers_of
from treadle.model.experts.grouped import is_expert_stack
from treadle.model.experts.routers import modules_beside_experts
from treadle.model.loading.lora import is_dora_layer, is_lora_layer
from treadle.model.replacing import Change, Forward, change_forward, changes_of

_Slot = tuple[nn.Module, str]  # a module, and the name of one of its parameters


def skip_adapter_casts(model: PreTrainedModel) -> None:
    """Stop peft from casting each adapter's input up to float32, since autocast would cast it straight back.

    DoRA keeps the cast. It measures its weight in the type of its input, and 16 bits would be too coarse for that.
    """
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled") and not is_dora_layer(module):
            module.cast_input_dtype_enabled = False


def cast_frozen_matrices(model: PreTrainedModel, others: Iterable[PreTrainedModel], dtype: torch.dtype) -> None:
    """Hold a frozen model's matrices in the type that each matmul casts them to anyway, so that no result changes.

    Weights that it shares with the `others` stay as they are. So does an embedding, unless its output is widened to
    float32 and its numbers all fit into 16 bits, as those of most checkpoints do. DoRA's layers stay too, since
    peft measures a weight in the type of its adapter.
    """
    kept: set[nn.Parameter] = set()
    for other in others:
        kept.update(other.parameters())
    for module in model.modules():
        if is_dora_layer(module) or (isinstance(module, nn.Embedding) and not _can_be_narrowed(module, dtype)):
            kept.update(module.parameters())

    for module in model.modules():
        if not (isinstance(module, nn.Linear | nn.Embedding) or is_expert_stack(module)):
            continue
        for weight in module.parameters(recurse=False):
            if weight not in kept and weight.ndim > 1 and weight.is_floating_point():
                weight.data = narrowed(weight, dtype)


def _can_be_narrowed(table: nn.Embedding, dtype: torch.dtype) -> bool:
    if type(table) is not nn.Embedding or Change.FUSED not in changes_of(table) or table.weight.is_meta:
        return False
    return all(torch.equal(rows, rows.to(dtype).to(rows.dtype)) for rows in table.weight.split(4096))


def read_working_copies(model: PreTrainedModel) -> None:
    """Make the model's matmuls read the working copies of their matrices, where autocast would cast them otherwise.

    The copies stand in for the weights while a module runs, so compiled code takes them as its inputs.
    """
    for module in _outermost_readers(model, layers=set(layers_of(model))):
        slots = _matrix_slots(module)
        if slots:
            change_forward(module, Change.WORKING_COPIES, partial(_run_on_working_copies, slots))


def _outermost_readers(module: nn.Module, layers: set[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules around which the copies are put in place. None of them is inside compiled code."""
    is_compiled = Change.COMPILED in changes_of(module)
    if module in layers or is_compiled or is_lora_layer(module) or _matrix_names(module):
        yield module
        return
    for child in module.children():
        yield from _outermost_readers(child, layers)


def _matrix_slots(reader: nn.Module) -> list[_Slot]:
    """Return the float32 matrices that only autocast's matmuls read.

    A fused module takes its working copies by itself. Some families read a router's weight themselves, in float32. An
    adapter does not start on the 16-bit grid, and the weight below it is frozen, so autocast's rounding suits both.
    """
    left_out = set(modules_beside_experts(reader))
    for module in reader.modules():
        if is_lora_layer(module):
            left_out.update(module.modules())
    slots: list[_Slot] = []
    for module in reader.modules():
        if module not in left_out and Change.FUSED not in changes_of(module):
            slots += [(module, name) for name in _matrix_names(module) if getattr(module, name).dtype == torch.float32]
    return slots


def _matrix_names(module: nn.Module) -> list[str]:
    if type(module) in (nn.Linear, Conv1D):
        return ["weight"]
    if is_expert_stack(module):
        return [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    return []


def _run_on_working_copies(slots: Sequence[_Slot], forward: Forward, *args: Any, **kwargs: Any) -> Any:
    weights = [getattr(module, name) for module, name in slots]
    try:
        for (module, name), weight in zip(slots, weights, strict=True):
            # A weight that is split over ranks is rounded by the code that has split it.
            if type(weight) is nn.Parameter and weight.dtype == torch.float32:
                put_in_parameter_slot(module, name, trainable_working_copy(weight))
        return forward(*args, **kwargs)
    finally:
        for (module, name), weight in zip(slots, weights, strict=True):
            put_in_parameter_slot(module, name, weight)
