"""Images in the prompts of the runners that use the paged cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.batching.forest import Ints
from treadle.engine.hardware import upload
from treadle.inference.sampling.active_request import ActiveRequest
from treadle.inference.sampling.rows import Span
from treadle.model.images.vision import Vision
from treadle.model.preparing.image_probe import vision_of

_KEPT_IMAGES = 4  # The features of so many images wait for the next pass, whose prompts may have them too.


@dataclass(frozen=True)
class ImageInputs:
    """What a prefill with images needs beside its tokens. The default is that of a prefill without any."""

    keywords: dict[str, Any] | None = None  # for the language model, in place of the token ids
    lookahead: Ints | None = None  # for each token, how many later tokens it sees


class PromptImages:
    """Runs the vision tower for prompts that have images. Until one has, it touches neither tower nor processor."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._features: dict[int, list[Tensor]] = {}  # by the image's key, oldest first
        self._shifts = WeakKeyDictionary[ActiveRequest, int]()

    def forget_features(self) -> None:
        self._features.clear()

    def prefill_inputs(self, spans: Sequence[Span]) -> ImageInputs:
        if not any(span.row.request.has_images for span in spans):
            return ImageInputs()
        tokens = np.concatenate([span.tokens for span in spans])
        keywords = self._vision.inputs(tokens, self._features)
        for key in list(self._features)[:-_KEPT_IMAGES]:
            del self._features[key]
        if self._vision.has_axes:
            parts = [self._positions(span.row.request.all_tokens)[:, span.start : span.stop] for span in spans]
            keywords["position_ids"] = upload(np.concatenate(parts, axis=1)[:, None], self._model.device)
        return ImageInputs(keywords, self._vision.lookahead(tokens))

    def position_shift(self, request: ActiveRequest) -> int:
        """Return how far the position ids of a reply are from a plain count of the tokens.

        Where a position has several axes, as in Qwen's models, an image takes fewer positions than it has tokens.
        Text has the same position on every axis, so a reply needs nothing but this shift.
        """
        if not (request.has_images and self._vision.has_axes):
            return 0
        if request not in self._shifts:
            positions = self._positions([*request.prompt, 0])
            self._shifts[request] = int(positions[0, -1]) - len(request.prompt)
        return self._shifts[request]

    @cached_property
    def _vision(self) -> Vision:
        vision = vision_of(self._model, self._tokenizer)
        assert vision is not None
        return vision

    def _positions(self, tokens: list[int]) -> Ints:
        return self._vision.positions(np.array(tokens), np.arange(len(tokens)))
