"""The `--optim.*` options, and the choices of device and precision."""

import math
from dataclasses import dataclass, field
from typing import Literal

from treadle.choices import check_choices
from treadle.errors import require
from treadle.flags import option

Device = Literal["auto", "cpu", "cuda", "mps"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass
class OptimOptions:
    """The optimizer and the learning rate."""

    name: Literal["adamw", "adamw8bit", "muon", "sgd"] = option("adamw", identity=str)
    """The optimizer. adamw8bit has 8-bit moments. muon updates the hidden matrices, and AdamW the other weights."""
    lr: float | None = None
    """The peak learning rate. The default depends on the task, and on LoRA."""
    weight_decay: float = 0.0
    """Decoupled weight decay. Biases and norms never decay."""
    clip_norm: float = 1.0
    """Gradient clipping: the largest gradient norm of each model. 0 turns it off."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's decay rates for its first and second moments."""
    eps: float = 1e-8
    """AdamW's epsilon."""
    momentum: float | None = None
    """The momentum of Muon or SGD. The default is 0.95 for Muon, and none for SGD."""
    schedule: Literal["constant", "linear", "cosine", "exponential", "wsd"] = "cosine"
    """Learning-rate schedule after the warm-up. wsd (warm-up, stable, decay) holds the rate, then lowers it."""
    warmup_steps: int | float = 0
    """Warm-up steps, over which the learning rate rises linearly to its peak. Below 1, a share of the run's steps."""
    decay_steps: int | None = None
    """Steps, warm-up included, until the learning rate reaches its floor. The default is the run's initial length."""
    floor: float | None = None
    """The final learning rate, as a share of the peak. The default is 0.1 for cosine and exponential, else 0."""
    wsd_share: float = 0.2
    """The last share of decay_steps, over which the wsd schedule lowers the learning rate."""
    freeze: str | list[str] = option([], identity=str)
    """Name patterns of parameters that do not train, such as embed_tokens or layers.[0-3]."""
    no_decay: str | list[str] = field(default_factory=list)
    """Name patterns of parameters without weight decay."""
    lr_scale: dict[str, float] = field(default_factory=dict)
    """Learning-rate factors by name pattern, such as {embed_tokens: 0.1}. The first pattern that matches counts."""

    def __post_init__(self) -> None:
        check_choices(self, "optim.")
        for name in ("lr", "weight_decay", "clip_norm", "eps", "warmup_steps"):
            value = getattr(self, name) or 0
            require(0 <= value < math.inf, f"--optim.{name} must be a finite number, 0 or more.")
        require(
            self.warmup_steps < 1 or self.warmup_steps % 1 == 0,
            f"--optim.warmup_steps takes a whole number of steps, or a share below 1, not {self.warmup_steps}.",
        )
        require(all(0 <= beta < 1 for beta in self.betas), "--optim.betas must be at least 0 and below 1.")
        require(0 <= (self.momentum or 0) < 1, "--optim.momentum must be at least 0 and below 1.")
        require(self.decay_steps is None or self.decay_steps > 0, "--optim.decay_steps must be at least 1.")
        require(0 <= (self.floor or 0) <= 1, "--optim.floor must be from 0 to 1. It is a share of the peak rate.")
        require(self.schedule != "exponential" or self.floor != 0, "An exponential decay needs --optim.floor above 0.")
        require(0 < self.wsd_share <= 1, "--optim.wsd_share must be above 0 and at most 1.")
        require(all(0 <= scale < math.inf for scale in self.lr_scale.values()), "--optim.lr_scale must be 0 or more.")
