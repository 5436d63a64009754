"""A recurrent function of `transformers` in both its forms: by a library of GPU kernels, and in plain PyTorch."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SCAN_BLOCK = 64  # A plain scan takes this many tokens at once, and pads a row to a multiple of it.

libraries_allowed = ContextVar("libraries allowed", default=True)


@dataclass(frozen=True)
class StockFunction:
    """One of `transformers`' functions. Calling it runs the form that suits the first tensor among the arguments."""

    by_library: Callable[..., Any]  # hands its work to a library of kernels, if one is installed
    plain: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first_tensor = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        function = self.by_library if suits_libraries(first_tensor) else self.plain
        return function(*args, **kwargs)


def suits_libraries(tensor: Tensor) -> bool:
    """Return whether a library's kernels may take this tensor.

    They fail on a CPU. In float32 they round to TF32, and so fail every exact check.
    """
    in_16_bits = tensor.dtype != torch.float32 or torch.is_autocast_enabled("cuda")
    return tensor.is_cuda and in_16_bits and libraries_allowed.get()
