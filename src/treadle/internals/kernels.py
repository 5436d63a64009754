"""The private names that treadle uses of `kernels`, the package by which transformers loads kernels from the hub."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn


def wrapped_function(module: nn.Module) -> Callable[..., Any]:
    """Return the function of transformers' that `kernels` has turned into this module."""
    return inspect.getclosurevars(type(module).forward).nonlocals["func"]
