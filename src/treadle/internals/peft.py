"""The private names of peft that treadle uses."""

from torch import nn


def switch_adapter(layer: nn.Module, *, on: bool) -> None:
    """Turn one LoRA layer's adapter on or off. peft's own switch would also change which weights train."""
    vars(layer)["_disable_adapters"] = not on
