"""Loads the base model and its adapters, and knows each by its name."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from transformers import PreTrainedTokenizerBase

from treadle.checkpoint.restore import find_source
from treadle.commands.loaded_model import LoadedModel
from treadle.commands.serve.adapters import LoadedAdapter, load_adapter
from treadle.commands.serve.images import RequestImages
from treadle.data.formats.chat import Renderer
from treadle.data.images.reader import images_of, set_images
from treadle.data.options import DataOptions
from treadle.engine.options import Device, Precision
from treadle.errors import InputError, require
from treadle.inference.sampling.sampler import Sampler
from treadle.inference.stops import stop_tokens_with
from treadle.inference.text import Decoder
from treadle.rollout.envs.conversation import Conversation
from treadle.rollout.envs.rendering import TurnRenderer

logger = logging.getLogger(__name__)

# A prompt is tokenized in full only up to so many times the context. Up to there, a client learns its exact length.
_COUNTED_CONTEXTS = 2
_COUNTED_TOKENS_WITHOUT_CONTEXT = 1 << 20

_DEFAULT_DATA_OPTIONS = DataOptions()


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """The base model or one adapter. Each has the chat template and the stop tokens with which it was trained."""

    adapter: str  # as in `Request.adapter`
    renderer: TurnRenderer
    decode: Decoder
    stop_tokens: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class ServedModels:
    """All the models of a server, and what they share."""

    base: ServedModel
    base_names: tuple[str, ...]  # The first is the one that is listed.
    adapters: Mapping[str, ServedModel]
    sampler: Sampler
    context: int | None
    images: RequestImages
    takes_images: bool

    def named(self, name: str) -> ServedModel | None:
        """Return the model of this name, or None if there is none. A request that names no model gets the base."""
        if not name or name in self.base_names:
            return self.base
        return self.adapters.get(name)

    def new_conversation(self, model: ServedModel) -> Conversation:
        images = self.images if self.takes_images else None
        return Conversation(model.renderer, model.decode, model.stop_tokens, self.context, images=images)


def load_models(
    model: str | Path,
    adapters: Mapping[str, str | Path] | None = None,
    *,
    device: Device = "auto",
    precision: Precision = "auto",
    data_options: DataOptions = _DEFAULT_DATA_OPTIONS,
    quantize: Literal["int8"] | None = None,
) -> ServedModels:
    """Load all that a server samples from. Whatever it could not serve is refused here, before any request."""
    loaded_adapters = _load_adapters(model, adapters) if adapters else {}
    weights = {name: adapter.weights for name, adapter in loaded_adapters.items()}
    loaded = LoadedModel(model, device, precision, data_options, quantize, adapters=weights)
    context = loaded.source.context
    images = RequestImages(data_options.max_image_pixels)
    takes_images = _read_images_from(images, loaded)
    with loaded.sampler.open_engine(serving=True):
        pass  # This builds the runner, which checks the adapters' layers.

    def served(adapter: str, tokenizer: PreTrainedTokenizerBase, stop_tokens: tuple[int, ...]) -> ServedModel:
        most_tokens = _COUNTED_CONTEXTS * context if context else _COUNTED_TOKENS_WITHOUT_CONTEXT
        renderer = Renderer(tokenizer, data_options.template_kwargs, stop_tokens=stop_tokens, most_tokens=most_tokens)
        return ServedModel(
            adapter=adapter,
            renderer=TurnRenderer(renderer),
            decode=Decoder(tokenizer, stop_tokens),
            stop_tokens=stop_tokens,
        )

    served_adapters = {}
    for name, adapter in loaded_adapters.items():
        set_images(adapter.tokenizer, images_of(loaded.tokenizer))
        if data_options.template is not None:
            adapter.tokenizer.chat_template = loaded.tokenizer.chat_template
        served_adapters[name] = served(name, adapter.tokenizer, stop_tokens_with(adapter.end_tokens, adapter.tokenizer))
    return ServedModels(
        base=served("", loaded.tokenizer, loaded.stop_tokens),
        base_names=_names_of(model),
        adapters=served_adapters,
        sampler=loaded.sampler,
        context=context,
        images=images,
        takes_images=takes_images,
    )


def _names_of(model: str | Path) -> tuple[str, ...]:
    """Return the last part of the base model's path or hub id, and the whole of it."""
    last_part = Path(model).name or Path(model).resolve().name
    return last_part, str(model)


def _load_adapters(model: str | Path, adapters: Mapping[str, str | Path]) -> dict[str, LoadedAdapter]:
    form = "--adapters takes a name and a path for each adapter, as in '{french: runs/french}'"
    require(isinstance(adapters, Mapping), f"{form}, and not {adapters!r}.")
    for name, path in adapters.items():
        is_entry = isinstance(name, str) and name and isinstance(path, str | Path) and path
        require(is_entry, f"{form}, and not {name!r}: {path!r}. Both must be text.")
        require(name not in _names_of(model), f"--adapters has {name}, which is the name of --model. Choose another.")
    base = find_source(model)
    return {name: load_adapter(name, path, base) for name, path in adapters.items()}


def _read_images_from(store: RequestImages, loaded: LoadedModel) -> bool:
    """Give the model this store, and return whether it takes images. With a broken processor, it takes only text."""
    try:
        if loaded.images and loaded.images.processor:
            loaded.images.store = store
            return True
    except InputError as error:
        logger.warning("Requests with images will be refused. %s", error)
        set_images(loaded.tokenizer, None)
    return False
