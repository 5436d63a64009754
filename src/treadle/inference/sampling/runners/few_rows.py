"""Faster float32 matmuls on an x86 CPU for the few rows of a decoding step.

The choice of routine depends on sizes alone. A choice made by timing would round differently from start to start.
"""

from functools import partial

import torch
from torch import Tensor, nn

from treadle.model.cpu.kernels import ops
from treadle.model.cpu.kernels.probe import kernels_accept
from treadle.model.cpu.matmul import linear
from treadle.model.replacing import Forward, computes_as_its_class

_MAX_ROWS = 64
_MIN_WEIGHTS = 1 << 16  # Without our kernel, a smaller layer gains nothing.


def few_row_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    """Return a faster `forward` for each stock linear layer that has float32 weights on the CPU."""
    if torch.is_autocast_enabled("cpu") or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return {}
    forwards: dict[nn.Module, Forward] = {}
    for layer in model.modules():
        if type(layer) is not nn.Linear or not computes_as_its_class(layer):
            continue
        if not layer.weight.is_cpu or layer.weight.dtype != torch.float32:
            continue
        fits_kernel = _fits_kernel(layer)
        if fits_kernel or layer.weight.numel() >= _MIN_WEIGHTS:
            forwards[layer] = partial(_linear, layer.weight, layer.bias, fits_kernel)
    return forwards


def _fits_kernel(layer: nn.Linear) -> bool:
    tensors = list(layer.parameters())
    is_contiguous = all(tensor.is_contiguous() for tensor in tensors)
    return kernels_accept(*tensors) and is_contiguous and layer.in_features % 4 == 0


def _linear(weight: Tensor, bias: Tensor | None, fits_kernel: bool, inputs: Tensor) -> Tensor:
    if inputs.numel() > _MAX_ROWS * inputs.shape[-1]:
        return linear(inputs, weight, bias)
    if fits_kernel and kernels_accept(inputs):
        return ops.few_rows(inputs, weight, bias)
    # torch repacks a matmul's second operand on every call. With the roles swapped, that is only the few rows.
    transposed = weight @ inputs.flatten(0, -2).T
    output = transposed.T.contiguous().view(*inputs.shape[:-1], -1)
    if bias is not None:
        output += bias
    return output
