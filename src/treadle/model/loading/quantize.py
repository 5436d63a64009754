"""Quantising a model's frozen layers a tensor at a time, and opening checkpoints that come quantised."""

from typing import Any

import torch
from torch import nn

from treadle import notices
from treadle.engine.hardware import return_freed_memory
from treadle.errors import require
from treadle.internals.transformers import forget_quantizer
from treadle.model.backbone import Model, layers_of
from treadle.model.loading.deferred import release, value_of
from treadle.model.options import Quantization
from treadle.model.quantized import BLOCK, QuantizedLinear, bitsandbytes

_EXPANDED = ("mxfp4", "fp8")  # transformers turns these back into ordinary weights as it loads them


def quantize(model: Model, kind: Quantization) -> None:
    """The frozen linear layers inside the model's layers. Embeddings, the head and any tower stay as they are."""
    layers = layers_of(model) or model
    for path, layer in list(layers.named_modules()):
        if type(layer) is nn.Linear and not layer.weight.requires_grad and not layer.in_features % BLOCK:
            layers.set_submodule(path, QuantizedLinear.of(layer, value_of(layer.weight), kind))
            release(layer.weight)
            return_freed_memory()
    matrices = [weight for weight in layers.parameters() if weight.ndim > 1 and not weight.requires_grad]
    whole = sum(weight.numel() for weight in matrices if weight.is_floating_point())
    if whole > 0.1 * sum(weight.numel() for weight in matrices):
        notices.warn(
            "not quantised",
            f"--quantize leaves {whole:,} of the layers' frozen weights as they are. It takes plain linear layers "
            f"whose input width {BLOCK} divides, and no stacked experts.",
        )


def keep_narrow(model: Model) -> None:
    """Leave the layers' matrices that are stored in bfloat16 so. Each use widens them, with the same result."""
    layers = layers_of(model)
    for path, layer in list(layers.named_modules()):
        if type(layer) is nn.Linear and (value := value_of(layer.weight)).dtype == torch.bfloat16:
            layers.set_submodule(path, QuantizedLinear.of(layer, value, "bfloat16"))
            release(layer.weight)


def stored_method(config: Any) -> str | None:
    return (getattr(config, "quantization_config", None) or {}).get("quant_method") or None


def prepare_config(config: Any, name: str) -> None:
    """Set a quantised checkpoint's config for loading, or refuse a format that cannot be trained."""
    if (method := stored_method(config)) == "bitsandbytes":
        bitsandbytes()
    elif method in _EXPANDED:
        config.quantization_config = {**config.quantization_config, "dequantize": True}
    else:
        require(
            method is None,
            f"--model {name} is quantised with {method}, which treadle cannot train. Pass the model that it was made "
            "from, with --quantize nf4. Checkpoints in bitsandbytes' formats, FP8 and MXFP4 are read.",
        )


def adopt_stored(model: Model) -> None:
    """Make what transformers has loaded from a quantised checkpoint a model like any other of ours."""
    for path, layer in list(model.named_modules()):
        if type(layer).__module__.startswith("bitsandbytes"):
            model.set_submodule(path, QuantizedLinear.of_stored(layer))
    forget_quantizer(model)
    vars(model.config).pop("quantization_config", None)
