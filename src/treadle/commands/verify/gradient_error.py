"""Measures how far one gradient is from another. A gradient is a mapping from each weight's name to a tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, order=True)
class TensorError:
    """The relative error of one weight's gradient."""

    error: float
    name: str


def norm(tensors: Mapping[str, Tensor]) -> float:
    """Return the Euclidean norm of the tensors, taken as one vector."""
    return math.hypot(*(_tensor_norm(tensor) for tensor in tensors.values()))


def relative_error(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> float:
    """Return |actual - expected| / |expected|, with each side's tensors taken as one vector."""
    distances = [_tensor_norm(actual[name] - expected[name]) for name in expected]
    return math.hypot(*distances) / norm(expected)


def worst_tensor(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> TensorError:
    """Return the largest relative error of any one tensor.

    A gradient may be zero but for rounding, so no tensor counts as smaller than a hundredth of the largest.
    """
    norms = {name: _tensor_norm(tensor) for name, tensor in expected.items()}
    min_norm = max(norms.values()) / 100
    errors = []
    for name, expected_norm in norms.items():
        distance = _tensor_norm(actual[name] - expected[name])
        errors.append(TensorError(error=distance / max(expected_norm, min_norm), name=name))
    return max(errors)


def _tensor_norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor, dtype=torch.float64).item()
