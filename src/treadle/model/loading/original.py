"""Saving a trained model in the form in which it came, so that whatever loads or serves the original loads it too."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import Tensor

from treadle.data.images.reader import FILES as PROCESSOR_FILES
from treadle.internals.transformers import PATH_KEY, patterns_never_loaded
from treadle.model.backbone import Model
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.hub import CONFIG, Repository, read_json, refusing
from treadle.model.loading.source import ModelSource
from treadle.model.loading.stacks import deferring_stacks
from treadle.model.loading.streaming import INDEX, save_weights


def save_as_original(model: Model, original: ModelSource | None, folder: Path, dtype: torch.dtype) -> float:
    """Write the weights, the config and any processor's files, and return the relative error of rounding to `dtype`.

    `model` must be a copy, since it is changed.
    """
    repository = Repository(original.name, original.revision) if original else None
    others = {}
    if original and repository and is_part_of(model.config, original) and not has_scalar_head(model):
        model = _put_back(model, original)
        others = _never_loaded(model, repository)
    rounding = save_weights(model, folder, dtype, others)
    model.config.architectures = [type(model).__name__]
    for part in filter(None, (model.config, *(getattr(model.config, name, None) for name in model.config.sub_configs))):
        part.dtype = dtype
    model.config.save_pretrained(folder)

    written = repository.file(CONFIG) if repository else None
    settings = _with_older_names(read_json(folder / CONFIG), read_json(written) if written else {})
    (folder / CONFIG).write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
    if repository and model.config.sub_configs:
        for file in filter(None, map(repository.file, PROCESSOR_FILES)):
            shutil.copyfile(file, folder / file.name)
    return rounding


def is_part_of(config: Any, original: ModelSource) -> bool:
    """Whether transformers has loaded only the text model out of a larger one, such as a vision-language model."""
    return type(config) is not type(original.config) and type(config) is type(original.config.get_text_config())


def _put_back(text_model: Model, original: ModelSource) -> Model:
    """The original's own class, with its text model replaced by the trained one."""
    with refusing(f"The rest of {original.name}, around its text model, cannot be loaded"), deferring_stacks():
        named = getattr(transformers, (original.config.architectures or [""])[0], None)
        loader = named or transformers.AutoModelForImageTextToText
        whole = loader.from_pretrained(original.name, revision=original.revision, dtype="auto", use_kernels=False)
    path = next(path for path, module in whole.named_modules() if module is whole.get_decoder())
    inner = whole.get_submodule(path).get_output_embeddings() is None  # some keep the head inside the text model
    whole.set_submodule(path, text_model.base_model if inner else text_model)
    whole.set_output_embeddings(text_model.get_output_embeddings())
    whole.config.text_config = text_model.config
    whole.config.tie_word_embeddings = text_model.config.tie_word_embeddings
    whole.config.text_config.architectures = None
    return whole


def _never_loaded(model: Model, repository: Repository) -> dict[str, Tensor]:
    """The weights that transformers passes over and servers use, such as a multi-token prediction head."""
    index, weights = repository.file(INDEX), {}
    names = set(read_json(index)["weight_map"].values()) if index else {"model.safetensors"}
    for file in filter(None, map(repository.file, sorted(names))):
        with safe_open(file, "pt") as stored:
            for key in stored.keys():  # noqa: SIM118, it is no dict
                if any(re.search(pattern, key) for pattern in patterns_never_loaded(model)):
                    weights[key] = stored.get_tensor(key)
    return weights


def _with_older_names(saved: dict[str, Any], original: dict[str, Any]) -> dict[str, Any]:
    """A saved config, with the keys that transformers 5 has renamed. Version 4 takes defaults for them, silently."""
    if original.get("model_type") != saved.get("model_type"):
        original = original.get("text_config") or {}
    settings = {key: value for key, value in original.items() if key not in (PATH_KEY, "quantization_config")}
    for key, value in saved.items():
        nested = key.endswith("_config") and isinstance(value, dict)
        settings[key] = _with_older_names(value, {**value, **(original.get(key) or {})}) if nested else value
    if "dtype" in saved:
        settings["torch_dtype"] = saved["dtype"]
    rope = saved.get("rope_parameters") or {}
    if "rope_theta" in rope:  # otherwise each kind of layer has its own, under names that only the original knows
        moved = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        scaling = {key: value for key, value in rope.items() if key not in moved}
        settings = (
            moved | ({"rope_scaling": scaling} if scaling.get("rope_type", "default") != "default" else {}) | settings
        )
    return settings
