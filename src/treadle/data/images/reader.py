"""Runs a model's own processor on a run's images, to get their tokens and the inputs of the vision tower."""

import json
import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from treadle.data.images.decoding import thumbnail
from treadle.data.images.keys import MARK, MAX_TOKENS_PER_IMAGE, keys_in, with_image_ids
from treadle.data.images.store import ImageStore
from treadle.data.readers.rows import BadRow

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

_IMAGE_SETTINGS = "preprocessor_config.json"
_PROCESSOR_SETTINGS = "processor_config.json"  # this may hold a copy of the image settings
PROCESSOR_FILES = (_PROCESSOR_SETTINGS, _IMAGE_SETTINGS, "video_preprocessor_config.json")

_PREFETCHED_IMAGES = 8
_TOKENIZER_ATTRIBUTE = "treadle_images"

ModelInputs = dict[str, Any]  # what the processor returns, such as `input_ids` and `pixel_values`


@dataclass(frozen=True)
class ImageLayout:
    """What the processor makes of any image of one size."""

    text: str  # this takes the place of the chat template's placeholder
    token_count: int  # how many of that text's tokens hold the image
    inputs: ModelInputs  # all but the pixels, such as the shape of the grid of patches


class ImageReader:
    """Turns the images in its `store` into tokens and into the vision tower's inputs."""

    def __init__(
        self, load: Callable[[], "ProcessorMixin"], files: list[Path], store: ImageStore, changes: Mapping[str, Any]
    ) -> None:
        """Take a function that loads the processor, the files of its settings, and the user's changes to those."""
        self.store = store
        self._load = load
        self._files = files
        self._changes = changes
        self.layout = lru_cache(maxsize=4096)(self._compute_layout)
        self.thumbnail = lru_cache(maxsize=1024)(self._make_thumbnail)
        # These are the images that are needed next, by key. The first few are being prepared.
        self._expected: OrderedDict[int, Future[ModelInputs] | None] = OrderedDict()
        self._pool = ThreadPoolExecutor(max_workers=2, thread_name_prefix="images")

    @cached_property
    def processor(self) -> "ProcessorMixin":
        """Return the model's processor, which is loaded on first use, so that a run on text alone never needs it."""
        return self._load()

    @property
    def cache_key_parts(self) -> list[object]:
        """Return what decides the tokens of an image, for the token cache's key."""
        file_texts = [file.read_text(encoding="utf-8") for file in self._files]
        return [file_texts, self._changes]

    @property
    def settings(self) -> str:
        """Return the image processor's settings as a text, which is the same for processors that prepare alike."""
        settings = self.processor.image_processor.to_dict()
        kept = {name: value for name, value in settings.items() if not name.endswith(("_type", "_class"))}
        return json.dumps(kept, sort_keys=True, default=str)

    @property
    def placeholder(self) -> str:
        """Return the text that the chat template writes for an image."""
        return str(self.processor.image_token)

    @cached_property
    def token(self) -> int:
        """Return the id that the stock model expects at each position that a part of an image takes."""
        return int(getattr(self.processor.tokenizer, "image_token_id", None) or self.processor.image_token_id)

    def process(self, pictures: list[Image.Image]) -> ModelInputs:
        """Return the stock model's inputs for a text that consists of just these images."""
        inputs = self.processor(
            text=[self.placeholder * len(pictures)],
            images=[pictures],
            add_special_tokens=False,
            return_text_replacement_offsets=True,
            return_tensors="pt",
        )
        return dict(inputs)

    def expand_marks(self, text: str) -> str:
        """Return the text with each image's mark replaced by the text that the processor writes for that image."""
        return MARK.sub(lambda mark: self._layout_of(int(mark[1], 16)).text, text)

    def token_counts(self, text: str) -> list[list[int]]:
        """Return the key and the number of tokens of each image whose mark is in the text."""
        image_token = self.processor.tokenizer.convert_ids_to_tokens(self.token)
        if self.placeholder in text or image_token in text:
            raise BadRow(f"the text has {self.placeholder} where there is no image")
        return [[key, self._layout_of(key).token_count] for key in keys_in(text)]

    def ids(self, text: str, tokenize: Callable[[str], list[int]]) -> list[int]:
        """Return the token ids of a text, in which the tokens of any images have their negative ids."""
        if not MARK.search(text):
            return tokenize(text)
        tokens = np.array(tokenize(self.expand_marks(text)))
        return with_image_ids(tokens, placeholder=self.token, images=self.token_counts(text)).tolist()

    def expect(self, keys: Iterable[int]) -> None:
        """Announce the images that `inputs` is asked for next, in order, so that threads prepare them in advance."""
        self._expected = OrderedDict.fromkeys(keys)
        self._prefetch()

    def inputs(self, key: int) -> ModelInputs:
        """Return the stock model's inputs for this one image."""
        prefetched = self._expected.pop(key, None)
        self._prefetch()
        if prefetched is None:
            return self._compute_inputs(key)
        return prefetched.result()

    def save(self, folder: Path) -> None:
        """Write the processor's settings into a model's folder, as they were in training."""
        for file in self._files:
            shutil.copyfile(file, folder / file.name)
        if not self._changes:
            return
        image_settings = json.loads(self.processor.image_processor.to_json_string())
        (folder / _IMAGE_SETTINGS).write_text(json.dumps(image_settings, indent=2))
        processor_file = folder / _PROCESSOR_SETTINGS
        if processor_file.exists():
            processor_settings = json.loads(processor_file.read_text())
            if "image_processor" in processor_settings:
                processor_settings["image_processor"] = image_settings
                processor_file.write_text(json.dumps(processor_settings, indent=2))

    def _layout_of(self, key: int) -> ImageLayout:
        return self.layout(self.store.size_of(key))

    def _compute_layout(self, size: tuple[int, int]) -> ImageLayout:
        """Find what the processor makes of an image of this width and height, by giving it a grey one."""
        width, height = size
        try:
            inputs = self.process([Image.new("RGB", size, "grey")])
        except ValueError as error:
            raise BadRow(f"the model's processor refuses an image of {width} by {height} pixels: {error}") from None
        replacements = inputs.pop("text_replacement_offsets")  # for each text, and in it for each image
        token_count = int((inputs["input_ids"] == self.token).sum())
        if token_count > MAX_TOKENS_PER_IMAGE:
            raise BadRow(f"an image takes {token_count:,} tokens", "Lower that with --data.image_kwargs.")
        without_pixels = {name: value for name, value in inputs.items() if not name.startswith("pixel")}
        return ImageLayout(text=replacements[0][0]["replacement"], token_count=token_count, inputs=without_pixels)

    def _make_thumbnail(self, key: int) -> str:
        return thumbnail(self.store.picture(key))

    def _prefetch(self) -> None:
        for key in list(islice(self._expected, _PREFETCHED_IMAGES)):
            if self._expected[key] is None:
                self._expected[key] = self._pool.submit(self._compute_inputs, key)

    def _compute_inputs(self, key: int) -> ModelInputs:
        return self.process([self.store.picture(key)])


def images_of(tokenizer: "PreTrainedTokenizerBase | None") -> ImageReader | None:
    """Return the tokenizer's image reader, or None if its model takes no images.

    The reader goes with the tokenizer as the chat template does, since both decide how a conversation becomes ids.
    """
    if tokenizer is None:
        return None
    return vars(tokenizer).get(_TOKENIZER_ATTRIBUTE)


def set_images(tokenizer: "PreTrainedTokenizerBase", images: ImageReader | None) -> None:
    """Give the tokenizer the image reader that `images_of` returns."""
    vars(tokenizer)[_TOKENIZER_ATTRIBUTE] = images
