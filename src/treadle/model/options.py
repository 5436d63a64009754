"""Options of the model: adapters and the exported folder."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from treadle.choices import check_choices
from treadle.errors import require
from treadle.flags import json_text, option

Dtype = Literal["float32", "bfloat16", "float16", "auto"]
Quantization = Literal["nf4", "int8"]

ALL_LINEAR = "all-linear"  # As a LoRA target, this stands for every linear layer and expert but the output head.
# rsLoRA is meant for one alpha at every rank. At rank 16, this one gives the scale of 2 that plain LoRA has by default.
_RSLORA_ALPHA = 8


@dataclass
class LoraOptions:
    """LoRA: train low-rank adapters, and freeze the rest of the model."""

    rank: int = 0
    """Rank of the LoRA adapters. 0 turns LoRA off, and trains the whole model."""
    alpha: float | None = None
    """LoRA's alpha: an adapter's output is scaled by alpha / rank. By default twice the rank, and 8 for rslora."""
    targets: str | list[str] = ALL_LINEAR
    """Layers that get a LoRA adapter, such as [q_proj, v_proj]. all-linear stands for all linear layers and experts."""
    dropout: float = 0.0
    """Dropout probability on the input of each LoRA adapter."""
    tokens: bool = option(True, identity=json_text)
    """Also train the embedding rows of special tokens that the model never learned, such as the end of a turn."""
    _: KW_ONLY
    variant: Literal["plain", "dora", "rslora"] = "plain"
    """DoRA also trains the length of each row of a weight. rsLoRA divides alpha by the square root of the rank."""
    also_train: str | list[str] = option([])
    """Modules that train whole beside the adapter, such as [embed_tokens, lm_head]. This is peft's modules_to_save."""

    def __post_init__(self) -> None:
        check_choices(self, "lora.")
        require(self.rank >= 0, "--lora.rank must be positive, or 0 for no LoRA.")
        require(self.alpha is None or self.alpha > 0, "--lora.alpha must be positive.")
        require(0 <= self.dropout < 1, "--lora.dropout must be at least 0 and below 1.")
        require(self.targets, "--lora.targets is empty. Name some layers, or leave it out.")
        has_settings = self.alpha is not None or self.targets != ALL_LINEAR or self.dropout > 0
        has_settings = has_settings or self.variant != "plain" or bool(self.also_train)
        require(self.rank or not has_settings, "LoRA is off, so the whole model would train. Set --lora.rank too.")

    @property
    def alpha_or_default(self) -> float:
        if self.alpha is not None:
            return self.alpha
        return _RSLORA_ALPHA if self.variant == "rslora" else 2 * self.rank

    @property
    def target_names(self) -> list[str]:
        """The names in `targets`, which may also be one string with commas between them."""
        return _names_in(self.targets)

    @property
    def whole_names(self) -> list[str]:
        """The names in `also_train`, which may also be one string with commas between them."""
        return _names_in(self.also_train or [])


def _names_in(value: str | list[str]) -> list[str]:
    names = value.split(",") if isinstance(value, str) else value
    return [name.strip() for name in names]


@dataclass
class ExportOptions:
    """The model/ folder that a finished run leaves."""

    dtype: Dtype = "float32"
    """Data type of the exported weights. The default, float32, rounds nothing; auto keeps each tensor's own type."""
    best: bool | None = None
    """Export the best checkpoint by --save.best, and not the last. By default true with --eval.patience."""
    merged: bool = True
    """Under LoRA, write model/ with the adapter merged in. With false, the run leaves only adapter/."""
