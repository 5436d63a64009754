"""LoRA through peft. The layers go into the model in place, so it stays the class it was."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from treadle.errors import InputError, require
from treadle.internals.peft import switch_adapter
from treadle.model.backbone import Model, tower_weights
from treadle.model.loading.copies import has_scalar_head
from treadle.model.options import LoraOptions
from treadle.model.quantized import QuantizedLinear
from treadle.model.token_rows import TokenRows

ADAPTER_NAME = "default"
PEFT_PREFIX = "base_model.model."

# peft refuses an adapter on their out_proj, whose weight a fused kernel reads directly.
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")

# peft is imported where it is used: it takes seconds, and most runs have no adapter.


def has_lora(model: Model) -> bool:
    return hasattr(model, "peft_config")


def add_lora(model: Model, options: LoraOptions, *, towers: bool = False, experts: bool = True) -> None:
    """Targets that are named reach a tower only with `towers`. The default has all stacked `experts`, and no tower."""
    from peft import LoraConfig

    targets = options.targets
    if targets != "all-linear":
        targets = targets.split(",") if isinstance(targets, str) else targets
        names = [f".{name}" for name, _ in model.named_modules()]
        for target in targets:
            linear = sorted({name.rpartition(".")[2] for name, m in model.named_modules() if _is_linear(m)})
            require(
                any(name.endswith(f".{target}") for name in names),
                f"--lora.targets: the model has no layer {target!r}. Its linear layers are {', '.join(linear)}.",
            )
    default, apart = targets == "all-linear", tower_weights(model)
    stacks = {name for name, weight in model.named_parameters() if weight.ndim == 3 and _is_expert_stack(name)}
    unfit = [name for name, module in model.named_modules() if _does_more_than_linear(module)]
    named = [name for name in unfit if not default and any(f".{name}".endswith(f".{each}") for each in targets)]
    require(not named, f"--lora.targets: {named and named[0]} is not a plain linear layer, so it takes no adapter.")
    left_out = unfit + [
        name
        for name, module in model.named_modules()
        if (apart & set(module.parameters(recurse=False)) and (default or not towers))
        or (default and name.endswith(".out_proj") and model.config.model_type in _MAMBAS)
    ]
    config = LoraConfig(
        r=options.rank,
        lora_alpha=options.alpha or 2 * options.rank,
        lora_dropout=options.dropout,
        target_modules=targets,
        exclude_modules=left_out or None,
        target_parameters=sorted({name[name.rindex("experts.") :] for name in stacks})
        if default and experts and stacks
        else None,
        task_type="SEQ_CLS" if has_scalar_head(model) else "CAUSAL_LM",
    )
    try:
        inject(model, config)
    except ValueError as error:
        raise InputError(f"--lora.targets: {str(error).splitlines()[0]}") from None


def inject(model: Model, config: Any) -> None:
    """Add the layers of a `peft.LoraConfig`, newly initialised, and freeze the rest."""
    from peft import inject_adapter_in_model

    head = model.score if has_scalar_head(model) else None
    if head is not None:
        del model.score  # it trains whole, so no adapter may land on it
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft sets it right by itself
        warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings")  # `merge_lora` unties them
        inject_adapter_in_model(config, model)
    if head is not None:
        model.score = head
    # peft rounds an adapter to its base's type. In float32 and drawn again on the CPU, it is always the same.
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.data = weight.data.to("meta" if model.device.type == "meta" else "cpu", torch.float32)
    for module in model.modules():
        if hasattr(module, "reset_lora_parameters"):
            module.reset_lora_parameters("default", True)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Inside the block it is the base model."""
    layers = [layer for layer in model.modules() if hasattr(layer, "lora_A") or isinstance(layer, TokenRows)]
    try:
        for layer in layers:
            switch_adapter(layer, on=False)
        yield
    finally:
        for layer in layers:
            switch_adapter(layer, on=True)


def merge_lora(model: Model) -> None:
    """This has moved to `model/weights/merge.py`, and goes once its users have switched."""
    from treadle.model.weights import merge

    merge.merge_lora(model)


def is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "lora_A")


def lora_layers(root: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in root.named_modules() if is_lora_layer(module)}


def forget_adapter(model: Model) -> None:
    del model.peft_config
    vars(model).pop("kept_with_adapter", None)
    vars(model).pop("trained_rows", None)


def keep_with_adapter(model: Model, names: Iterable[str]) -> None:
    """Note weights that differ from the base model's, so that the adapter is saved with them."""
    model.kept_with_adapter = {*getattr(model, "kept_with_adapter", ()), *map(_unwrapped, names)}


def kept_with_adapter(model: Model) -> dict[str, Tensor]:
    names = getattr(model, "kept_with_adapter", ())
    return {name: weight for name, weight in model.state_dict().items() if _unwrapped(name) in names}


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("base_layer", "token_adapter", "original_module"))


def _is_expert_stack(name: str) -> bool:
    return name.split(".")[-2] == "experts"


def _does_more_than_linear(module: nn.Module) -> bool:
    """Whether it is a subclass of `nn.Linear` with another kind of output, as some routers and grouped layers are."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear or isinstance(module, QuantizedLinear):
        return False
    weights = {name: torch.empty(weight.shape, device="meta") for name, weight in module.named_parameters()}
    try:
        output = torch.func.functional_call(module, weights, torch.empty(3, module.in_features, device="meta"))
        return output.shape != (3, module.out_features)
    except Exception:  # it takes another input, or gives a tuple
        return True


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D"
