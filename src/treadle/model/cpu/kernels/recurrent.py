"""The calls into `recurrent.cpp`, with their gradients."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.fallbacks import ran
from treadle.model.cpu.kernels.library import library
from treadle.model.cpu.kernels.ops import address, addresses, materialized

PATH = "C++ delta rule"
WIDTH_STEP = 4  # The width of the keys must be a multiple of this.


def delta_rule(inputs: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Run the gated delta rule from `state`, or from zeros. Return its outputs and the state after the last token.

    The inputs are queries, keys and values of [rows, length, heads, width], and decays and betas without a width.
    """
    ran(PATH)
    if state is not None:
        state = state.contiguous()
    return _DeltaRule.apply(state, *[tensor.contiguous() for tensor in inputs])


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the depthwise convolution, with no padding, of x[rows, length, channels] by weight[channels, taps]."""
    output = _Convolve.apply(x, weight.T)
    return output if bias is None else output + bias


def _pointer_array(tensors: Sequence[Tensor]) -> array:
    return array("q", addresses(*tensors))


def _sizes_struct(key: Tensor, value: Tensor) -> array:
    """Return a `Sizes` of recurrent.cpp."""
    rows, length, key_heads, width = key.shape
    _, _, heads, value_width = value.shape
    return array("q", (rows, length, key_heads, heads, width, value_width))


def _start(numbers: array) -> int:
    """Return the address of an array's first number."""
    return numbers.buffer_info()[0]


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first_state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        _, key, value, _, _ = inputs
        rows, _, heads, value_width = value.shape
        width = key.shape[3]
        output = torch.empty_like(value)
        last_state = value.new_empty(rows, heads, width, value_width)
        input_pointers = _pointer_array(inputs)
        sizes = _sizes_struct(key, value)
        library().delta_rule(
            *addresses(output, last_state), address(first_state), _start(input_pointers), _start(sizes), width**-0.5
        )
        ctx.save_for_backward(first_state, *inputs)
        return output, last_state

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, last_state_grad: Tensor) -> tuple[Tensor | None, ...]:
        first_state, *inputs = ctx.saved_tensors
        _, key, value, decay, beta = inputs
        rows, length, key_heads, width = key.shape
        heads = value.shape[2]
        upstream = materialized(upstream)

        # The kernel gives the gradients of queries and keys for each value head, even where several share a key head.
        query_grad, key_grad = key.new_zeros(2, rows, length, heads, width)
        other_grads = [torch.zeros_like(tensor) for tensor in (value, decay, beta)]
        # It also turns the last state's gradient into the first state's, in place.
        state_grad = last_state_grad.clone(memory_format=torch.contiguous_format)
        grad_pointers = _pointer_array([query_grad, key_grad, *other_grads])
        input_pointers = _pointer_array(inputs)
        sizes = _sizes_struct(key, value)
        library().delta_rule_backward(
            _start(grad_pointers),
            state_grad.data_ptr(),
            upstream.data_ptr(),
            address(first_state),
            _start(input_pointers),
            _start(sizes),
            width**-0.5,
        )

        if heads != key_heads:
            query_grad = query_grad.unflatten(2, (key_heads, -1)).sum(3)
            key_grad = key_grad.unflatten(2, (key_heads, -1)).sum(3)
        first_state_grad = None if first_state is None else state_grad
        return first_state_grad, query_grad, key_grad, *other_grads


def _convolved(x: Tensor, weight: Tensor) -> Tensor:
    """Run the convolution's kernel, whose weight is [taps, channels]."""
    x = materialized(x)
    weight = weight.contiguous()
    taps, channels = weight.shape
    rows = len(x)
    length = x.shape[1] - taps + 1
    output = x.new_empty(rows, length, channels)
    library().convolve(*addresses(output, x, weight), rows, length, taps, channels)
    return output


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolved(x, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        taps = len(weight)
        length = upstream.shape[1]
        padded = F.pad(upstream, (0, 0, taps - 1, taps - 1))
        x_grad = _convolved(padded, weight.flip(0))
        if not ctx.needs_input_grad[1]:
            return x_grad, None
        tap_grads = [(x[:, tap : tap + length] * upstream).sum((0, 1)) for tap in range(taps)]
        return x_grad, torch.stack(tap_grads)
