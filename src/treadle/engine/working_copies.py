"""The 16-bit working copies of float32 weights, which matmuls read in mixed precision.

Autocast casts each weight anew for every micro-batch. A working copy is cast once, and serves all the passes of a step,
the sampler's too. Its memory is kept until it is released, and is refreshed in place. `narrowing.py` says
how it is rounded, and why autocast's own rounding will not do.

torch cannot always tell whether a weight has changed: an edit through `.data` leaves no trace. So a copy is trusted
only inside the block of `using_working_copies` in which it was refreshed.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from treadle.engine.narrowing import copy_narrowed, narrowed
from treadle.internals.torch import edit_count


@dataclass
class _WorkingCopy:
    values: Tensor | None = None  # They are allocated when a matmul first asks for them.
    open_blocks: int = 0
    cast_from: tuple[int, int] | None = None  # the weight's address and edit count then; None once it is outdated

    def refreshed(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the values, after casting the weight into them unless that has been done already."""
        values = self.values
        source = (weight.data_ptr(), edit_count(weight))
        if values is not None and values.dtype == dtype and self.cast_from == source:
            return values
        with torch.inference_mode(False), torch.no_grad():  # Training must be able to use what the sampler has cast.
            if values is None or (values.shape, values.dtype, values.device) != (weight.shape, dtype, weight.device):
                values = torch.empty_like(weight, dtype=dtype)
            copy_narrowed(weight, into=values)
        self.values = values
        self.cast_from = source
        return values


_copies = WeakTensorKeyDictionary()  # from each weight to its `_WorkingCopy`


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the type to which autocast casts on this device, or None while it is off."""
    if torch.is_autocast_enabled(device.type):
        return torch.get_autocast_dtype(device.type)
    return None


def matmul_dtype(weight: Tensor) -> torch.dtype:
    """Return the type in which a matmul with this weight runs: autocast's if that is on, and else the weight's own."""
    return autocast_dtype(weight.device) or weight.dtype


def working_copy(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return the weight's present values in `dtype`, or by default in its `matmul_dtype`. They take no gradient.

    A weight that has this type is returned itself. Outside `using_working_copies`, any other is cast at every call.
    Autocast is off in a backward pass, so that pass must name the type or keep what the forward pass was given.
    """
    dtype = dtype or matmul_dtype(weight)
    if weight.dtype == dtype:
        return weight.detach() if weight.requires_grad else weight
    copy = _copies.get(weight)
    if copy is None or copy.open_blocks == 0:
        return narrowed(weight, dtype)
    return copy.refreshed(weight, dtype)


def trainable_working_copy(weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return what `working_copy` does, as a tensor whose gradient goes to the weight."""
    dtype = dtype or matmul_dtype(weight)
    if weight.dtype == dtype:
        return weight
    return _TrainableCopy.apply(weight, dtype)


class _TrainableCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.weight_dtype = weight.dtype
        if torch.compiler.is_compiling():  # The compiler cannot look up a copy, and fuses the rounding into one kernel.
            return narrowed(weight, dtype)
        return working_copy(weight, dtype).detach()  # The copy itself must not become part of this pass's graph.

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream.to(ctx.weight_dtype), None


@contextmanager
def using_working_copies(weights: Iterable[Tensor]) -> Iterator[None]:
    """Inside the block, each of these weights is cast at most once. Blocks may be nested, and then share that cast.

    Whoever changes a weight inside the block, by a fused optimizer or through `.data`, must call
    `outdate_working_copies`. Sharded weights get no copy.
    """
    copies = [_copies.setdefault(weight, _WorkingCopy()) for weight in weights if type(weight) is nn.Parameter]
    for copy in copies:
        copy.open_blocks += 1
    try:
        yield
    finally:
        for copy in copies:
            copy.open_blocks -= 1
            if copy.open_blocks == 0:
                copy.cast_from = None


def outdate_working_copies(weights: Iterable[Tensor]) -> None:
    """Note that these weights have changed, so that each copy is refreshed at its next use."""
    for weight in weights:
        if weight in _copies:
            _copies[weight].cast_from = None


def release_working_copies(weights: Iterable[Tensor]) -> None:
    """Free the memory of these weights' copies. A copy that is used again is allocated again."""
    for weight in weights:
        if weight in _copies:
            _copies[weight].values = None
