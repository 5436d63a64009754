"""Faster float32 products on an x86 CPU for the few rows of a decoding step."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROWS = range(2, 65)
_LEAST_ONEDNN_ROWS = 5
_LEAST_WEIGHTS = 1 << 19  # below this, oneDNN's cost for each call outweighs its speed


@contextmanager
def few_row_products(model: nn.Module) -> Iterator[None]:
    """Override the large linear layers' `forward` for a while. The weights are neither copied nor changed."""
    usable = (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and not torch.is_autocast_enabled("cpu")
    )
    layers = [module for module in model.modules() if usable and type(module) is nn.Linear and _suits(module)]
    for layer in layers:
        vars(layer)["forward"] = partial(_linear, weight=layer.weight, bias=layer.bias)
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


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) not in _ROWS:
        return F.linear(inputs, weight, bias)
    # A product repacks its second operand on every call. With the roles swapped that is the few rows, and the weights
    # are read once as they lie, which is as fast as keeping a packed copy of them.
    if len(rows) < _LEAST_ONEDNN_ROWS:
        product = weight @ rows.T
    else:
        product = torch.ops.mkldnn._linear_pointwise(weight, rows, None, "none", [], "")
    output = product.T.contiguous().view(*inputs.shape[:-1], -1)
    return output if bias is None else output.add_(bias)
