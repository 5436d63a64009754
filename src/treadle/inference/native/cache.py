"""The paged key-value cache. A page holds one token, so no memory is lost at the end of a prefix or a sample."""

from collections.abc import Iterable

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.distributed.mesh import local
from treadle.engine.hardware import total_memory
from treadle.model.attention.interface import AttentionCall

Pages = NDArray[np.int64]

_ROUTING = -2  # in place of a layer's number
_TRAINING_BYTES = 12  # for each trained number: its gradient and Adam's two moments


class Cache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.free = capacity
        # Pages that were given back are used first, so a CPU never touches memory that it does not need.
        self._stack = np.arange(capacity, dtype=np.int64)[::-1].copy()
        self._layers: dict[int, Tensor] = {}

    def take(self, count: int) -> Pages:
        assert count <= self.free
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, pages: Pages) -> None:
        self._stack[self.free : self.free + len(pages)] = pages[::-1]
        self.free += len(pages)

    def widen(self, capacity: int) -> None:
        """Grow to at least that many pages, and keep what is in them."""
        if (more := capacity - self.capacity) > 0:
            self._stack = np.concatenate([np.arange(self.capacity, capacity)[::-1], self._stack])
            for number, layer in self._layers.items():
                self._layers[number] = layer.new_empty(capacity, *layer.shape[1:])
                self._layers[number][: self.capacity] = layer
            self.capacity, self.free = capacity, self.free + more

    def write(self, call: AttentionCall, pages: Tensor) -> Tensor:
        """Store a layer's new keys and values, and return its pages: [capacity, kv_heads, head_dim + value_dim]."""
        return self._store(call.layer, pages, torch.cat((call.key, call.value), dim=-1)[0].transpose(0, 1))

    def write_routing(self, table: Tensor, pages: Tensor) -> None:
        """A token's experts stay in its page, so they are shared and kept just as its keys are."""
        self._store(_ROUTING, pages, table.short())

    def routing(self, pages: Pages) -> np.ndarray:
        return self._layers[_ROUTING][torch.from_numpy(pages)].cpu().numpy()

    def _store(self, number: int, pages: Tensor, new: Tensor) -> Tensor:
        if number not in self._layers:
            self._layers[number] = new.new_empty(self.capacity, *new.shape[1:])
        self._layers[number][pages] = new
        return self._layers[number]

    def clear(self) -> None:
        self._layers.clear()


def training_bytes(weights: Iterable[Tensor]) -> int:
    """Return what this rank holds of these weights, with the gradients and optimizer state of those that train."""
    total = 0
    for weight in weights:
        shard = local(weight)
        total += shard.nbytes
        if weight.requires_grad:
            total += _TRAINING_BYTES * shard.numel()
    return total


def default_budget(device: torch.device, held: int) -> int:
    """In bytes: half of the memory that is left beside the `held` bytes, or a tenth of all.

    What is free at the moment plays no part. A resumed run would find more or less, batch its samples in another way,
    and so round differently.
    """
    total = total_memory(device)
    return max((total - held) // 2, total // 10)


def free_budget(device: torch.device) -> int:
    """Half of the device's free memory, in bytes. It is for workers, which may share a device with each other."""
    if device.type == "cuda":
        held_back = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return (torch.cuda.mem_get_info(device)[0] + held_back) // 2
    if device.type == "mps":
        return (torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()) // 2
    return psutil.virtual_memory().available // 2
