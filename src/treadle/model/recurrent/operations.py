"""Our forms of the functions by which `transformers` runs convolutions, delta rules and state-space scans.

Every family that has such layers has its own copy of these functions, under the same names. Each copy is wrapped once.
Outside a pass of ours it is the stock function. Inside, the stock function does the arithmetic for one segment at a
time, unless our CPU kernels or flash-linear-attention can take the operation.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from treadle import fallbacks
from treadle.internals.kernels import wrapped_function
from treadle.model.cpu.kernels import recurrent as kernel
from treadle.model.cpu.kernels.probe import kernels_accept
from treadle.model.recurrent import fla
from treadle.model.recurrent.interface import PackedScan, RecurrentCall, Recurs, Scan
from treadle.model.recurrent.packed import Packing
from treadle.model.running import current_pass

_BLOCK = 64  # tokens that a scan takes at once; it pads a row to a multiple of that
_plain_only = ContextVar("plain only", default=False)


@dataclass(frozen=True)
class _Stock:
    """One of `transformers`' functions. Where a library of kernels is installed, it hands its work to that library."""

    by_library: Callable[..., Any]
    plain: Callable[..., Any]  # in PyTorch alone

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
        return self.by_library(*args, **kwargs) if _suits_libraries(first) else self.plain(*args, **kwargs)


def _suits_libraries(tensor: Tensor) -> bool:
    """The libraries' kernels fail on a CPU. In float32 they round to TF32, and so fail every exact check."""
    in_16_bits = tensor.dtype != torch.float32 or torch.is_autocast_enabled("cuda")
    return tensor.is_cuda and in_16_bits and not _plain_only.get()


@contextmanager
def without_libraries() -> Iterator[None]:
    """Inside the block a stock model runs in plain PyTorch, as the reference for a run that uses the kernels must."""
    token = _plain_only.set(True)
    try:
        yield
    finally:
        _plain_only.reset(token)


@cache
def install(family: str) -> None:
    """Wrap the operations in a family's Python module."""
    names = vars(sys.modules[family])
    for name in names.keys() & _OURS.keys():
        if isinstance(stock := names[name], nn.Module):  # the `kernels` package made it one
            wrapped = wrapped_function(stock)
            stock.forward = partial(_chosen, _OURS[name], _Stock(stock.forward, inspect.unwrap(wrapped)))
        else:
            names[name] = partial(_chosen, _OURS[name], _Stock(stock, inspect.unwrap(stock)))


def _chosen(ours: Callable[..., Any], stock: _Stock, *args: Any, **kwargs: Any) -> Any:
    return ours(stock, *args, **kwargs) if current_pass() else stock(*args, **kwargs)


def _recur(scan: Scan, *inputs: Tensor, packed_scan: PackedScan | None = None) -> Tensor:
    """Inputs and output are [1, tokens, ...]."""
    forward = current_pass()
    if forward is None or not isinstance(forward.attend, Recurs):
        raise NotImplementedError("it has recurrent layers")
    if any(each.shape[:2] != (1, len(forward.positions)) for each in inputs):
        raise NotImplementedError("it has a recurrence over something other than its tokens")
    call = RecurrentCall(forward.number(), [each[0] for each in inputs], scan, packed_scan)
    return forward.attend.recur(call)[None]


def _note_if_mamba_is_slow(tensor: Tensor) -> None:
    if tensor.is_cuda and not _installed("mamba_ssm"):
        fallbacks.fell_back(
            "mamba-ssm", "it is not installed, so the recurrent layers run in plain PyTorch, and slowly"
        )


@cache
def _installed(module: str) -> bool:
    return find_spec(module) is not None


def _convolution(
    stock: _Stock,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """`hidden_states` is [1, channels, tokens], and `weight` [channels, taps]."""
    reach = (weight.shape[1] - 1) * dilation
    spaced = {"dilation": dilation} if dilation > 1 else {}

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        (x,) = inputs
        joined = F.pad(x, (0, 0, reach, 0)) if state is None else torch.cat([state.to(x.dtype), x], 1)
        if dilation == 1 and kernels_accept(x, weight):
            output = kernel.convolve(joined, weight, bias)
            output = output if activation is None else ACT2FN[activation](output)
        else:
            output = stock(joined.mT, weight, bias, activation=activation, **spaced).mT[:, reach:]
        return output, joined[:, x.shape[1] :].clone()

    def packed_scan(inputs: Sequence[Tensor], states: Tensor | None, packing: Packing) -> tuple[Tensor, Tensor]:
        (x,) = inputs
        count = len(packing.lengths)
        earlier = x.new_zeros(count * reach, x.shape[1]) if states is None else states.flatten(0, 1).to(x.dtype)
        order, own_places, last_places = packing.spaced(reach)
        row = torch.cat([earlier, x]).index_select(0, order)
        output = stock(row[None].mT, weight, bias, activation=activation, **spaced)[0].T
        return output.index_select(0, own_places), row.index_select(0, last_places).view(count, reach, -1)

    return _recur(scan, hidden_states.mT, packed_scan=None if hidden_states.is_cpu else packed_scan).mT


def _delta_rule(
    stock: _Stock,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Gated DeltaNet, and Kimi's form of it, whose decay `g` has a value for each of a key's features."""
    if g.ndim == 3 and not key.shape[3] % kernel.WIDTH_STEP and kernels_accept(query, key, value, g, beta):
        if use_qk_l2norm_in_kernel:
            query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
        return _recur(kernel.delta_rule, query, key, value, g.exp(), beta), None

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        settings = {"output_final_state": True, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        block = min(_BLOCK, inputs[0].shape[1])
        return stock.plain(*inputs[:3], g=inputs[3], beta=inputs[4], initial_state=state, chunk_size=block, **settings)

    if query.is_cuda:
        rule = fla.DeltaRule(
            key_heads=key.shape[2],
            key_width=key.shape[3],
            value_heads=value.shape[2],
            value_width=value.shape[3],
            decays_by_feature=g.ndim == 4,
            normalizes=use_qk_l2norm_in_kernel,
            dtype=value.dtype,
            device=value.device,
        )
        if fla.can_run(rule, scan):
            return _recur(scan, query, key, value, g, beta, packed_scan=rule.scan), None
    return _recur(scan, query, key, value, g, beta), None


def _mamba2(
    stock: _Stock, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int, **kwargs: Any
) -> Tensor:
    _note_if_mamba_is_slow(dt)
    if kwargs.get("z") is not None:
        raise NotImplementedError("its state-space scan has a gate inside")
    settings = {name: kwargs[name] for name in ("D", "dt_bias", "dt_softplus", "dt_limit") if name in kwargs}

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, dt, B, C = inputs
        block = chunk_size if _suits_libraries(x) and _installed("mamba_ssm") else min(_BLOCK, x.shape[1])
        return stock(x, dt, A, B, C, chunk_size=block, initial_states=state, return_final_states=True, **settings)

    return _recur(scan, hidden_states, dt, B, C)


def _mamba(
    stock: _Stock,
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
    """The stock scan takes no first state. The scan is linear in that, so its decayed share is added afterwards."""
    _note_if_mamba_is_slow(dt)
    dt = dt if delta_bias is None else dt + delta_bias.to(dt.dtype)[:, None]

    def scan(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
        x, dt, B, C = (each.mT for each in inputs)  # [rows, channels or state size, length]
        output, last = stock(x, dt, A, B, C, D=D, return_last_state=True)
        if state is not None:
            left = torch.exp(A[:, None] * dt.float().cumsum(-1)[..., None]) * state[:, :, None]
            output, last = output + (left * C.mT[:, None]).sum(-1).to(output.dtype), last + left[:, :, -1]
        return output.mT, last

    output = _recur(scan, *(each.mT for each in (hidden_states, F.softplus(dt) if delta_softplus else dt, B, C))).mT
    return output if z is None else output * F.silu(z)


def _not_fused(*args: Any, **kwargs: Any) -> None:
    """A kernel for a whole layer takes no states. Given None, the layer runs its steps one by one."""


_OURS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba,
    "mamba2_split_conv1d_scan_combined": _not_fused,
    "mamba_inner_fn": _not_fused,
}
