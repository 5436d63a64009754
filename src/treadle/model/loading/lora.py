"""Adds LoRA through peft. Its layers go into the model in place, so the model keeps its class.

peft is imported only inside functions, because that takes seconds and most runs have no adapter.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from treadle.errors import InputError, require
from treadle.internals.peft import switch_adapter
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.deferred import release, value_of
from treadle.model.loading.lora_targets import Targets, choose_targets, literal_targets
from treadle.model.loading.scalar_head import head_modules
from treadle.model.loading.whole_modules import choose_whole_modules, is_inside, keeps_tables_tied, train_whole
from treadle.model.options import LoraOptions
from treadle.model.token_rows import TokenRows

if TYPE_CHECKING:
    from peft import LoraConfig
    from peft.tuners.lora import LoraLayer

ADAPTER_NAME = "default"  # A model has one adapter at most, under peft's default name.
PEFT_PREFIX = "base_model.model."  # begins the name of every tensor in an adapter's file

_WRAPPER_NAMES = ("base_layer", "token_adapter", "original_module")  # under which peft's layers hold what they wrap


def has_lora(model: PreTrainedModel) -> bool:
    return hasattr(model, "peft_config")


def is_lora_layer(module: nn.Module) -> bool:
    return hasattr(module, "lora_A")


def is_dora_layer(module: nn.Module) -> bool:
    return bool(getattr(module, "lora_magnitude_vector", None))


def lora_layers(root: nn.Module) -> dict[str, LoraLayer]:
    """Return peft's layers below `root` by their paths. A layer comes before any layer that it wraps."""
    return {path: module for path, module in root.named_modules() if is_lora_layer(module)}


def add_lora(
    model: PreTrainedModel,
    options: LoraOptions,
    *,
    towers: bool = False,
    experts: bool = True,
    literal: bool = False,
    unadaptable: Mapping[str, str] | None = None,
) -> None:
    """Add a new adapter, and freeze the rest of the model but for the modules of `options.also_train`.

    The default targets are the language model's linear layers and its stacked experts. `towers` and `unadaptable` are
    as in `choose_targets`. With `literal`, the targets are those of `literal_targets`, which takes `experts`.
    """
    from peft import LoraConfig

    whole = choose_whole_modules(model, options.whole_names, towers=towers)
    reasons = dict(unadaptable or {})
    for path, _ in model.named_modules():
        if is_inside(path, whole):
            reasons[path] = "trains whole under --lora.also_train"
    if literal:
        targets = literal_targets(model, options.target_names, towers=towers, experts=experts)
    else:
        names = options.target_names
        targets = choose_targets(model, names, towers=towers, unadaptable=reasons, spelled_out=bool(whole))
    _require_to_suit_stacks(options, targets)
    config = LoraConfig(
        r=options.rank,
        lora_alpha=options.alpha_or_default,
        lora_dropout=options.dropout,
        use_dora=options.variant == "dora",
        use_rslora=options.variant == "rslora",
        target_modules=targets.modules or None,
        exclude_modules=targets.excluded or None,
        target_parameters=targets.stacks or None,
        task_type="SEQ_CLS" if has_scalar_head(model) else "CAUSAL_LM",
    )
    try:
        inject(model, config)
    except ValueError as error:
        flags = "--lora.targets and --lora.dropout" if options.dropout else "--lora.targets"
        raise InputError(f"peft cannot make the adapter of {flags}: {str(error).splitlines()[0]}") from None
    if whole:
        _add_whole_modules(model, whole)


def _add_whole_modules(model: PreTrainedModel, paths: list[str]) -> None:
    """Let these modules train, and make them a part of the model's new adapter."""
    adapted = [path for path in lora_layers(model) if is_inside(path, paths)]
    if adapted:
        raise InputError(
            f"peft takes --lora.targets to cover {adapted[0]}, which --lora.also_train names too. "
            "Leave it out of one of the two."
        )
    train_whole(model, paths)
    keep_with_adapter(model, [name for name in model.state_dict() if is_inside(name, paths)])
    config = model.peft_config[ADAPTER_NAME]
    config.modules_to_save = paths
    config.ensure_weight_tying = keeps_tables_tied(model)


def _require_to_suit_stacks(options: LoraOptions, targets: Targets) -> None:
    """Refuse what peft's adapter for stacked experts lacks, if any are among the targets."""
    if not targets.stacks:
        return
    stacks = f"stacked experts ({', '.join(targets.stacks[:2])})"
    remedy = "name only other layers, such as the attention's, in --lora.targets"
    require(
        not options.dropout,
        f"--lora.dropout cannot act on {stacks}, because peft's adapter for them has no dropout. "
        f"Pass --lora.dropout 0, or {remedy}.",
    )
    require(
        options.variant != "dora",
        f"--lora.variant dora cannot act on {stacks}, because peft has no DoRA for them. Leave it out, or {remedy}.",
    )


@torch.no_grad()
def reset_magnitudes(model: PreTrainedModel) -> None:
    """Set DoRA's magnitudes to the lengths of the frozen weights' rows, so that a new adapter changes no output.

    peft has measured the weights before they were read from their files or quantised, and in their own type.
    """
    for layer in lora_layers(model).values():
        if is_dora_layer(layer):
            magnitudes = layer.lora_magnitude_vector[ADAPTER_NAME]
            frozen = layer.get_base_layer().weight
            magnitudes.weight.data = magnitudes.get_weight_norm(value_of(frozen).float(), lora_weight=0, scaling=0)
            release(frozen)


def inject(model: PreTrainedModel, config: LoraConfig) -> None:
    """Add the newly initialised layers that a peft config describes, and freeze the rest of the model."""
    from peft import inject_adapter_in_model

    scalar_head = head_modules(model) if has_scalar_head(model) else {}
    for path in scalar_head:  # All of this head trains, so peft must neither adapt nor freeze it.
        model.set_submodule(path, nn.Identity())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft corrects that setting by itself.
        warnings.filterwarnings("ignore", message="Model has `tie_word_embeddings")  # `merge_lora` unties them.
        warnings.filterwarnings("ignore", message="target_modules=.* were set")  # They may name only stacked experts.
        inject_adapter_in_model(config, model)
    for path, module in scalar_head.items():
        model.set_submodule(path, module)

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
