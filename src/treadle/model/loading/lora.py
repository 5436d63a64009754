"""Adds LoRA through peft. Its layers go into the model in place, so the model keeps its class.

peft is imported only inside functions, because that takes seconds and most runs have no adapter.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from treadle.errors import InputError, require
from treadle.internals.peft import switch_adapter
from treadle.model.backbone import tower_weights
from treadle.model.loading.copies import has_scalar_head
from treadle.model.options import LoraOptions
from treadle.model.quantized import QuantizedLinear
from treadle.model.token_rows import TokenRows

if TYPE_CHECKING:
    from peft import LoraConfig
    from peft.tuners.lora import LoraLayer

ADAPTER_NAME = "default"  # A model has one adapter at most, under peft's default name.
PEFT_PREFIX = "base_model.model."  # begins the name of every tensor in an adapter's file

_ALL_LINEAR = "all-linear"
# peft refuses an adapter on the out_proj of these families, since a fused kernel reads that weight directly.
_MAMBA_FAMILIES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
_WRAPPER_NAMES = ("base_layer", "token_adapter", "original_module")  # under which peft's layers hold what they wrap


def has_lora(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "lora_A")


def lora_layers(root: nn.Module) -> dict[str, LoraLayer]:
    """Return peft's layers below `root` by their paths. A layer comes before any layer that it wraps."""
    return {path: module for path, module in root.named_modules() if is_lora_layer(module)}


def add_lora(model: PreTrainedModel, options: LoraOptions, *, towers: bool = False, experts: bool = True) -> None:
    """Add a new adapter, and freeze the rest of the model.

    The default targets are the language model's linear layers, and with `experts` also its stacked experts. Targets
    that the user has named reach a vision or audio tower only with `towers`.
    """
    from peft import LoraConfig

    excluded = [path for path, module in model.named_modules() if _does_more_than_linear(module)]
    expert_stacks: list[str] = []
    targets = options.targets
    if targets == _ALL_LINEAR:
        excluded += _tower_layers(model) + _fused_mamba_layers(model)
        if experts:
            expert_stacks = _expert_stacks(model)
    else:
        if isinstance(targets, str):
            targets = targets.split(",")
        _check_targets(model, targets, not_linear=excluded)
        if not towers:
            excluded += _tower_layers(model)
    config = LoraConfig(
        r=options.rank,
        lora_alpha=options.alpha or 2 * options.rank,
        lora_dropout=options.dropout,
        target_modules=targets,
        exclude_modules=excluded or None,
        target_parameters=expert_stacks or None,
        task_type="SEQ_CLS" if has_scalar_head(model) else "CAUSAL_LM",
    )
    try:
        inject(model, config)
    except ValueError as error:
        raise InputError(f"--lora.targets: {str(error).splitlines()[0]}") from None


def inject(model: PreTrainedModel, config: LoraConfig) -> None:
    """Add the newly initialised layers that a peft config describes, and freeze the rest of the model."""
    from peft import inject_adapter_in_model

    scalar_head = None
    if has_scalar_head(model):
        scalar_head = model.score
        del model.score  # All of this head trains, so peft must neither adapt nor freeze it.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft corrects that setting by itself.
        warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings")  # `merge_lora` unties them.
        inject_adapter_in_model(config, model)
    if scalar_head is not None:
        model.score = scalar_head

    # peft has rounded the adapter to its base's type. Initialised again in float32 on the CPU, it is always the same.
    device = "meta" if model.device.type == "meta" else "cpu"
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to(device, torch.float32)
    for layer in lora_layers(model).values():
        layer.reset_lora_parameters(ADAPTER_NAME, True)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Inside the block, the model computes as its base model does, without its adapter and its trained token rows."""
    layers = [module for module in model.modules() if is_lora_layer(module) or isinstance(module, TokenRows)]
    try:
        for layer in layers:
            switch_adapter(layer, on=False)
        yield
    finally:
        for layer in layers:
            switch_adapter(layer, on=True)


def keep_with_adapter(model: PreTrainedModel, names: Iterable[str]) -> None:
    """Record that these weights differ from the base model's, so that the adapter is saved with them."""
    earlier: set[str] = getattr(model, "kept_with_adapter", set())
    model.kept_with_adapter = earlier | {_name_without_wrappers(name) for name in names}


def kept_with_adapter(model: PreTrainedModel) -> dict[str, Tensor]:
    """Return the weights that `keep_with_adapter` has recorded, under their present names in the model."""
    names: set[str] = getattr(model, "kept_with_adapter", set())
    return {name: weight for name, weight in model.state_dict().items() if _name_without_wrappers(name) in names}


def forget_adapter(model: PreTrainedModel) -> None:
    """Remove what the model records about its adapter, once the adapter's layers have been taken out."""
    del model.peft_config
    vars(model).pop("kept_with_adapter", None)
    vars(model).pop("trained_rows", None)


def _name_without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def _check_targets(model: PreTrainedModel, targets: Sequence[str], *, not_linear: Sequence[str]) -> None:
    """Refuse a target that names no layer of the model, or one of the layers at the paths `not_linear`."""
    modules = dict(model.named_modules())
    linear_paths = [path for path, module in modules.items() if isinstance(module, nn.Linear | Conv1D)]
    linear_names = sorted({path.rpartition(".")[2] for path in linear_paths})
    for target in targets:
        require(
            any(_is_named(path, target) for path in modules),
            f"--lora.targets: the model has no layer {target!r}. Its linear layers are {', '.join(linear_names)}.",
        )
    for path in not_linear:
        require(
            not any(_is_named(path, target) for target in targets),
            f"--lora.targets: {path} is not a plain linear layer, so it takes no adapter.",
        )


def _is_named(path: str, target: str) -> bool:
    return path == target or path.endswith(f".{target}")


def _tower_layers(model: PreTrainedModel) -> list[str]:
    """Return the paths of the layers that only images or sound pass through."""
    weights = tower_weights(model)
    return [path for path, module in model.named_modules() if weights & set(module.parameters(recurse=False))]


def _fused_mamba_layers(model: PreTrainedModel) -> list[str]:
    if model.config.model_type not in _MAMBA_FAMILIES:
        return []
    return [path for path, _ in model.named_modules() if path.endswith(".out_proj")]


def _expert_stacks(model: PreTrainedModel) -> list[str]:
    """Return the names of the model's stacked experts as peft takes them, such as "experts.down_proj"."""
    stacks = set()
    for name, weight in model.named_parameters():
        parts = name.split(".")
        if weight.ndim == 3 and parts[-2] == "experts":
            stacks.add(f"experts.{parts[-1]}")
    return sorted(stacks)


def _does_more_than_linear(module: nn.Module) -> bool:
    """Return whether a module is a subclass of `nn.Linear` with another kind of output, as some routers are."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear or isinstance(module, QuantizedLinear):
        return False
    rows = 3
    weights = {name: torch.empty(weight.shape, device="meta") for name, weight in module.named_parameters()}
    try:
        output = torch.func.functional_call(module, weights, torch.empty(rows, module.in_features, device="meta"))
        return output.shape != (rows, module.out_features)
    except Exception:  # The module takes another kind of input, or returns a tuple.
        return True
