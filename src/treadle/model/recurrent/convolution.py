"""The short causal convolution of hybrid models, as a scan whose state is its last few inputs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from treadle.model.cpu.kernels import recurrent as kernel
from treadle.model.cpu.kernels.probe import kernels_accept
from treadle.model.recurrent.interface import scan_row
from treadle.model.recurrent.packed import Packing
from treadle.model.recurrent.stock import StockFunction


def convolution(
    stock: StockFunction,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Replace `causal_conv1d_fn`. `hidden_states` is [1, channels, tokens], and `weight` is [channels, taps]."""
    context = (weight.shape[1] - 1) * dilation  # Each output depends on this many earlier inputs.
    options = {"dilation": dilation} if dilation > 1 else {}  # Most families' functions lack the keyword.

    def by_stock(rows: Tensor) -> Tensor:
        return stock(rows.mT, weight, bias, activation=activation, **options).mT

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        (x,) = inputs
        if state is None:
            with_context = F.pad(x, (0, 0, context, 0))
        else:
            with_context = torch.cat([state.to(x.dtype), x], dim=1)
        if dilation == 1 and kernels_accept(x, weight):
            output = kernel.convolve(with_context, weight, bias)
            if activation is not None:
                output = ACT2FN[activation](output)
        else:
            output = by_stock(with_context)[:, context:]
        last_state = with_context[:, x.shape[1] :].clone()
        return output, last_state

    def packed_scan(inputs: Sequence[Tensor], states: Tensor | None, packing: Packing) -> tuple[Tensor, Tensor]:
        (x,) = inputs
        count = len(packing.lengths)
        if states is None:
            earlier = x.new_zeros(count * context, x.shape[1])
        else:
            earlier = states.flatten(0, 1).to(x.dtype)
        spaced = packing.spaced(context)
        row = torch.cat([earlier, x]).index_select(0, spaced.order)
        output = by_stock(row[None])[0].index_select(0, spaced.own_places)
        last_states = row.index_select(0, spaced.last_places).view(count, context, -1)
        return output, last_states

    return scan_row(scan, hidden_states.mT, packed_scan=None if hidden_states.is_cpu else packed_scan).mT
