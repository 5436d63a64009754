"""Sampling in plain PyTorch, on any device: from the paged cache, or with the stock `generate` where that is wrong."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from treadle import fallbacks
from treadle.engine.hardware import total_memory
from treadle.inference.native import fallback, paged, probe
from treadle.inference.native.images import PromptImages
from treadle.inference.native.linear import few_row_forwards
from treadle.inference.native.retained import Retained
from treadle.inference.native.sequences import Decoding, TokenWriter, has_images
from treadle.model.backbone import Model
from treadle.model.forward.compiled_blocks import uncompiled_blocks
from treadle.model.forward.speed import fused_forwards, overridden
from treadle.model.images.probe import vision_of
from treadle.model.probing.survey import survey

PATH = "paged sampling"
_LEAST_PAGE_BYTES = 128  # a model with no attention keeps no keys, but its pages are still listed


class PortableGeneration:
    """A `Generation` on the model itself. Between calls it holds no memory but what is `retained`."""

    copied_bytes = cache_bytes = 0

    def __init__(self, model: Model, tokenizer: Any = None) -> None:
        self._model, self._tokenizer = model, tokenizer
        self.retained: Retained | None = None
        self._sizes: dict[tuple[torch.dtype, bool], tuple[int, int]] = {}
        reason = probe.fallback_reason(model, model.device)
        self.paged = reason is None
        self._fused = fused_forwards(model, model.device) if self.paged else {}
        self._stock_cache = self.paged or not probe.stock_cache_is_wrong(model)
        if not self._stock_cache:
            fallbacks.fell_back(
                "The model's own cache", "it fails its check, so each token runs the whole sample again"
            )
        if reason:
            fallbacks.fell_back(PATH, f"{model.config.model_type} samples with the slower `generate`, since {reason}")

    @property
    def page_bytes(self) -> int:
        return max(self._bytes()[0], _LEAST_PAGE_BYTES)

    @property
    def most_rows(self) -> int:
        """Recurrent states may take a tenth of the memory. A step holds them twice."""
        fitting = total_memory(self._model.device) // max(20 * self._bytes()[1], 1)
        return min(64 if self._model.device.type == "cpu" else 256, max(fitting, 1))

    def _bytes(self) -> tuple[int, int]:
        """Of a token's keys and values, and of a sample's recurrent states."""
        model = self._model
        precision = (model.dtype, torch.is_autocast_enabled(model.device.type))
        if not self.paged:
            return fallback.page_bytes(model), 0
        if precision not in self._sizes:
            with self._sampling_mode():
                found = survey(model)
            self._sizes[precision] = found.token_bytes, found.state_bytes
        return self._sizes[precision]

    def generate(
        self,
        decodings: Sequence[Decoding],
        writer: TokenWriter,
        most_pages: int,
        max_running: int,
        more: Callable[[], Sequence[Decoding]] | None = None,
        version: Callable[[], object] = object,
    ) -> None:
        vision = vision_of(self._model, self._tokenizer) if more or has_images(decodings) else None
        with self._sampling_mode():
            if self.paged and (vision is None or vision.packs):
                images = PromptImages(vision, decodings) if vision else None
                paged.generate(self._model, decodings, writer, most_pages, max_running, more, self.retained, images)
                fallbacks.ran(PATH)
            else:  # nothing can join a batch that has begun
                fallback.generate(self._model, decodings, writer, most_pages, max_running, self._stock_cache, vision)

    @contextmanager
    def _sampling_mode(self) -> Iterator[None]:
        """No dropout and no gradients, and afterwards each module's own mode again."""
        model = self._model
        training = [module for module in model.modules() if module.training]
        # Inference mode is a little faster. But autocast casts the weights anew at every step in it, and in the
        # fallback a model may keep a tensor that it made there, which training cannot use.
        inference = self.paged and not torch.is_autocast_enabled(model.device.type)
        torch.clear_autocast_cache()  # the caller's autocast block may be older than the last update
        model.eval()
        try:
            no_gradients = torch.inference_mode() if inference else torch.no_grad()
            with no_gradients, uncompiled_blocks(), overridden(self._fused | few_row_forwards(model)):
                yield
        finally:
            torch.clear_autocast_cache()
            for module in training:
                module.training = True
