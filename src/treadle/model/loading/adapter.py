"""Loads a LoRA adapter from its folder, so that treadle and peft get the same logits from it.

peft itself loads the adapter. Two of its wrappers are then taken off: a module in `modules_to_save` becomes an ordinary
module that trains, and `trainable_token_indices` become `TokenRows`.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from treadle.errors import require
from treadle.internals.bitsandbytes import import_without_hub_kernel
from treadle.model.backbone import tower_weights
from treadle.model.loading.hub import GENERATION_CONFIG, Repository, as_input_error
from treadle.model.loading.lora import ADAPTER_NAME, PEFT_PREFIX, inject, keep_with_adapter, lora_layers
from treadle.model.loading.vocabulary import record_if_untied, resize, tables_of, vocabulary_size
from treadle.model.token_rows import TokenRows

if TYPE_CHECKING:
    from peft import LoraConfig

# Under these settings of peft's LoraConfig, an adapter is a fixed change to the weights, and so can be merged.
_SUPPORTED_SETTINGS = {
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_bias",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "runtime_config",
    "target_modules",
    "target_parameters",
    "task_type",
    "trainable_token_indices",
    "use_dora",
    "use_rslora",
}
# These are values of `init_lora_weights`. With the second kind, peft takes the adapter's starting value out of the base
# model's weights, and does so in the same way each time that it loads the adapter.
_INITS_THAT_KEEP_BASE = (True, False, "gaussian", "eva", "orthogonal")
_INITS_THAT_CHANGE_BASE = ("pissa", "olora")


def check_adapter(name: str, settings: dict[str, Any], *, has_labels: bool = False) -> None:
    """Refuse an adapter whose logits no merged model could give. `settings` are those of its adapter_config.json."""
    remedy = "Use a model that it has been merged into."
    method = settings.get("peft_type")
    require(method == "LORA", f"{name} is a {method} adapter. Only LoRA is supported. {remedy}")
    require(
        has_labels or settings.get("task_type") != "SEQ_CLS",
        f"{name} is a reward model's adapter, or that of a classifier whose labels it does not name. {remedy}",
    )
    require(settings.get("base_model_name_or_path"), f"The adapter {name} does not name its base model.")
    unsupported = _unsupported_settings(settings)
    require(
        not unsupported,
        f"The adapter {name} uses {' and '.join(unsupported)}, which treadle does not support. {remedy}",
    )


def _unsupported_settings(settings: dict[str, Any]) -> list[str]:
    from peft import LoraConfig

    defaults = LoraConfig().to_dict()
    unsupported = []
    for key, value in settings.items():
        is_in_use = key in defaults and value and value != defaults[key]
        if is_in_use and key not in _SUPPORTED_SETTINGS:
            unsupported.append(key)
    init = settings.get("init_lora_weights", True)
    if init not in _INITS_THAT_KEEP_BASE and init not in _INITS_THAT_CHANGE_BASE:
        unsupported.append(f"init_lora_weights {init}")
    return unsupported


def changes_base(settings: dict[str, Any]) -> bool:
    """Return whether loading the adapter computes new base weights, for which the base must be in float32."""
    return settings.get("init_lora_weights") in _INITS_THAT_CHANGE_BASE


def load_adapter(model: PreTrainedModel, repository: Repository) -> None:
    """Put a trained adapter into its base model, ready to be trained further."""
    from peft import PeftConfig, load_peft_weights, set_peft_model_state_dict

    import_without_hub_kernel()
    name = repository.name
    with (
        as_input_error(f"The adapter {name} cannot be loaded on its base model"),
        warnings.catch_warnings(action="ignore"),
    ):
        config = PeftConfig.from_pretrained(name, revision=repository.commit)
        config.inference_mode = False
        stored = load_peft_weights(name, device="cpu", revision=repository.commit)
        stored = {key.removeprefix(PEFT_PREFIX): weight for key, weight in stored.items()}
        rename = _renaming(model, stored)
        weights = {rename(key): weight for key, weight in stored.items()}
        if rename is _in_whole_model:
            _aim_at_text_model(config, model)
        resize(model, _trained_vocabulary_size(model, config, weights))
        inject(model, config)
        for key, weight in model.named_parameters():
            if weight.requires_grad or key in weights:
                weight.data = weight.data.float()  # Loading would otherwise round the values to the base's type.
        result = set_peft_model_state_dict(model, weights)
    _require_fit(name, missing=result.missing_keys, unexpected=result.unexpected_keys)
    if config.lora_bias:
        require(
            all(layer.base_layer.bias is not None for layer in lora_layers(model).values()),
            f"The adapter {name} adds a bias (lora_bias) to layers that have none, so it cannot be merged or exported.",
        )

    keep_with_adapter(model, [key for key in weights if "lora_" not in key])
    _unwrap_saved_modules(model)
    _unwrap_token_rows(model)
    if getattr(config, "target_modules_to_tie", None):
        _untie_head_adapter(model, config)
    record_if_untied(model)
    if model.can_generate():
        _load_generation_config(model, repository)


def _renaming(model: PreTrainedModel, stored_names: Collection[str]) -> Callable[[str], str]:
    """Return what gives a stored tensor's name in the model.

    Either of the model and the one that the adapter was trained on may be only the text model of a multimodal base.
    """
    if not hasattr(model.base_model, "language_model"):
        return _in_text_model
    if any(name.startswith("model.layers.") for name in stored_names):
        return _in_whole_model
    return lambda name: name


def _in_text_model(name: str) -> str:
    return name.replace(".language_model.", ".", 1)


def _in_whole_model(name: str) -> str:
    return re.sub(r"^model\.", "model.language_model.", name)


def _aim_at_text_model(config: LoraConfig, model: PreTrainedModel) -> None:
    """Make the config of an adapter that was trained on the text model name the same layers of the whole model."""
    if not isinstance(config.target_modules, str):
        config.target_modules = {_in_whole_model(path) for path in config.target_modules or ()}
    if not isinstance(config.exclude_modules, str):
        towers = tower_weights(model)
        excluded = {_in_whole_model(path) for path in config.exclude_modules or ()}
        excluded.update(
            path for path, module in model.named_modules() if towers & set(module.parameters(recurse=False))
        )
        config.exclude_modules = excluded
    if config.modules_to_save:
        config.modules_to_save = [_in_whole_model(path) for path in config.modules_to_save]
    if isinstance(config.trainable_token_indices, dict):
        indices = config.trainable_token_indices
        config.trainable_token_indices = {_in_whole_model(path): ids for path, ids in indices.items()}


def _trained_vocabulary_size(model: PreTrainedModel, config: LoraConfig, weights: dict[str, Tensor]) -> int:
    """Return the size of the vocabulary that the adapter was trained with, which may exceed its base model's."""
    table_prefixes = tuple(f"{path}." for path in tables_of(model))
    for name, weight in weights.items():
        if name.startswith(table_prefixes) and name.endswith(".weight") and "lora_" not in name:
            return len(weight)
    token_ids = getattr(config, "trainable_token_indices", None) or []
    if isinstance(token_ids, dict):
        token_ids = list(chain.from_iterable(token_ids.values()))
    return max(vocabulary_size(model), max(token_ids, default=0) + 1)


def _require_fit(name: str, *, missing: list[str], unexpected: list[str]) -> None:
    # After a resize, peft saves a whole module a second time, under a name that it does not load.
    unexpected = [key for key in unexpected if ".modules_to_save." not in key]
    require(
        not unexpected, f"The adapter {name} does not fit its base model, which has no {', '.join(unexpected[:3])}."
    )
    missing = [key for key in missing if "lora_" in key]
    require(not missing, f"The adapter {name} lacks {len(missing)} weights, such as {', '.join(missing[:3])}.")


def _unwrap_saved_modules(model: PreTrainedModel) -> None:
    from peft.utils.other import ModulesToSaveWrapper

    for path, wrapper in list(model.named_modules()):
        if not isinstance(wrapper, ModulesToSaveWrapper):
            continue
        module = wrapper.modules_to_save[ADAPTER_NAME]
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape  # peft swaps these in a head that it ties.
        model.set_submodule(path, module)
        keep_with_adapter(model, [f"{path}.{key}" for key in module.state_dict()])


def _unwrap_token_rows(model: PreTrainedModel) -> None:
    from peft.utils.other import TrainableTokensWrapper

    deltas: dict[Tensor, nn.Parameter] = {}
    for path, wrapper in list(model.named_modules()):
        if not isinstance(wrapper, TrainableTokensWrapper):
            continue
        table = wrapper.token_adapter.base_layer
        token_ids = wrapper.token_adapter.token_indices[ADAPTER_NAME]
        rows = wrapper.token_adapter.trainable_tokens_delta[ADAPTER_NAME]  # These are whole rows, despite the name.
        if rows not in deltas:  # A tied head has the embedding's rows, and so shares its delta.
            deltas[rows] = nn.Parameter(rows.detach() - table.weight[token_ids].float())
        model.set_submodule(path, TokenRows(table, token_ids, deltas[rows]))


def _untie_head_adapter(model: PreTrainedModel, config: LoraConfig) -> None:
    """Give the output head LoRA matrices of its own.

    peft ties them to the embedding's only by sharing their memory, which no checkpoint or shard would keep.
    """
    head = model.get_output_embeddings()
    head.kwargs.pop("tied_adapter", None)
    for weight in (*head.lora_A.parameters(), *head.lora_B.parameters()):
        weight.data = weight.data.clone(memory_format=torch.contiguous_format)
    config.target_modules = set(lora_layers(model))
    config.ensure_weight_tying = False
    config.target_modules_to_tie = None


def _load_generation_config(model: PreTrainedModel, repository: Repository) -> None:
    file = repository.file(GENERATION_CONFIG)
    if file:
        with as_input_error(f"{file} cannot be read"):
            model.generation_config = GenerationConfig.from_pretrained(file.parent)
