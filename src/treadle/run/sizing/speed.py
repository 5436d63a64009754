"""An estimate of a step's time: each counted kernel takes as long as its arithmetic or its memory traffic does."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from treadle.model.shape import shape_of
from treadle.report.hardware import peak_flops
from treadle.run.sizing.hardware import Hardware
from treadle.run.sizing.sizes import Sizes
from treadle.run.sizing.workload import Batches, Workload
from treadle.tasks.options import is_reinforcement

# Shares of the makers' figures that large matmuls and copies reach. Attention kernels reach less.
_MATMUL, _ATTENTION, _COPY = 0.7, 0.35, 0.85
_FLOAT32_ON_A_GPU = 1 / 15  # of the 16-bit rate, without tensor cores


class Kernel(NamedTuple):
    kind: str
    flops: float
    bytes: int


@dataclass(frozen=True)
class Roofline:
    flops: float  # in a second
    bandwidth: float  # bytes in a second

    @classmethod
    def of(cls, hardware: Hardware, dtype: torch.dtype) -> "Roofline | None":
        """None for a device whose speeds are not known."""
        if hardware.kind == "cpu":
            flops = peak_flops(torch.device("cpu"), dtype)
        else:
            flops = hardware.flops and hardware.flops * (_FLOAT32_ON_A_GPU if dtype == torch.float32 else 1)
        return cls(flops, hardware.bandwidth) if flops and hardware.bandwidth else None

    def seconds(self, kernels: Iterable[Kernel]) -> float:
        return sum(
            max(flops / self.flops / (_ATTENTION if kind == "attention" else _MATMUL), size / self.bandwidth / _COPY)
            for kind, flops, size in kernels
        )


def step_seconds(sizes: Sizes, batches: Batches, work: Workload) -> float | None:
    """Without the time that rewards, tools and servers take."""
    roofline, layout = Roofline.of(sizes.hardware, sizes.dtype), sizes.layout
    if roofline is None:
        return None
    flops = 4 * sizes.policy.num_parameters() + 2 * sizes.policy.num_parameters(only_trainable=True)
    token = roofline.seconds([Kernel("matmul", flops, 0)]) / (layout.tp * layout.cp)
    # A chunk that runs ahead is one more forward pass. A pipeline fills and drains once in a step.
    compute = token * (work.tokens + work.repeated / 3) / layout.pp
    compute *= 1 + (layout.pp - 1) / work.micro_batches
    state = sizes.state
    update = roofline.seconds([Kernel("other", 0, int(5 * state.gradients + 2 * state.optimizer))])
    waiting = traffic(sizes, work) / (sizes.hardware.link or float("inf"))
    return max(compute, waiting) + update + _sampling(sizes, batches, roofline)


def traffic(sizes: Sizes, work: Workload) -> float:
    """The bytes that one rank sends in a step."""
    layout, state, shape = sizes.layout, sizes.state, shape_of(sizes.policy.config)
    (_, layers, outside), (keeps_gradients, keeps_weights) = sizes.whole, sizes.kept
    weights = (layers + outside) * (1 if keeps_weights else 2 * work.micro_batches)
    gradients = state.gradients * layout.shards / layout.ep * (1 if keeps_gradients else work.micro_batches)
    # The numbers that a token sends in one layer's forward pass.
    by_kind = (
        (layout.tp, 4 * shape.width),
        (layout.cp, 2 * (shape.heads + max(shape.kv_heads, layout.cp)) * shape.head_size / layout.tp),
        (layout.ep, 2 * shape.experts_per_token * shape.width),
    )
    token = sum(size * (1 - 1 / ranks) for ranks, size in by_kind) * shape.layers / layout.pp
    passes = (2 + sizes.options.activation_checkpointing) * work.tokens + work.repeated
    activations = passes / layout.cp * (token * sizes.dtype.itemsize + (layout.pp > 1) * 4 * shape.width)
    return (
        (1 - 1 / layout.shards) * (weights + gradients) + (1 - 1 / layout.replicas) * 2 * state.gradients + activations
    )


def _sampling(sizes: Sizes, batches: Batches, roofline: Roofline) -> float:
    options = sizes.options
    if not (is_reinforcement(options) and sizes.samples_here):
        return 0
    rollout, rows, weights = options.rollout, len(batches.steps[0]), sizes.policy.num_parameters()
    cache = (batches.prompt_tokens + rows * rollout.max_new_tokens / 2) * sizes.token_bytes
    token = Kernel("matmul", 2 * weights * rows, int(weights * sizes.dtype.itemsize + cache))
    prefill = Kernel("matmul", 2 * weights * batches.prompt_tokens, 0)
    return roofline.seconds([prefill, *[token] * rollout.max_new_tokens]) / rollout.passes
