"""Sampling from the live training model, in the trainer's own process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, Protocol

import torch

from treadle import fallbacks
from treadle.data.images.reader import images_of
from treadle.engine.hardware import out_of_memory
from treadle.errors import first_line, require
from treadle.inference.native import cache, cuda
from treadle.inference.native.portable import PortableGeneration
from treadle.inference.native.retained import Retained
from treadle.inference.native.sequences import Decoding, TokenWriter, has_images
from treadle.inference.sampler import Completion, Request, Sampling
from treadle.inference.text import Decoder
from treadle.model.backbone import Model
from treadle.model.shape import shape_of


class Generation(Protocol):
    """A way to decode: the portable one, or CUDA's."""

    @property
    def most_rows(self) -> int:
        """In a batch, by default."""

    @property
    def page_bytes(self) -> int:
        """What one token takes in the cache."""

    @property
    def copied_bytes(self) -> int:
        """What its copies of the weights take during a call."""

    @property
    def cache_bytes(self) -> int:
        """What it still holds of the last call's cache."""

    def generate(
        self,
        decodings: Sequence[Decoding],
        writer: TokenWriter,
        most_pages: int,
        max_running: int,
        more: Callable[[], Sequence[Decoding]] | None = None,
        version: Callable[[], object] = object,
    ) -> None:
        """Finish every decoding. `more` and `version` are as in `NativeSampler.serve`."""


class NativeSampler:
    """A `Sampler` that reads the model's weights as they are at each call. `compile` matters only on CUDA."""

    def __init__(
        self,
        model: Model,
        tokenizer: Any,
        *,
        cache_bytes: int | None = None,
        max_running: int | None = None,
        compile: bool = True,
        check_stop: Callable[[], None] = lambda: None,
        held_bytes: Callable[[], int] | None = None,
    ) -> None:
        """`held_bytes` gives the memory that the cache must leave free. By default that is for training this model."""
        self._held_bytes = held_bytes or (lambda: cache.training_bytes(model.parameters()))
        require(max_running is None or max_running >= 1, f"max_running is {max_running}. It must be at least 1.")
        self._model, self._takes_images = model, images_of(tokenizer) is not None
        self._decode = Decoder(tokenizer)
        self._cache_bytes = cache_bytes
        self._max_running = max_running
        self._compile = compile
        self._context = shape_of(model.config).context or 0
        self._check_stop = check_stop
        self._portable = PortableGeneration(model, tokenizer)
        self._chosen: dict[object, Generation] = {}  # the latest alone, by the weights and precision that it is for
        self.fast = self._portable.paged

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, on_token: Callable[[int, int], None] | None = None
    ) -> list[Completion]:
        """One completion for each request, in order. `on_token(request's index, token)` sees tokens as they come."""
        if not requests:
            return []
        decodings = [self._decoding(index, request, sampling) for index, request in enumerate(requests)]
        generation = self._generation(self._takes_images and has_images(decodings), sampling.routing)
        budget = cache.default_budget(self._model.device, self._held_bytes() + generation.copied_bytes)
        pages = self._most_pages(decodings, generation.page_bytes, budget)
        writer = TokenWriter(sampling, self._decode, on_token, self._check_stop)
        generation.generate(decodings, writer, pages, self._max_running or generation.most_rows)
        return [decoding.completion() for decoding in decodings]

    @contextmanager
    def retaining(self) -> Iterator[None]:
        """The weights stay as they are inside the block, so a prompt that continues a sample reuses its cache."""
        self._portable.retained = Retained()
        try:
            yield
        finally:
            self._portable.retained = None

    def serve(
        self,
        more: Callable[[], Sequence[Request]],
        sampling: Sampling,
        on_token: Callable[[int, int], object],
        on_done: Callable[[int, Completion], object],
        version: Callable[[], object] = object,
    ) -> None:
        """Sample what `more` gives, numbered from 0, until it has no more and all have finished.

        It is called between tokens (on CUDA, between bursts; in the fallback, between batches), and may change the
        weights in place. `version` must then give another value than before, as by default it always does.
        """
        numbers = count()
        writer = TokenWriter(sampling, self._decode, on_token, self._check_stop, on_done)

        def decodings() -> list[Decoding]:
            return [self._decoding(next(numbers), request, sampling) for request in more()]

        def joining(page: int, pages: int) -> list[Decoding]:
            if new := decodings():
                _require_room(new, page, pages * page)
            return new

        while first := decodings():
            generation = self._generation(self._takes_images, sampling.routing)
            page, rows = generation.page_bytes, self._max_running or generation.most_rows
            pages = self._most_pages(first, page, max(cache.free_budget(self._model.device), generation.cache_bytes))
            pages = min(pages, rows * self._context) if self._context else pages
            generation.generate(first, writer, pages, rows, partial(joining, page, pages), version)

    def _generation(self, images: bool = False, routing: bool = False) -> Generation:
        """CUDA's where it works. That is found at the first call, since only then has a worker's model any weights."""
        model, kind = self._model, self._model.device.type
        if not (self.fast and kind in cuda.DEVICES):
            return self._portable
        if images or routing:
            fallbacks.fell_back(cuda.PATH, "it takes no images" if images else "it does not record the routing")
            return self._portable
        precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = (model.device, precision, *((id(weight), weight.dtype) for weight in model.parameters()))
        if key not in self._chosen:
            self._chosen.clear()
            try:
                from treadle.inference.native.cuda.generation import CudaGeneration  # it needs Triton

                self._chosen[key] = CudaGeneration(model, compile=self._compile)
            except Exception as error:  # Triton or the model may fail in any way, and plain PyTorch is still right
                if out_of_memory(error):
                    raise
                self._chosen[key] = self._portable
                fallbacks.fell_back(cuda.PATH, first_line(error))
        return self._chosen[key]

    def _decoding(self, index: int, request: Request, sampling: Sampling) -> Decoding:
        prompt = [int(token) for token in request.prompt]
        require(prompt, "A prompt has no tokens, so the model has nothing to continue. Give it some text.")
        context = self._context
        left = context - len(prompt) if context else sampling.max_new_tokens
        require(
            left > 0,
            f"A prompt of {len(prompt)} tokens leaves no room for a reply in the model's context of {context}. "
            "Shorten it.",
        )
        limit = min(left, sampling.max_new_tokens, request.limit or left)
        return Decoding(index, prompt, request.seed, limit, stop_strings=request.stop_strings)

    def _most_pages(self, decodings: Sequence[Decoding], page: int, default: int) -> int:
        """The cache's budget in pages. The `default` one, in bytes, is raised until any one decoding fits."""
        needed = max(decoding.most_cached for decoding in decodings) * page
        budget = max(default, needed) if self._cache_bytes is None else self._cache_bytes
        _require_room(decodings, page, budget)
        return budget // page


def _require_room(decodings: Sequence[Decoding], page: int, budget: int) -> None:
    longest = max(decodings, key=lambda decoding: decoding.most_cached)
    needed = longest.most_cached * page
    require(
        needed <= budget,
        f"A prompt of {len(longest.prompt)} tokens with {longest.limit} new ones needs {needed / 1e9:.3g} GB of "
        f"key-value cache, and the budget is {budget / 1e9:.3g} GB. Raise --rollout.cache_gb, or lower "
        "--rollout.max_new_tokens.",
    )
