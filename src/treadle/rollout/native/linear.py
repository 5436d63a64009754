"""Faster float32 products on an x86 CPU for the few rows of a decoding step.

The choice of routine depends on sizes alone. One made by timing would round differently from start to start.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WORTH_PACKING = 16  # decoding steps

_ROWS = range(2, 65)
_USUAL_ROWS = 16
_LEAST_ONEDNN_ROWS = 5
_LEAST_WEIGHTS = 1 << 16
_LEAST_ONEDNN_WEIGHTS = 1 << 19  # unpacked and below this, oneDNN's cost for each call outweighs its speed


@contextmanager
def few_row_products(model: nn.Module, *, pack: bool = False) -> Iterator[None]:
    """Override the large linear layers' `forward` for a while.

    With `pack`, each keeps a copy of its weight in oneDNN's own layout, so the weights must not change meanwhile.
    """
    usable = (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and not torch.is_autocast_enabled("cpu")
    )
    layers = [module for module in model.modules() if usable and type(module) is nn.Linear and _suits(module)]
    for layer in layers:
        vars(layer)["forward"] = _Linear(layer.weight, layer.bias, pack)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _suits(layer: nn.Linear) -> bool:
    if "forward" in vars(layer):  # someone else's override
        return False
    weight = layer.weight
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _LEAST_WEIGHTS


class _Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        self._weight, self._bias, self._pack = weight, bias, pack
        self._packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self._weight, self._bias
        if inputs.shape[:-1].numel() not in _ROWS:
            return F.linear(inputs, weight, bias)
        if self._pack:
            if self._packed is None:
                self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), _USUAL_ROWS)
            return torch.ops.mkldnn._linear_pointwise(inputs, self._packed, bias, "none", [], "")
        # A product repacks its second operand on every call. With the roles swapped, that is the few rows.
        rows = inputs.reshape(-1, inputs.shape[-1])
        if len(rows) < _LEAST_ONEDNN_ROWS or weight.numel() < _LEAST_ONEDNN_WEIGHTS:
            product = weight @ rows.T
        else:
            product = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "")
        output = product.T.contiguous().view(*inputs.shape[:-1], -1)
        return output if bias is None else output.add_(bias)
