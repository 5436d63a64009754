"""Loads a model's own processor for images, and attaches it to the tokenizer."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PROCESSOR_MAPPING, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from treadle.data.images.reader import PROCESSOR_FILES, ImageReader, set_images
from treadle.data.images.store import ImageStore
from treadle.errors import require
from treadle.model.loading.hub import Repository, as_input_error, read_json


def give_images(
    tokenizer: PreTrainedTokenizerBase,
    config: PreTrainedConfig,
    repository: Repository | None,
    store: ImageStore | None = None,
    changes: Mapping[str, Any] | None = None,
) -> ImageReader | None:
    """Let the tokenizer take images, if the model has a vision tower and its repository a processor.

    `changes` are settings of the image processor. The processor itself is loaded when the first image needs it.
    """
    if repository is None or not hasattr(config, "vision_config") or type(config) not in PROCESSOR_MAPPING:
        return None
    files = _processor_files(repository)
    if not files:
        return None
    changes = changes or {}
    images = ImageReader(partial(_load, config, repository, changes), files, store or ImageStore(), changes)
    set_images(tokenizer, images)
    if not tokenizer.chat_template:
        template_file = repository.file("chat_template.json")  # Only processors read this file.
        if template_file:
            tokenizer.chat_template = read_json(template_file).get("chat_template")
    return images


def _processor_files(repository: Repository) -> list[Path]:
    files = [repository.file(name) for name in PROCESSOR_FILES]
    return [file for file in files if file]


def _load(config: PreTrainedConfig, repository: Repository, changes: Mapping[str, Any]) -> ProcessorMixin:
    with as_input_error(f"The image processor of {repository.name} cannot be loaded"):
        processor_class = _without_video(PROCESSOR_MAPPING[type(config)])
        processor = processor_class.from_pretrained(repository.name, revision=repository.commit)
        image_processor = processor.image_processor
        settings = image_processor.to_dict()
        known = {*settings, *image_processor.valid_kwargs.__annotations__}
        for name in changes:
            require(name in known, f"--data.image_kwargs: the model's image processor has no {name!r}.")
        processor.image_processor = type(image_processor).from_dict({**settings, **changes})
    require(
        hasattr(processor, "replace_image_token") and getattr(processor, "image_token", None),
        f"{processor_class.__name__} does not say which tokens it writes for an image. "
        "Upgrade transformers, or use text alone.",
    )
    return processor


def _without_video(stock: type[ProcessorMixin]) -> type[ProcessorMixin]:
    """Return a subclass that loads no video processor, since that would need torchvision."""
    parts = [name for name in stock.get_attributes() if "video" not in name]
    return type(stock.__name__, (stock,), {"get_attributes": classmethod(lambda _: parts)})
