"""An inference server as the sampler. This is all that is the same for vLLM and SGLang.

Every weight sync gives the server's weights a new *label*, and the server returns that label with each token that they
sample. A token counts only if its label is that of a sync that is known to have ended well. So the weights that a
restarted server has loaded by itself never pass for the policy's.
"""

import asyncio
import logging
import os
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from treadle.errors import TreadleError, require
from treadle.inference.options import ServerOptions, SyncOptions
from treadle.inference.requests import Completion, Request, Sampling
from treadle.inference.servers.http import HttpClient, ServerError
from treadle.inference.servers.weight_files import WeightFiles
from treadle.inference.service import WeightUpdate
from treadle.inference.stops import is_finished
from treadle.inference.text import Decoder
from treadle.model.loading.lora import has_lora
from treadle.seeds import derive_seed

logger = logging.getLogger(__name__)

SERVED_ADAPTER = "treadle"  # the adapter's name on the server
SAME_ARCHITECTURE = "runs the same architecture as --model, unquantized"

_LABEL_PREFIX = "treadle-"
_MOST_USELESS_ANSWERS = 5  # in a row, for one sample
_LOWEST_LOGPROB = -9999  # vLLM sends this in place of a log-prob that is not finite.


@dataclass(frozen=True, kw_only=True)
class ServerSetup:
    """The settings that a server was started with."""

    context: int  # the most tokens of a prompt and its reply
    dtype: torch.dtype
    most_running: int  # the requests that the server decodes at once
    most_adapter_rank: int = 0  # This is 0 if the server takes no adapters while it runs.


@dataclass(frozen=True)
class TokenRequest:
    """Asks a server to continue some tokens."""

    token_ids: list[int]  # the prompt, and any part of the reply that has been sampled already
    max_tokens: int
    seed: int
    sampling: Sampling
    adapter: str | None  # the name of the adapter to sample with, unless it is merged


@dataclass(frozen=True)
class ServerAnswer:
    """The tokens that a server has sampled for one request."""

    token_ids: list[int]
    logprobs: list[float]
    label_spans: list[dict[str, Any]]  # Each has a label, under "version", and the "start" and "end" of its tokens.


@dataclass(frozen=True)
class _SampledToken:
    token_id: int
    logprob: float
    label: str


Setup = TypeVar("Setup", bound=ServerSetup)


class HttpServer(ABC, Generic[Setup]):
    """An `InferenceService` over a server. A subclass knows the routes of one kind of server."""

    software: ClassVar[str]  # the server's name, with the version whose source the subclass follows
    key_variable: ClassVar[str]  # the environment variable that holds its API key
    length_flag: ClassVar[str]  # its flag for the length of the context

    def __init__(
        self,
        options: ServerOptions,
        weightless: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        scratch: Path,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """`weightless` is a weightless copy of the policy. The weights reach the server as files under `scratch`."""
        self._options = options
        self._http = HttpClient(options.url, options.timeout, self.key_variable, check_stop)
        self._setup = self.read_setup(self._http, options, retry=True)
        self._files = WeightFiles(weightless, scratch)
        self._decode = Decoder(tokenizer)
        self._has_lora = has_lora(weightless)
        self._model_context = getattr(weightless.config.get_text_config(), "max_position_embeddings", None) or 0
        self._run_prefix = _LABEL_PREFIX + secrets.token_hex(4)  # begins every label of this run
        self._adapter: str | None = None  # This is None unless the server applies the adapter itself.
        # This has the training step of each sync that has ended well, by its label and its adapter.
        self._versions: dict[tuple[str, str | None], int] = {}
        self._idle_timer = _IdleTimer()
        self._has_warned_of_context = False

        # The event loop's thread and the trainer's both change the next three, under this lock.
        self._lock = threading.Lock()
        self._label: str | None = None  # This is the label of the server's weights, if they are this run's.
        self._interruptions = 0  # This grows as a sync begins or ends, so that a request can tell if it has met one.
        self._ready = _pending_future()  # This is done while requests may be sent.

        # Twice what the server decodes at once keeps its queue from running dry. More requests would only use up their
        # time limit there, and each holds a socket.
        most_sockets = os.sysconf("SC_OPEN_MAX") // 2 if os.name == "posix" else 256
        self._request_slots = asyncio.Semaphore(min(2 * self._setup.most_running, most_sockets))

    @classmethod
    def check(cls, options: ServerOptions, sync: SyncOptions) -> None:
        """Refuse a server that cannot sample for this run, before any weights are loaded."""
        require(sync.method != "collective", "A server takes its weights through files. Use --sync.method files.")
        http = HttpClient(options.url, options.timeout, cls.key_variable, check_stop=lambda: None)
        cls.read_setup(http, options, retry=False)

    # What each kind of server does in its own way

    @classmethod
    @abstractmethod
    def read_setup(cls, http: HttpClient, options: ServerOptions, *, retry: bool) -> Setup:
        """Ask the server how it was started, and refuse a server that cannot sample for this run."""

    @abstractmethod
    async def _post_request(self, request: TokenRequest) -> Any:
        """Send a request for tokens, and return the JSON of the answer."""

    @abstractmethod
    def _parse_answer(self, answer: Any) -> ServerAnswer:
        """Read the JSON that `_post_request` has returned."""

    @abstractmethod
    def _pause_and_resume(self) -> None:
        """Pause generation and resume it with the same weights, as the dry run of a sync."""

    @abstractmethod
    def _swap_weights(self, label: str, model: Path | None, adapter: Path | None, *, needs_earlier_sync: bool) -> bool:
        """Have the server read these folders, and give its weights the label. Return whether that has worked.

        It has not worked if the server has restarted meanwhile, or with `needs_earlier_sync`, since the last sync.
        """

    def _verify_checksums(self, model: Path) -> None:
        """Compare the weights that the server has just read with their files, if the server can compute checksums."""

    def sleep(self) -> None:
        """Have the server free its GPU memory, if it can and the run asks for that."""

    # Sampling

    async def generate(self, request: Request, sampling: Sampling, group: int) -> Completion:
        """Sample one completion. A sync cuts a request short, so it may take several, each continuing the last."""
        _require_plain(request, sampling)
        prompt = [int(token) for token in request.prompt]
        sampling = replace(sampling, stop_strings=sampling.stop_strings + request.stop_strings)
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        async with self._request_slots:  # A sample keeps its slot through a sync, so that the oldest go on first.
            await self._until_ready()
            limit = self._reply_limit(prompt, request, sampling)
            while len(tokens) < limit:
                if tokens:
                    seed = derive_seed(request.seed, len(tokens))  # The same seed would repeat the first tokens' noise.
                else:
                    seed = request.seed % 2**63
                for token, version in await self._next_tokens(prompt + tokens, limit - len(tokens), seed, sampling):
                    tokens.append(token.token_id)
                    logprobs.append(token.logprob)
                    versions.append(version)
                    if is_finished(tokens, sampling, self._decode):
                        return Completion(tokens, logprobs, truncated=False, versions=versions, oldest=versions[0])
        self._warn_if_cut_by_server(len(prompt) + limit)
        return Completion(tokens, logprobs, truncated=True, versions=versions, oldest=versions[0])

    def _reply_limit(self, prompt: list[int], request: Request, sampling: Sampling) -> int:
        """Return the most tokens that the reply may have, and refuse a prompt that leaves no room for one."""
        require(prompt, "A prompt has no tokens, so the model has nothing to continue. Give it some text.")
        no_room = f"A prompt of {len(prompt)} tokens leaves no room for a reply"
        if 0 < self._model_context <= self._setup.context:
            context = self._model_context
            message = f"{no_room} in the model's context of {context}. Shorten it."
        else:
            context = self._setup.context
            remedy = f"Shorten it, or raise the {self.length_flag} of the server."
            message = f"{no_room} in the server's context of {context}. {remedy}"
        require(len(prompt) < context, message)
        return min(context - len(prompt), sampling.max_new_tokens, request.limit or context)

    def _warn_if_cut_by_server(self, length: int) -> None:
        context = self._setup.context
        if length == context and context != self._model_context and not self._has_warned_of_context:
            self._has_warned_of_context = True
            logger.warning(
                "Replies are cut off at the server's %s of %d. Raise it to let them finish.", self.length_flag, context
            )

    async def _next_tokens(
        self, token_ids: list[int], max_tokens: int, seed: int, sampling: Sampling
    ) -> list[tuple[_SampledToken, int]]:
        """Return at least one more token, and with each the training step of the weights that sampled it."""
        useless_answers = 0
        while useless_answers < _MOST_USELESS_ANSWERS:
            interruptions = self._interruptions
            adapter = self._adapter
            tokens = await self._sample(TokenRequest(token_ids, max_tokens, seed, sampling, adapter))
            was_interrupted = interruptions != self._interruptions
            await self._until_ready()  # Only now is it known whether the label of a sync under way counts.

            unknown_labels = [token.label for token in tokens or () if (token.label, adapter) not in self._versions]
            if tokens is None or unknown_labels:
                self._note_lost_weights(unknown_labels[0] if unknown_labels else "", interruptions)
                await self._until_ready()
                useless_answers += 1
            elif tokens:
                return [(token, self._versions[token.label, adapter]) for token in tokens]
            elif not was_interrupted:  # An answer is rightly empty if one of our syncs came before its first token.
                useless_answers += 1
        raise TreadleError(
            f"{self._http.subject} gave no tokens from this run's weights, {useless_answers} times in a row. "
            "--rollout.url must lead to one server, which nothing else pauses or restarts."
        )

    async def _sample(self, request: TokenRequest) -> list[_SampledToken] | None:
        """Make one request for tokens. Return None if the server no longer has the adapter, as after a restart."""
        self._idle_timer.count_requests(+1)
        try:
            answer = await self._post_request(request)
        except ServerError as error:
            if request.adapter and error.status == HTTPStatus.NOT_FOUND:
                return None
            raise
        finally:
            self._idle_timer.count_requests(-1)
        return self._tokens_of(answer)[: request.max_tokens]

    def _tokens_of(self, answer: Any) -> list[_SampledToken]:
        try:
            parsed = self._parse_answer(answer)
            labels: list[str] = []
            for span in parsed.label_spans:
                labels += [span["version"]] * (span["end"] - span["start"])
            columns = zip(parsed.token_ids, parsed.logprobs, labels, strict=True)
            tokens = [_SampledToken(token_id, logprob, label) for token_id, logprob, label in columns]
        except (KeyError, TypeError, ValueError):
            raise TreadleError(
                f"{self._http.subject} did not give an id, a log-prob and a weight version for each token. "
                f"Use {self.software}, with nothing between that rewrites its answers."
            ) from None
        if not all(token.logprob is not None and token.logprob > _LOWEST_LOGPROB for token in tokens):
            raise TreadleError(
                f"{self._http.subject} gave log-probs that are not finite. If training diverged, lower --optim.lr; "
                "if the server runs in float16, start it with --dtype bfloat16."
            )
        return tokens

    def idle_seconds(self) -> float:
        return self._idle_timer.seconds()

    # Holding requests back while the server lacks the policy's weights

    def lacks_weights(self) -> bool:
        return self._label is None

    async def _until_ready(self) -> None:
        ready = self._ready
        while not ready.done():
            await asyncio.wrap_future(ready)
            ready = self._ready  # Another sync may have begun meanwhile.

    def _interrupt(self) -> None:
        """Hold back all requests until the next sync has ended well."""
        with self._lock:
            self._interruptions += 1
            self._hold_requests()

    def _hold_requests(self) -> None:
        if self._ready.done():  # A future that is still pending stays, since requests are waiting for it.
            self._ready = _pending_future()

    def _note_lost_weights(self, found_label: str, interruptions: int) -> None:
        """Record that the server had `found_label` and not ours, so that the next sync sends everything.

        `interruptions` is the count from when the label was asked for. If a sync has begun since, the news is stale.
        """
        with self._lock:
            if interruptions != self._interruptions or self._label is None:
                return
            self._label = None
            self._hold_requests()
        subject = self._http.subject
        if found_label.startswith(_LABEL_PREFIX) and not found_label.startswith(self._run_prefix):
            raise TreadleError(f"{subject} has been given another run's weights. Give each run its own server.")
        logger.warning("%s no longer has this run's weights, as after a restart. Sending them again.", subject)

    # The weight sync

    def load(self, update: WeightUpdate) -> bool:
        if update.dry:
            self._pause_and_resume()
            return True
        if update.everything:
            self._choose_adapter_or_merged()
        elif self.lacks_weights():
            return False
        label = f"{self._run_prefix}-{self._interruptions}"
        loaded = self._send_weights(update, label)
        with self._lock:
            self._interruptions += 1  # A request may have been sent just as the sync began.
            if loaded:
                self._label = label
                self._versions[label, self._adapter] = update.version
                self._ready.set_result(None)
            else:
                self._label = None
        return loaded

    def _choose_adapter_or_merged(self) -> None:
        """Decide whether the server gets the adapter or the merged model. A restarted server may have other flags."""
        self._setup = self.read_setup(self._http, self._options, retry=True)
        rank = self._files.servable_adapter_rank()
        if rank and rank <= self._setup.most_adapter_rank:
            self._adapter = SERVED_ADAPTER
            return
        self._adapter = None
        if self._has_lora:
            logger.info(
                "Every sync sends the whole model with LoRA merged. "
                "docs/reference/vllm.md says when the adapter is enough."
            )

    def _send_weights(self, update: WeightUpdate, label: str) -> bool:
        """Write the weights' files while generation goes on, and then have the server read them."""
        model = None
        adapter = None
        try:
            self._files.receive(update.weights)
            if self._adapter:
                if update.everything:
                    model = self._files.write_base_model(label, self._setup.dtype)
                adapter = self._files.write_adapter(f"{label}-adapter")
            else:
                model = self._files.write_merged_model(label, self._setup.dtype)
            self._interrupt()
            loaded = self._swap_weights(label, model, adapter, needs_earlier_sync=not update.everything)
            if loaded and model and update.verify:
                self._verify_checksums(model)
        finally:
            self._files.clear(keep=adapter)  # The server reads an adapter again if it has dropped it from memory.
        return loaded

    def _post_folder(self, path: str, body: dict[str, Any], *, folder: Path, requirement: str) -> None:
        """Make the call that has the server read `folder`. If it fails, tell the user what the server must do."""
        try:
            self._http.call("POST", path, body)
        except ServerError as error:
            if error.status not in (HTTPStatus.BAD_REQUEST, HTTPStatus.NOT_FOUND, HTTPStatus.INTERNAL_SERVER_ERROR):
                raise
            raise TreadleError(
                f"{error.problem} Check that it can read {folder.parent} under that same path, and that it "
                f"{requirement}. The same command continues the run."
            ) from None

    def _fetch(self, path: str, key: str, *, method: str = "GET", body: dict[str, Any] | None = None) -> Any:
        """Make a call, and return the value under `key` in its answer."""
        answer = self._http.call(method, path, body)
        if not isinstance(answer, dict) or key not in answer:
            raise TreadleError(f"{self._http.subject} answered {path} without `{key}`. Use {self.software}.")
        return answer[key]

    def close(self) -> None:
        self._files.clear()


class _IdleTimer:
    """Adds up the time during which no request is under way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests = 0
        self._idle_seconds = 0.0
        self._last_change = time.perf_counter()

    def count_requests(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            if self._requests == 0:
                self._idle_seconds += now - self._last_change
            self._requests += change
            self._last_change = now

    def seconds(self) -> float:
        self.count_requests(0)  # This adds the time since the last change.
        return self._idle_seconds


def _require_plain(request: Request, sampling: Sampling) -> None:
    """Refuse what only treadle's own sampler does, since a server would sample from another distribution."""
    remedy = "Use treadle's own sampler: leave out --rollout.backend, and pass --rollout.workers for speed."
    require(
        not request.grammar,
        "A request asks for structured output, by a schema, JSON mode, a tool choice or a strict tool. The loss must "
        f"know which tokens were allowed at each position, and a server does not say. {remedy}",
    )
    require(not sampling.extras, f"A server is not sent {', '.join(sampling.extras)}. {remedy}")


def _pending_future() -> Future[None]:
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # A waiter that is cancelled can then not cancel it for the other waiters.
    return future
