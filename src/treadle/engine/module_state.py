"""What a module's forward pass may change: its buffers, such as batch-norm statistics, and its extra state."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from treadle.internals.torch import persistent_buffer_slots


def _slots(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """The buffers that belong in a checkpoint, even those that are None so far."""
    for prefix, module in model.named_modules():
        for name in persistent_buffer_slots(module):
            yield f"{prefix}.{name}".lstrip("."), module, name


def buffer_names(model: nn.Module) -> set[str]:
    return {key for key, _, _ in _slots(model)}


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {key: getattr(module, name) for key, module, name in _slots(model) if getattr(module, name) is not None}


def load_buffers(model: nn.Module, saved: Mapping[str, Tensor], device: Any = None) -> None:
    """Set the buffers to saved values. A forward pass may have replaced one, or made it for the first time."""
    for key, module, name in _slots(model):
        now, value = getattr(module, name), saved.get(key)
        if now is not None and value is not None and (now.shape, now.dtype) == (value.shape, value.dtype):
            setattr(module, name, now.detach().copy_(value))
        else:
            setattr(module, name, None if value is None else value.to(device))


def _with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    stock = nn.Module.get_extra_state
    return {path: each for path, each in model.named_modules() if type(each).get_extra_state is not stock}


def extra_state(model: nn.Module) -> dict[str, Any]:
    return {path: module.get_extra_state() for path, module in _with_extra_state(model).items()}


def load_extra_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    for path, module in _with_extra_state(model).items():
        module.set_extra_state(saved[path])


class ModuleSnapshot:
    """A module's buffers and extra state as they are now, to go back to when a step is skipped or retried."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._extra = model, copy.deepcopy(extra_state(model))
        self._buffers = {key: buffer.detach().clone() for key, buffer in saved_buffers(model).items()}

    def restore(self) -> None:
        load_buffers(self._model, {key: buffer.clone() for key, buffer in self._buffers.items()})
        load_extra_state(self._model, copy.deepcopy(self._extra))
