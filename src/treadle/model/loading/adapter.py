"""Reading and writing a LoRA adapter's folder, so that treadle and peft get the same logits from it.

peft itself loads the adapter. Its wrappers are then taken off: a module in `modules_to_save` becomes an ordinary one
that trains, and `trainable_token_indices` become `TokenRows`.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from treadle.errors import require
from treadle.model.backbone import Model
from treadle.model.loading.hub import Repository, refusing
from treadle.model.loading.lora import PEFT_PREFIX, inject, keep_with_adapter
from treadle.model.loading.vocabulary import note_untied, resize, tables_of, vocabulary_size
from treadle.model.token_rows import TokenRows

# The settings of peft's LoraConfig under which an adapter is a fixed change to the weights, and so can be merged.
_SUPPORTED = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "bias", "lora_bias", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    *("init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_STARTS_FROM_BASE = ("pissa", "olora")  # peft takes a part out of the base's weights, the same at each loading


def check_adapter(name: str, settings: dict[str, Any]) -> None:
    """Refuse, from its config alone, an adapter whose logits a merged model could not give."""
    from peft import LoraConfig

    kind, merged = settings.get("peft_type"), "Use a model that it has been merged into."
    require(kind == "LORA", f"--model {name} is a {kind} adapter. Only LoRA is supported. {merged}")
    require(settings.get("task_type") != "SEQ_CLS", f"--model {name} is a reward model's adapter. {merged}")
    require(settings.get("base_model_name_or_path"), f"The adapter {name} does not name its base model.")
    defaults = LoraConfig().to_dict()
    odd = [
        key
        for key, value in settings.items()
        if key in defaults.keys() - _SUPPORTED and value and value != defaults[key]
    ]
    if settings.get("init_lora_weights", True) not in (*_PLAIN_STARTS, *_STARTS_FROM_BASE):
        odd.append(f"init_lora_weights {settings['init_lora_weights']}")
    require(not odd, f"The adapter {name} uses {' and '.join(odd)}, which treadle does not support. {merged}")


def changes_base(settings: dict[str, Any]) -> bool:
    """Whether loading the adapter computes new base weights, which must then be in float32."""
    return settings.get("init_lora_weights") in _STARTS_FROM_BASE


def load_adapter(model: Model, repository: Repository) -> None:
    """Put a trained adapter in the model, ready to train further."""
    from peft import PeftConfig, load_peft_weights, set_peft_model_state_dict

    name, commit = repository.name, repository.commit
    with refusing(f"The adapter {name} cannot be loaded on its base model"), warnings.catch_warnings(action="ignore"):
        config = PeftConfig.from_pretrained(name, revision=commit)
        config.inference_mode = False
        weights = {_own_name(model, key): t for key, t in load_peft_weights(name, "cpu", revision=commit).items()}
        resize(model, _vocabulary_of(model, config, weights))
        inject(model, config)
        for key, weight in model.named_parameters():
            if weight.requires_grad or key in weights:  # or loading would round them to the base's type
                weight.data = weight.data.float()
        loaded = set_peft_model_state_dict(model, weights)
    # After a resize, peft saves a whole module a second time, under a name that it does not load.
    unexpected = [key for key in loaded.unexpected_keys if ".modules_to_save." not in key]
    missing = [key for key in loaded.missing_keys if "lora_" in key]
    require(
        not unexpected, f"The adapter {name} does not fit its base model, which has no {', '.join(unexpected[:3])}."
    )
    require(not missing, f"The adapter {name} lacks {len(missing)} weights, such as {', '.join(missing[:3])}.")
    require(
        not config.lora_bias or all(m.base_layer.bias is not None for m in model.modules() if hasattr(m, "lora_bias")),
        f"The adapter {name} adds a bias (lora_bias) to layers that have none, so it cannot be merged or exported.",
    )
    keep_with_adapter(model, (key for key in weights if "lora_" not in key))
    _unwrap(model, config)
    note_untied(model)
    if model.can_generate() and (file := repository.file("generation_config.json")):
        with refusing(f"{file} cannot be read"):
            model.generation_config = GenerationConfig.from_pretrained(file.parent)


def _own_name(model: Model, key: str) -> str:
    """An adapter for a vision-language model names its layers in the whole, of which only the text model is loaded."""
    key = key.removeprefix(PEFT_PREFIX)
    return key if hasattr(model.base_model, "language_model") else key.replace(".language_model.", ".", 1)


def _vocabulary_of(model: Model, config: Any, weights: dict[str, Tensor]) -> int:
    """The size of the vocabulary that the adapter was trained with."""
    tables = tuple(f"{path}." for path in tables_of(model))
    for key, weight in weights.items():
        if key.startswith(tables) and key.endswith(".weight") and "lora_" not in key:
            return len(weight)
    rows = getattr(config, "trainable_token_indices", None) or []
    ids = [each for some in rows.values() for each in some] if isinstance(rows, dict) else rows
    return max(vocabulary_size(model), max(ids, default=0) + 1)


def _unwrap(model: Model, config: Any) -> None:
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    deltas: dict[Tensor, nn.Parameter] = {}  # a tied head has the embedding's
    for path, module in list(model.named_modules()):
        if isinstance(module, ModulesToSaveWrapper):
            whole = module.modules_to_save["default"]
            if isinstance(whole, nn.Linear):  # peft swaps them in a head that it ties
                whole.out_features, whole.in_features = whole.weight.shape
            model.set_submodule(path, whole)
            keep_with_adapter(model, (f"{path}.{key}" for key in whole.state_dict()))
        elif isinstance(module, TrainableTokensWrapper):
            layer = module.token_adapter
            ids, rows = layer.token_indices["default"], layer.trainable_tokens_delta["default"]
            delta = deltas.setdefault(rows, nn.Parameter(rows.detach() - layer.base_layer.weight[ids].float()))
            model.set_submodule(path, TokenRows(layer.base_layer, ids, delta))
    if getattr(config, "target_modules_to_tie", None):
        # peft ties the head's matrices to the embedding's by their memory alone, which no checkpoint or shard keeps.
        head = model.get_output_embeddings()
        head.kwargs.pop("tied_adapter", None)
        for weight in (*head.lora_A.parameters(), *head.lora_B.parameters()):
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        config.target_modules = {path for path, module in model.named_modules() if hasattr(module, "lora_A")}
        config.ensure_weight_tying, config.target_modules_to_tie = False, None
