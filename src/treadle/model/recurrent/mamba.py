"""The state-space scans of Mamba and Mamba-2, which the stock functions compute for one segment at a time."""

from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle import fallbacks
from treadle.model.recurrent.interface import scan_row
from treadle.model.recurrent.stock import SCAN_BLOCK, StockFunction, suits_libraries


def mamba2_scan(
    stock: StockFunction,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    **kwargs: Any,
) -> Tensor:
    """Replace `mamba2_chunk_scan`, whose tensors are [1, tokens, ...]."""
    _report_missing_library(dt)
    if kwargs.get("z") is not None:
        raise NotImplementedError("its state-space scan has a gate inside")
    options = {name: kwargs[name] for name in ("D", "dt_bias", "dt_softplus", "dt_limit") if name in kwargs}

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        if suits_libraries(x) and _has_library():
            block = chunk_size
        else:
            block = min(SCAN_BLOCK, x.shape[1])
        return stock(x, dt, A, B, C, chunk_size=block, initial_states=state, return_final_states=True, **options)

    return scan_row(scan, hidden_states, dt, B, C)


def mamba_scan(
    stock: StockFunction,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """Replace `mamba_selective_scan`, whose tensors are [1, channels or state size, tokens]."""
    _report_missing_library(dt)
    if delta_bias is not None:
        dt = dt + delta_bias.to(dt.dtype)[:, None]
    if delta_softplus:
        dt = F.softplus(dt)

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, dt, B, C = (tensor.mT for tensor in inputs)
        output, last_state = stock(x, dt, A, B, C, D=D, return_last_state=True)
        if state is not None:
            # The stock scan always starts from zeros. It is linear in its first state, so that state's share is added.
            decay = torch.exp(A[:, None] * dt.float().cumsum(-1)[..., None])
            decayed_state = decay * state[:, :, None]  # [rows, channels, length, state size]
            output = output + (decayed_state * C.mT[:, None]).sum(-1).to(output.dtype)
            last_state = last_state + decayed_state[:, :, -1]
        return output.mT, last_state

    output = scan_row(scan, hidden_states.mT, dt.mT, B.mT, C.mT).mT
    if z is not None:
        output = output * F.silu(z)
    return output


def refuse_fused_layer(*args: Any, **kwargs: Any) -> None:
    """Replace a kernel for a whole Mamba layer, which takes no states. Given None, the layer runs its steps in turn."""


def _report_missing_library(tensor: Tensor) -> None:
    if tensor.is_cuda and not _has_library():
        reason = "it is not installed, so the recurrent layers run in plain PyTorch, and slowly"
        fallbacks.fell_back("mamba-ssm", reason)


@cache
def _has_library() -> bool:
    return find_spec("mamba_ssm") is not None
