"""Sampling from a model in this process: it opens engines for the model, and samples whole batches with them."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.data.images.keys import images_in
from treadle.data.images.reader import images_of
from treadle.engine.hardware import total_memory
from treadle.errors import InputError, require
from treadle.inference.grammar import Grammars
from treadle.inference.requests import Completion, Request, Sampling
from treadle.inference.sampling import budget
from treadle.inference.sampling.budget import CacheBudget
from treadle.inference.sampling.engine import SamplingEngine
from treadle.inference.sampling.fair_engine import FairEngine
from treadle.inference.sampling.runner_choice import RunnerChoice
from treadle.inference.sampling.runners.adapters import Adapter
from treadle.inference.sampling.runners.runner import Runner
from treadle.inference.text import Decoder
from treadle.model.memory import formula
from treadle.model.shape import shape_of


class Sampler:
    """Samples from the model's weights as they are at each call, which may be those of a model in training.

    `cache_bytes` is the most that keys and values may take. By default it follows from `held_bytes`, which returns the
    memory that the cache must leave free: that for training this model, unless it is given. `max_running` is the most
    requests in a batch, and `compile` matters only on CUDA. `sample` calls `check_stop` before each step.
    `is_frozen` promises that the weights never change, so that the sampler need not copy any anew for each call.
    A request may choose one of the `adapters` by its name. `cache_tokens` sizes the cache in tokens instead of bytes.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        cache_bytes: int | None = None,
        cache_tokens: int | None = None,
        max_running: int | None = None,
        compile: bool = True,
        check_stop: Callable[[], None] = lambda: None,
        held_bytes: Callable[[], int] | None = None,
        is_frozen: bool = False,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        require(max_running is None or max_running >= 1, f"max_running is {max_running}. It must be at least 1.")
        self._model = model
        self._tokenizer = tokenizer
        self._cache_bytes = cache_bytes
        self._cache_tokens = cache_tokens
        self._max_running = max_running
        self._check_stop = check_stop
        self._held_bytes = held_bytes or (lambda: formula.training_bytes(model.parameters()))
        self._context = shape_of(model.config).context
        self._vocabulary_size = shape_of(model.config).vocabulary
        self._decoder = Decoder(tokenizer)
        self._grammars: dict[tuple[int, ...], Grammars] = {}  # by their stop tokens
        self._choice = RunnerChoice(model, tokenizer, compile=compile, is_frozen=is_frozen, adapters=adapters or {})
        self._abandoned: Callable[[], Iterable[int]] | None = None
        self._keeps_cache = False
        self._retained: SamplingEngine | None = None

    @property
    def is_paged(self) -> bool:
        """Return whether the model has passed the check for the paged cache."""
        return self._choice.is_paged

    @property
    def page_bytes(self) -> int:
        """Return what one token takes in the cache, in the present autocast state."""
        return self._choice.runner().limits.page_bytes

    def grammars(self, stop_tokens: tuple[int, ...]) -> Grammars:
        """Return the `Grammars` of the requests that have these stop tokens. Any thread may check a grammar with it."""
        return self._grammars.setdefault(stop_tokens, Grammars(self._tokenizer, self._vocabulary_size, stop_tokens))

    def sample(
        self, requests: Sequence[Request], sampling: Sampling, *, on_completion: Callable[[], None] = lambda: None
    ) -> list[Completion]:
        """Return one completion for each request, in order. `on_completion` is called as each is finished."""
        if not requests:
            return []
        has_images = self._read_images_ahead(requests)
        completions: dict[int, Completion] = {}  # by the requests' indices
        request_ids: dict[int, int] = {}  # likewise
        with self.open_engine(images=has_images, routing=sampling.routing) as engine:
            for index, request in enumerate(requests):
                try:
                    request_ids[index] = engine.add_request(request, sampling)
                except InputError as error:
                    if self._abandoned is None:
                        raise
                    completions[index] = Completion.of_error(str(error))
            indices = {request_id: index for index, request_id in request_ids.items()}
            while engine.has_requests:
                self._check_stop()
                for output in engine.step():
                    if output.completion:
                        completions[indices[output.request_id]] = output.completion
                        on_completion()
                if self._abandoned is not None:
                    for index in set(self._abandoned()).difference(completions):
                        engine.abort(request_ids[index])
                        completions[index] = Completion.of_error("The request was aborted, since its client has left.")
        return [completions[index] for index in range(len(requests))]

    @contextmanager
    def for_clients(self, abandoned: Callable[[], Iterable[int]]) -> Iterator[None]:
        """Inside the block, `sample` takes its requests to come from clients, which may be at fault or may leave.

        After each step it aborts the requests whose indices `abandoned` returns. These, and the requests that cannot be
        sampled, get a completion with an `error`, and disturb no other.
        """
        self._abandoned = abandoned
        try:
            yield
        finally:
            self._abandoned = None

    @contextmanager
    def keeping_cache(self) -> Iterator[None]:
        """Keep the cache from call to call, so that a later turn computes only its new tokens.

        The weights must stay as they are inside the block.
        """
        self._keeps_cache = True
        try:
            yield
        finally:
            self._keeps_cache = False
            self._close_retained()

    @contextmanager
    def open_engine(
        self, *, images: bool | None = None, routing: bool = False, serving: bool = False, fair: bool = False
    ) -> Iterator[SamplingEngine]:
        """Give an engine for the block, during which the model is in the mode for sampling.

        `images` says whether any prompt will have images. By default one may, if the tokenizer takes them. Only with
        `routing` can requests ask for their experts. `serving` is for a process that does nothing but sample: its
        cache is allocated at once, from the memory that is free, and is kept after the block. With `fair`, the engine
        is a `FairEngine`.
        """
        if images is None:
            images = images_of(self._tokenizer) is not None
        runner = self._choice.runner(images=images, routing=routing)
        if self._retained and self._retained.runner is not runner:
            self._close_retained()
        engine = self._retained or self._new_engine(runner, serving=serving, fair=fair)
        self._retained = None
        try:
            with runner.running():
                yield engine
        except BaseException:
            runner.release()  # The traceback would keep its memory alive while the trainer saves.
            raise
        if self._keeps_cache:
            self._retained = engine
        elif serving:
            runner.release(may_keep_bytes=math.inf)
        else:
            runner.release(may_keep_bytes=budget.kept_bytes(self._model.device))

    def _close_retained(self) -> None:
        if self._retained:
            self._retained.runner.release(may_keep_bytes=budget.kept_bytes(self._model.device))
        self._retained = None

    def _new_engine(self, runner: Runner, *, serving: bool, fair: bool) -> SamplingEngine:
        max_running = self._max_running or runner.limits.max_running
        pages = self._cache_tokens or self._budget_bytes(runner, serving=serving) // runner.limits.page_bytes
        if serving and self._context:
            pages = min(pages, max_running * self._context)
        engine_class = FairEngine if fair else SamplingEngine
        return engine_class(
            runner,
            CacheBudget(pages, is_fixed=self._cache_bytes is not None, allocates_at_once=serving),
            max_running=max_running,
            context=self._context,
            vocabulary_size=self._vocabulary_size,
            decoder=self._decoder,
            grammars_for=self.grammars,
            retains_finished=self._keeps_cache,
        )

    def _budget_bytes(self, runner: Runner, *, serving: bool) -> int:
        if self._cache_bytes is not None:
            return self._cache_bytes
        device = self._model.device
        if serving:  # The cache that the runner has kept is not free, and yet it can be used.
            return max(budget.half_of_free_bytes(device), runner.cache_bytes)
        held_bytes = self._held_bytes() + runner.limits.weight_bytes
        return formula.default_cache_bytes(device_bytes=total_memory(device), held_bytes=held_bytes)

    def _read_images_ahead(self, requests: Sequence[Request]) -> bool:
        """Start to read the prompts' images, in the order in which they will run. Return whether there are any."""
        reader = images_of(self._tokenizer)
        if reader is None:
            return False
        keys = []
        for prompt in sorted(list(request.prompt) for request in requests):
            keys += images_in(np.array(prompt, dtype=np.int64))
        if keys:
            reader.expect(keys)
        return bool(keys)
