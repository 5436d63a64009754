"""The `--parallel.*` options."""

import math
from dataclasses import dataclass
from typing import Literal

from treadle.errors import require


@dataclass
class ParallelOptions:
    """Parallelism over dp x replicas x cp x tp x pp processes (ranks). The layout never changes the result."""

    dp: int | None = None
    """Data-parallel ranks that shard the weights (FSDP). By default they take all remaining GPUs or torchrun ranks."""
    replicas: int = 1
    """Data-parallel replicas that each hold the whole weights (DDP), or with dp, a whole set of shards (HSDP)."""
    tp: int = 1
    """Tensor-parallel ranks, which split each layer's matrices."""
    pp: int = 1
    """Pipeline-parallel ranks, which each run some of the layers."""
    schedule: Literal["1f1b", "interleaved"] = "1f1b"
    """The pipeline schedule. interleaved gives each rank two stages, which leaves it less idle time."""
    offload: bool = False
    """CPU offload: keep the shards of weights, gradients and optimizer state in host memory."""
    timeout: float = 1800
    """Seconds that a rank waits for another before the job ends."""
    cp: int = 1
    """Context-parallel ranks, which split each micro-batch's tokens, and shard the weights as dp does."""
    ep: int = 1
    """Expert-parallel ranks, which split an MoE model's experts. They are among dp's, so this must divide dp."""

    def __post_init__(self) -> None:
        for name in ("dp", "replicas", "tp", "pp", "cp", "ep"):
            degree = getattr(self, name)
            require(degree is None or degree >= 1, f"--parallel.{name} must be at least 1.")
        require(0 < self.timeout < math.inf, "--parallel.timeout must be a positive number of seconds.")
