"""What a module's forward pass may change: its buffers, such as batch-norm statistics, and its extra state."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.internals.torch import persistent_buffer_slots


@dataclass(frozen=True)
class _BufferSlot:
    """The attribute of a module that holds a buffer, or that holds None until a forward pass makes the buffer."""

    key: str  # the buffer's name in the whole model
    module: nn.Module
    attribute: str

    def get(self) -> Tensor | None:
        return getattr(self.module, self.attribute)

    def set(self, buffer: Tensor | None) -> None:
        setattr(self.module, self.attribute, buffer)


def _buffer_slots(model: nn.Module) -> Iterator[_BufferSlot]:
    """Yield the slot of each buffer that belongs in a checkpoint."""
    for prefix, module in model.named_modules():
        for attribute in persistent_buffer_slots(module):
            key = f"{prefix}.{attribute}" if prefix else attribute
            yield _BufferSlot(key, module, attribute)


def buffer_names(model: nn.Module) -> set[str]:
    """Return the names of the buffers that belong in a checkpoint, including those that are None so far."""
    return {slot.key for slot in _buffer_slots(model)}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that belong in a checkpoint, by name."""
    buffers = {}
    for slot in _buffer_slots(model):
        buffer = slot.get()
        if buffer is not None:
            buffers[slot.key] = buffer
    return buffers


def load_buffers(model: nn.Module, saved: Mapping[str, Tensor], device: torch.device | None = None) -> None:
    """Set the buffers to saved values, even where a forward pass has since created one or changed its shape."""
    for slot in _buffer_slots(model):
        current = slot.get()
        value = saved.get(slot.key)
        if value is None:
            slot.set(None)
        elif current is not None and current.shape == value.shape and current.dtype == value.dtype:
            slot.set(current.detach().copy_(value))
        else:
            slot.set(value.to(device))


def _modules_with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    default = nn.Module.get_extra_state
    return {name: module for name, module in model.named_modules() if type(module).get_extra_state is not default}


def extra_state(model: nn.Module) -> dict[str, Any]:
    """Return the result of `get_extra_state` for each module that defines that method, by the module's name."""
    return {name: module.get_extra_state() for name, module in _modules_with_extra_state(model).items()}


def load_extra_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    for name, module in _modules_with_extra_state(model).items():
        module.set_extra_state(saved[name])


class ModuleSnapshot:
    """A copy of a module's buffers and extra state, to go back to when a step is skipped or retried."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._extra_state = copy.deepcopy(extra_state(model))
        self._buffers = {key: buffer.detach().clone() for key, buffer in saved_buffers(model).items()}

    def restore(self) -> None:
        load_buffers(self._model, {key: buffer.clone() for key, buffer in self._buffers.items()})
        load_extra_state(self._model, copy.deepcopy(self._extra_state))
