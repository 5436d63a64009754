"""How a weight that was merged in float32 is rounded to 16 bits. There are two ways, and its destination chooses.

An export is rounded to nearest, so that it has the bits that peft's `merge_and_unload` and a cast would give. Its
default type is float32, which loses nothing.

A sampler's weights are rounded stochastically. Early in training, an adapter moves a weight by less than half the
distance to the next 16-bit number. Rounding to nearest would undo that, and the rollouts would be the base model's.
"""

import math
from typing import Protocol

import torch
from torch import Tensor

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}  # the bits of a float32's mantissa that the type lacks
_BLOCK = 1 << 20  # the numbers whose error is measured at once


class Rounding(Protocol):
    dtype: torch.dtype

    def copy(self, merged: Tensor, *, into: Tensor) -> None:
        """Round the float32 tensor `merged` to `self.dtype`, and write it to `into`. `merged` may be overwritten."""


class NearestRounding:
    """Rounds to the nearest number of a type. With `measure`, it adds up the errors for `relative_error`."""

    def __init__(self, dtype: torch.dtype, *, measure: bool = False) -> None:
        self.dtype = dtype
        self._measures = measure
        self._squared_error = 0.0
        self._squared_norm = 0.0

    def copy(self, merged: Tensor, *, into: Tensor) -> None:
        into.copy_(merged)
        if not self._measures:
            return
        for exact, result in zip(merged.flatten().split(_BLOCK), into.flatten().split(_BLOCK), strict=True):
            self._squared_error += float((result.float() - exact).square().sum())
            self._squared_norm += float(exact.square().sum())

    def relative_error(self) -> float:
        """Return the norm of all rounding errors so far, divided by the norm of the weights that were rounded."""
        if not self._squared_norm:
            return 0.0
        return math.sqrt(self._squared_error / self._squared_norm)


class StochasticRounding:
    """Rounds up or down at random, so that on average a weight keeps its exact value.

    The noise is the same at every sync, so the same adapter always gives the same weights. An instance keeps the noise
    for each size of matrix that it has seen, so drop it after one pass over the model.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._noise_by_size: dict[int, Tensor] = {}

    def copy(self, merged: Tensor, *, into: Tensor) -> None:
        if self.dtype in _DROPPED_BITS:
            step = 1 << _DROPPED_BITS[self.dtype]
            bits = merged.view(torch.int32)
            bits.add_(self._noise_like(merged, below=step))
            bits.bitwise_and_(-step)  # clears the dropped bits, so that the cast below is exact
        into.copy_(merged)

    def _noise_like(self, merged: Tensor, *, below: int) -> Tensor:
        size = merged.numel()
        if size not in self._noise_by_size:
            generator = torch.Generator(merged.device).manual_seed(0)
            noise = torch.randint(below, (size,), generator=generator, dtype=torch.int32, device=merged.device)
            self._noise_by_size[size] = noise
        return self._noise_by_size[size].view(merged.shape)


def rounded(merged: Tensor, rounding: Rounding) -> Tensor:
    """Return the float32 tensor `merged` in the type of `rounding`. `merged` may be overwritten."""
    if merged.dtype == rounding.dtype:
        return merged
    result = torch.empty(merged.shape, dtype=rounding.dtype, device=merged.device)
    rounding.copy(merged, into=result)
    return result
