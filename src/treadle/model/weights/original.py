"""An export is the folder of the model that training started from, with the trained tensors in place of the old ones.

So whatever loads, serves or converts the original does the same with the export. This module puts the folder together:

    original_tensors.py     its tensors, with their names and types
    original_settings.py    config.json and generation_config.json
    original_tokenizer.py   the tokenizer's files
    original_files.py       which of its other files stay
"""

from dataclasses import replace

import torch
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from treadle import notices
from treadle.model.loading.copies import has_scalar_head
from treadle.model.loading.hub import CONFIG, GENERATION_CONFIG, Repository, read_json
from treadle.model.loading.source import ModelSource
from treadle.model.weights.folder import FolderContents, contents_of
from treadle.model.weights.original_files import kept_files, without_embedding_files
from treadle.model.weights.original_settings import config_file, generation_config_file
from treadle.model.weights.original_tensors import stream_like_original
from treadle.model.weights.original_tokenizer import with_tokenizer
from treadle.model.weights.rounding import Cast
from treadle.model.weights.stored_tensors import StoredWeights, stored_weights
from treadle.model.weights.stream import TensorStream, outline_of
from treadle.model.weights.tensor_files import Shards


def contents_like_original(
    view: PreTrainedModel,
    original: ModelSource,
    dtype: torch.dtype | None,
    *,
    tokenizer: PreTrainedTokenizerBase,
    generation_config: GenerationConfig | None,
    cast: Cast,
) -> FolderContents:
    """Return the folder of `original` with a trained model in it. With no `dtype`, each tensor keeps its stored type.

    `view` is the trained model's `merged_view`, and may be changed.
    """
    repository = Repository(original.name, original.revision)
    stored = stored_weights(repository, original.config)
    original_files = kept_files(repository, stored.tensors if stored else {})
    files = with_tokenizer(original_files, original, tokenizer)
    files.pop(GENERATION_CONFIG, None)
    if generation_config is not None and GENERATION_CONFIG in original_files:
        files[GENERATION_CONFIG] = generation_config_file(original_files[GENERATION_CONFIG], generation_config)
        generation_config = None

    has_new_head = has_scalar_head(view) and not original.scalar
    if stored is None:
        notices.warn(
            "original model",
            f"The weights of the starting model, {original.name}, are gone. The export has the trained language model, "
            "but no other tensors that came with it, such as a vision tower. To keep those, put the weights back.",
        )
    if has_new_head:
        files = without_embedding_files(files)
    # A bare encoder's tensors have other names than a classifier's, since they lack the prefix of its body.
    if stored is None or (has_new_head and (original.encoder or is_text_model_of(view.config, original))):
        # The folder holds the trained model alone, under its own class and config.
        alone = contents_of(view, dtype or original.config.dtype or torch.float32, cast=cast)
        original_config = read_json(original_files[CONFIG])
        return replace(alone, files=files, original_config=original_config, generation_config=generation_config)

    weights = stream_like_original(view, stored, dtype, cast=cast, keep_untrained=not has_new_head)
    architecture = type(view).__name__ if has_new_head else None
    files[CONFIG] = config_file(
        original_files[CONFIG], original.config, view.config, dtype=dtype, architecture=architecture
    )
    shards = _shards_like(stored, weights)
    return FolderContents(weights=weights, shards=shards, files=files, generation_config=generation_config)


def is_text_model_of(config: PreTrainedConfig, original: ModelSource) -> bool:
    """Return whether `config` describes only the text model of a larger one, such as a vision-language model."""
    is_whole = type(config) is type(original.config)
    return not is_whole and type(config) is type(original.config.get_text_config())


def _shards_like(stored: StoredWeights, weights: TensorStream) -> Shards | None:
    """Put each tensor in the file that had it, and any new one in the last. Return None for PyTorch's own format."""
    last_file = max(tensor.file_name for tensor in stored.tensors.values())
    if not last_file.endswith(".safetensors"):
        return None
    outline = outline_of(weights)
    file_of_tensor = dict.fromkeys(outline, last_file)
    for name in outline.keys() & stored.tensors.keys():
        file_of_tensor[name] = stored.tensors[name].file_name
    shapes = {name: tensor.shape for name, tensor in outline.items()}
    stored_shapes = {name: tensor.outline.shape for name, tensor in stored.tensors.items()}
    # The index may count the parameters.
    index_metadata = stored.index_metadata if shapes == stored_shapes else {}
    return Shards(file_of_tensor, index_metadata)
