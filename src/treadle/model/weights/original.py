"""Gives a trained model the form in which it came, so that whatever loads or serves the original loads it too.

This module alone decides what an export takes from the original's folder: tensors, config values and files.
"""

import re
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from treadle.data.images.reader import PROCESSOR_FILES
from treadle.internals.transformers import patterns_never_loaded
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.hub import CONFIG, Repository, as_input_error, read_json
from treadle.model.loading.source import ModelSource
from treadle.model.loading.stacks import deferring_stacks
from treadle.model.weights.folder import FolderContents, contents_of
from treadle.model.weights.stream import all_in, outline_of, stream_of_tensors
from treadle.model.weights.tensor_files import INDEX, WEIGHTS, shard_names


def contents_like_original(view: PreTrainedModel, original: ModelSource, dtype: torch.dtype) -> FolderContents:
    """Return the weights and config of a trained model, with all that training left out of its `original`.

    `view` is the trained model's `merged_view`, and is changed.
    """
    repository = Repository(original.name, original.revision)
    untouched: dict[str, Tensor] = {}
    if is_text_model_of(view.config, original) and not has_scalar_head(view):
        view = _put_back(view, original)
        untouched = _tensors_never_loaded(view, repository)
    trained = contents_of(view, dtype)
    trained_names = outline_of(trained.weights)
    untouched = {name: tensor for name, tensor in untouched.items() if name not in trained_names}

    config_file = repository.file(CONFIG)
    copied_files: list[Path] = []
    if view.config.sub_configs:
        copied_files = repository.files(PROCESSOR_FILES)
    return replace(
        trained,
        weights=[*trained.weights, *stream_of_tensors(untouched, all_in(dtype))],
        original_config=read_json(config_file) if config_file else {},
        copied_files=copied_files,
    )


def is_text_model_of(config: PreTrainedConfig, original: ModelSource) -> bool:
    """Return whether `config` describes only the text model of a larger one, such as a vision-language model."""
    is_whole = type(config) is type(original.config)
    return not is_whole and type(config) is type(original.config.get_text_config())


def _put_back(text_model: PreTrainedModel, original: ModelSource) -> PreTrainedModel:
    """Return the original model in its own class, with the trained text model in place of its own."""
    with as_input_error(f"The rest of {original.name}, around its text model, cannot be loaded"), deferring_stacks():
        model_class = _class_of(original.config)
        whole = model_class.from_pretrained(original.name, revision=original.revision, dtype="auto", use_kernels=False)
    decoder = whole.get_decoder()
    path = next(path for path, module in whole.named_modules() if module is decoder)
    if decoder.get_output_embeddings() is None:
        whole.set_submodule(path, text_model.base_model)
    else:  # This family keeps the output head inside the text model.
        whole.set_submodule(path, text_model)
    whole.set_output_embeddings(text_model.get_output_embeddings())
    whole.config.text_config = text_model.config
    whole.config.tie_word_embeddings = text_model.config.tie_word_embeddings
    whole.config.text_config.architectures = None
    return whole


def _class_of(config: PreTrainedConfig) -> type[PreTrainedModel]:
    if config.architectures and hasattr(transformers, config.architectures[0]):
        return getattr(transformers, config.architectures[0])
    return transformers.AutoModelForImageTextToText


def _tensors_never_loaded(model: PreTrainedModel, repository: Repository) -> dict[str, Tensor]:
    """Return the stored tensors that transformers skips and servers use, such as a multi-token prediction head."""
    patterns = patterns_never_loaded(model)
    index = repository.file(INDEX)
    file_names = shard_names(index) if index else [WEIGHTS]
    tensors = {}
    for file in repository.files(file_names):
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118, since `stored` is no dict
                if any(re.search(pattern, name) for pattern in patterns):
                    tensors[name] = stored.get_tensor(name)
    return tensors
