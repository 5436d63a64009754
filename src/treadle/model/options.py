"""Options of the model: adapters and the exported folder."""

from dataclasses import dataclass
from typing import Literal

from treadle.errors import require

Dtype = Literal["float32", "bfloat16", "float16"]


@dataclass
class LoraOptions:
    """Low-rank adapters."""

    rank: int = 0
    """The adapters' rank; 0 trains the whole model."""
    alpha: float | None = None
    """The update is scaled by alpha / rank. By default twice the rank."""
    targets: str | list[str] = "all-linear"
    """The layers to adapt, such as [q_proj, v_proj]. By default every linear layer but the output head."""
    dropout: float = 0.0
    """Dropout on the adapters' input."""

    def __post_init__(self) -> None:
        require(self.rank >= 0, "--lora.rank must be positive, or 0 for no LoRA.")
        require(self.alpha is None or self.alpha > 0, "--lora.alpha must be positive.")
        require(0 <= self.dropout < 1, "--lora.dropout must be at least 0 and below 1.")
        require(self.targets, "--lora.targets is empty. Name some layers, or leave it out.")
        require(
            self.rank or (self.alpha, self.targets, self.dropout) == (None, "all-linear", 0),
            "LoRA is off, so the whole model would train. Set --lora.rank too.",
        )


@dataclass
class ExportOptions:
    """The model/ folder that a finished run leaves."""

    dtype: Dtype = "float32"
    """By default that of the master weights, so that no update is rounded away."""
