"""AdamW with 8-bit moments, which also updates bfloat16 weights.

Each row of a moment has a scale, so the state is sharded as its weight is, and any number of ranks can load it. All
rounding is stochastic, or small changes would be lost for good. Its noise comes from the step and the weight's name,
so a resume repeats it, and replicas agree.

With the row's scale, a code stands for a moment as follows. Vectors, such as biases, keep their moments in float32.

    first moment  = scale * sign(code) * (code / 127) ** 2
    second moment = scale * (code / 255) ** 4
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from treadle.distributed.mesh import local
from treadle.seeds import derive_seed

# How many numbers of a weight are updated at once, which bounds the size of their float32 copies.
_BLOCK_ON_CPU = 1 << 18
_BLOCK_ON_GPU = 1 << 25


@dataclass(frozen=True)
class _Rows:
    """Some rows of this rank's shard of a matrix, with their gradient and their state."""

    weight: Tensor  # [rows, columns]
    grad: Tensor
    first_codes: Tensor
    second_codes: Tensor
    scales: Tensor  # [rows, 2]; for the first moment and for the second


class AdamW8bit(torch.optim.Optimizer):
    """AdamW with quantised moments. `names` gives each parameter's name, which seeds the noise of its rounding."""

    def __init__(
        self, groups: list[dict[str, Any]], betas: tuple[float, float], eps: float, names: Mapping[nn.Parameter, str]
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps})
        self._names = names

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: nn.Parameter, grad: Tensor, group: dict[str, Any]) -> None:
        if not self.state[weight]:
            self.state[weight] = new_state(weight)
        state = self.state[weight]
        state["step"] += 1
        step = int(state["step"])
        generator = torch.Generator(local(weight).device)
        generator.manual_seed(derive_seed(self._names[weight], step))

        if weight.ndim < 2:
            first = local(state["first"])
            second = local(state["second"])
            random_bits = _random_bits(first, generator)
            _adamw_step(local(weight), local(grad), first, second, group=group, step=step, random_bits=random_bits)
            return
        for rows in _blocks_of_rows(weight, grad, state):
            random_bits = _random_bits(rows.weight, generator)
            first, second = _dequantise(rows)
            _adamw_step(rows.weight, rows.grad, first, second, group=group, step=step, random_bits=random_bits)
            _quantise(rows, first, second, random_bits)


def new_state(weight: Tensor) -> dict[str, Tensor]:
    """Return a weight's optimizer state before its first update, sharded as the weight is."""
    if weight.ndim < 2:
        return {
            "step": torch.zeros(()),
            "first": torch.zeros_like(weight, dtype=torch.float32),
            "second": torch.zeros_like(weight, dtype=torch.float32),
        }
    column = weight[..., :1]
    return {
        "step": torch.zeros(()),
        "first": torch.zeros_like(weight, dtype=torch.int8),
        "second": torch.zeros_like(weight, dtype=torch.uint8),
        "scales": torch.zeros_like(torch.cat([column, column], dim=-1), dtype=torch.float32),
    }


def _blocks_of_rows(weight: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> Iterator[_Rows]:
    numbers = _BLOCK_ON_CPU if weight.is_cpu else _BLOCK_ON_GPU
    row_count = max(numbers // weight.shape[-1], 1)
    tensors = [weight, grad, state["first"], state["second"], state["scales"]]
    splits = [local(tensor).flatten(0, -2).split(row_count) for tensor in tensors]
    for block in zip(*splits, strict=True):
        yield _Rows(*block)


def _random_bits(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return 31 random bits for each number: the lowest 16 round the weight, 5 the first moment and 10 the second."""
    return torch.empty_like(like, dtype=torch.int32).random_(generator=generator)


def _adamw_step(
    weight: Tensor,
    grad: Tensor,
    first: Tensor,
    second: Tensor,
    *,
    group: dict[str, Any],
    step: int,
    random_bits: Tensor,
) -> None:
    """Update the weight and its two float32 moments in place."""
    beta1, beta2 = group["betas"]
    first.lerp_(grad.float(), 1 - beta1)
    # The second moment is stored with its bias already corrected, so that its codes change less from step to step.
    second.lerp_(grad.float().square(), (1 - beta2) / (1 - beta2**step))
    step_size = group["lr"] / (1 - beta1**step)
    updated = weight.float() * (1 - group["lr"] * group["weight_decay"])
    updated.addcdiv_(first, second.sqrt().add_(group["eps"]), value=-step_size)
    if weight.dtype == torch.bfloat16:
        updated = _round_to_bfloat16(updated, random_bits)
    weight.copy_(updated)


def _round_to_bfloat16(values: Tensor, random_bits: Tensor) -> Tensor:
    """Round float32 values stochastically to ones that bfloat16, the upper half of a float32, can hold."""
    lower_half = 0xFFFF
    bits = values.view(torch.int32) + (random_bits & lower_half)
    return (bits & ~lower_half).view(torch.float32)


def _dequantise(rows: _Rows) -> tuple[Tensor, Tensor]:
    """Return the first and the second moment in float32."""
    first = rows.first_codes / 127
    first = first * first.abs() * rows.scales[:, :1]
    second = rows.second_codes / 255
    second = second.square_().square_() * rows.scales[:, 1:]
    return first, second


def _quantise(rows: _Rows, first: Tensor, second: Tensor, random_bits: Tensor) -> None:
    """Store the moments in the rows' scales and codes."""
    # Scales are powers of two, which seldom change. A new scale rounds every code again, and that noise adds up.
    largest = torch.stack([first.abs().amax(1), second.amax(1)], dim=1)
    scales = largest.clamp_(min=1e-37).log2_().ceil_().exp2_()
    rows.scales.copy_(scales)

    # Round up with the probability that makes the code's square, and so the moment, right on average.
    first_noise = (((random_bits >> 16) & 31) + 0.5) / 32
    squared_code = first.abs() * (127**2 / scales[:, :1])
    lower_code = squared_code.sqrt().floor_()
    gap_to_next_square = 2 * lower_code + 1
    rounds_up = first_noise * gap_to_next_square < squared_code - lower_code.square()
    first_codes = lower_code.add_(rounds_up)
    rows.first_codes.copy_(first_codes.clamp_(max=127).copysign_(first))

    # This code is never 0, which would make the next step of a rare feature far too long.
    second_noise = ((random_bits >> 21) + 0.5) / 1024
    exact_code = (second / scales[:, 1:]).sqrt_().sqrt_().mul_(255)
    rows.second_codes.copy_(exact_code.add_(second_noise).floor_().clamp_(1, 255))
