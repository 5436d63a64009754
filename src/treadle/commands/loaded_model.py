"""Loads a model for sampling, as `treadle generate` and `treadle serve` do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch

from treadle.checkpoint.restore import find_source
from treadle.data.corpus import open_corpus
from treadle.data.formats.chat import Renderer
from treadle.data.images.store import ImageStore
from treadle.data.options import DataOptions
from treadle.engine.allocators import use_expandable_segments
from treadle.engine.hardware import choose_device, choose_dtype
from treadle.engine.options import Device, Precision
from treadle.errors import require
from treadle.inference.sampling.quantizing import load_in_int8
from treadle.inference.sampling.runners.adapters import Adapter
from treadle.inference.sampling.sampler import Sampler
from treadle.inference.stops import stop_tokens
from treadle.inference.text import Decoder
from treadle.model.images.processor import give_images
from treadle.model.loading.tokenizer import names_a_tokenizer, take_template
from treadle.model.preparing.merged import load_merged

_DEFAULT_DATA_OPTIONS = DataOptions()


class LoadedModel:
    """A model on its device, with any adapter merged, and all that sampling from it needs.

    `data_options` may give it another chat template, that template's variables, and the settings for its images.
    `adapters` stay beside the model, and a request may choose one by its name.
    """

    def __init__(
        self,
        model: str | Path,
        device: Device,
        precision: Precision,
        data_options: DataOptions = _DEFAULT_DATA_OPTIONS,
        quantize: Literal["int8"] | None = None,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        require(
            isinstance(model, str | Path),
            f"The model is a {type(model).__name__}, and not a hub id or a folder. Pass the folder of its run, or "
            "one that `save_pretrained` has written.",
        )
        self.source = find_source(model)
        self.device = choose_device(device)
        self.source.require_decoder(f"--model {model}")
        require(not self.source.scalar, f"--model {model} is a reward model, which predicts no tokens.")
        self.tokenizer = self.source.tokenizer()
        self.dtype = choose_dtype(precision, self.device)
        self.quantize = quantize
        if quantize is not None:
            _check_quantize(quantize, self.device, precision)

        store = ImageStore(data_options.max_image_pixels, data_options.fetch_images)
        self.images = give_images(
            self.tokenizer, self.source.config, self.source.processor, store, data_options.image_kwargs
        )
        if self.images and not self.source.towers:
            self.source = find_source(model, revision=self.source.revision, towers=True)
        require(
            self.images or not data_options.image_kwargs,
            f"--model {model} takes no images, so --data.image_kwargs would have no effect.",
        )
        if data_options.template is not None:
            self._use_template(data_options.template)
        Renderer(self.tokenizer, data_options.template_kwargs).check_variables("--template_kwargs")

        loaded = load_in_int8(self.source) if quantize else load_merged(self.source, self.dtype)
        self.stop_tokens = stop_tokens(loaded, self.tokenizer)
        self.decode = Decoder(self.tokenizer, self.stop_tokens)
        use_expandable_segments(self.device)
        self.sampler = Sampler(loaded.to(self.device), self.tokenizer, is_frozen=True, adapters=adapters)

    def _use_template(self, template: str) -> None:
        """Give the tokenizer the chat template of `--data.template`, which is read and checked as in training."""
        if not names_a_tokenizer(template):
            corpus = open_corpus("prompt", DataOptions(template=template), self.tokenizer, context=None, seed=0)
            self.tokenizer.chat_template = corpus.config.renderer.saved_template(scorer=False)
            return
        token_count = len(self.tokenizer)
        take_template(self.tokenizer, template)
        require(
            len(self.tokenizer) == token_count,
            f"--data.template {template} writes special tokens that the model does not have. Train the model with "
            "that template first.",
        )


def _check_quantize(quantize: str, device: torch.device, precision: Precision) -> None:
    require(quantize == "int8", f"--quantize must be int8 for generating text, not {quantize!r}.")
    require(
        device.type == "cpu",
        f"--quantize int8 generates only on a CPU, and the device is {device}. Pass --device cpu, or leave it out.",
    )
    require(
        precision in ("auto", "float32"),
        f"--quantize int8 multiplies in float32, so --precision {precision} would have no effect. Pass only one.",
    )
