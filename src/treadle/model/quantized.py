"""Frozen linear layers in 4 or 8 bits, in bitsandbytes' formats, or in 16. A weight is widened only for a matmul."""

from collections.abc import Iterator
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn

from treadle.engine.hardware import autocast_kind
from treadle.errors import extra
from treadle.model.cpu.kernels import ops
from treadle.model.cpu.kernels.probe import kernels_work
from treadle.model.cpu.matmul import add_matmul, matmul
from treadle.model.options import Quantization

BLOCK = 64  # 4-bit weights that share a scale
_CPU_PART = 1 << 20  # weights that a CPU widens at once: they stay in its cache


def bitsandbytes() -> Any:
    return extra("bitsandbytes.functional", "quantize", "Holding weights in 4 or 8 bits")


@cache
def _nf4() -> Tensor:
    return bitsandbytes().get_4bit_type("nf4", device="cpu").float()


class QuantizedLinear(nn.Linear):
    """Both tensors are integer parameters, so that they are sharded and sent like any other, and never cast."""

    def __init__(self, like: nn.Linear, kind: str, codes: Tensor, scales: Tensor, block: int = BLOCK) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.kind, self.block = like.in_features, like.out_features, kind, block
        self.codes = nn.Parameter(codes.view(self.out_features, -1), requires_grad=False)
        self.scales = nn.Parameter(scales.float().view(torch.int32), requires_grad=False)
        self.bias = like.bias

    @classmethod
    def of(cls, layer: nn.Linear, weight: Tensor, kind: Quantization | Literal["bfloat16"]) -> "QuantizedLinear":
        """From the same values, the same bits in whichever type they come."""
        if kind == "bfloat16":
            return cls(layer, kind, weight.to(torch.bfloat16, copy=True).view(torch.int16), weight.new_ones(1))
        if weight.is_meta:
            sizes = (weight.numel() // 2, weight.numel() // BLOCK) if kind == "nf4" else (weight.numel(), len(weight))
            return cls(layer, kind, weight.new_empty(sizes[0], dtype=torch.uint8), weight.new_empty(sizes[1]))
        weight = weight.float()
        if kind == "int8":
            scales = weight.abs().amax(1)
            return cls(layer, kind, (weight * (127 / scales.clamp(min=1e-30))[:, None]).round_().to(torch.int8), scales)
        codes, state = bitsandbytes().quantize_4bit(weight, blocksize=BLOCK, quant_type=kind)
        return cls(layer, kind, codes, state.absmax)

    @classmethod
    def of_stored(cls, layer: Any) -> "QuantizedLinear":
        """The same weights as a layer of bitsandbytes' own, which transformers has loaded."""
        if (state := getattr(layer.weight, "quant_state", None)) is None:
            return cls(layer, "int8", layer.weight.data, layer.weight.SCB)
        scales = state.absmax
        if state.nested:
            scales = bitsandbytes().dequantize_blockwise(scales, state.state2) + state.offset
        return cls(layer, state.quant_type, layer.weight.data.view(torch.uint8), scales, state.blocksize)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return self.dequantized(torch.float32)

    def product(self, rows: Tensor, out: Tensor) -> Tensor:
        """`rows @ weight.T`, into `out`."""
        for part, weight in self._parts(rows.dtype):
            matmul(rows, weight.T, out[:, part])
        return out

    def input_gradient(self, upstream: Tensor) -> Tensor:
        """`upstream @ weight`."""
        parts = self._parts(upstream.dtype)
        part, weight = next(parts)
        total = matmul(upstream[:, part], weight)
        for part, weight in parts:
            add_matmul(total, upstream[:, part], weight)
        return total

    def _parts(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Some rows of the weight at a time, each in the memory of the last. In 16 bits a sum of parts would round."""
        codes, scales = self.codes.data, self.scales.data.view(torch.float32)
        in_parts = codes.is_cpu and (kernels_work() if self.kind == "nf4" else self.kind in ("int8", "bfloat16"))
        if not (in_parts and dtype == torch.float32):
            yield slice(None), self.dequantized(dtype)
            return
        step = -(-_CPU_PART // self.in_features // self.block) * self.block
        room = torch.empty(min(step, self.out_features), self.in_features, dtype=dtype)
        for start in range(0, self.out_features, step):
            part, out = slice(start, start + step), room[: self.out_features - start]
            if self.kind == "nf4":
                ops.widen_4bit(codes[part], scales[start * self.in_features // self.block :], _nf4(), self.block, out)
            elif self.kind == "int8":
                out.copy_(codes[part]).mul_((scales[part] / 127)[:, None])
            else:
                out.copy_(codes[part].view(torch.bfloat16))
            yield part, out

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return _dequantized(self.codes.data, self.scales.data, self.kind, self.block, self.in_features, dtype)

    def forward(self, input: Tensor) -> Tensor:
        kind = autocast_kind(input)
        x = input.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else input
        if torch.compiler.is_compiling():
            output = _opaque_matmul(x, self.codes, self.scales, self.kind, self.block, self.in_features, True)
        else:
            output = _Product.apply(x, self)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def plain(self) -> nn.Linear:
        """An ordinary float32 layer that gives the same outputs."""
        layer = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        layer.weight, layer.bias = nn.Parameter(self.weight, requires_grad=False), self.bias
        return layer


class _Product(torch.autograd.Function):
    """Autograd's own matmul would keep the whole weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        output = x.new_empty((*x.shape[:-1], layer.out_features))
        layer.product(x.flatten(0, -2), output.flatten(0, -2))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.input_gradient(upstream.flatten(0, -2)).view(*upstream.shape[:-1], -1), None


def _dequantized(codes: Tensor, scales: Tensor, kind: str, block: int, width: int, dtype: torch.dtype) -> Tensor:
    """Return the weight of a `QuantizedLinear` that has `width` input features."""
    shape = (len(codes), width)
    scales = scales.view(torch.float32)
    if codes.is_meta:
        return codes.new_empty(shape, dtype=dtype)
    if kind == "bfloat16":
        return codes.view(torch.bfloat16).to(dtype)
    if kind == "int8":
        return (codes * (scales / 127)[:, None]).to(dtype)
    library = bitsandbytes()
    state = library.QuantState(scales, torch.Size(shape), None, block, kind, dtype)
    return library.dequantize_4bit(codes.view(-1, 1), state).view(shape)


@torch.library.custom_op("treadle::quantized_matmul", mutates_args=())
def _opaque_matmul(
    x: Tensor, codes: Tensor, scales: Tensor, kind: str, block: int, width: int, transposed: bool
) -> Tensor:
    """Multiply by a quantised weight in one operation, so that the compiler cannot keep the widened weight."""
    weight = _dequantized(codes, scales, kind, block, width, x.dtype)
    return x @ (weight.T if transposed else weight)


@_opaque_matmul.register_fake
def _(x: Tensor, codes: Tensor, scales: Tensor, kind: str, block: int, width: int, transposed: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], len(codes) if transposed else width)


def _keep_codes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, codes, scales, *ctx.settings = inputs
    ctx.save_for_backward(codes, scales)


def _opaque_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    kind, block, width, transposed = ctx.settings
    gradient = _opaque_matmul(upstream, *ctx.saved_tensors, kind, block, width, not transposed)
    return gradient, None, None, None, None, None, None


_opaque_matmul.register_autograd(_opaque_backward, setup_context=_keep_codes)


def dequantize(model: nn.Module) -> None:
    for path, layer in list(model.named_modules()):
        if isinstance(layer, QuantizedLinear):
            model.set_submodule(path, layer.plain())


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(layer, QuantizedLinear) for layer in model.modules())
