"""An inference server as the sampler, over HTTP: all that is the same for vLLM and SGLang.

Every sync gives the server's weights a new label, which it returns with the tokens that they draw. Tokens count only
under the label of a sync that is known to have ended well. So a restarted server's own weights never pass for ours.
"""

import asyncio
import logging
import os
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch

from treadle.errors import TreadleError, require
from treadle.inference.options import ServerOptions, SyncOptions
from treadle.inference.sampler import Completion, Request, Sampling
from treadle.inference.servers.http import HttpClient, ServerError
from treadle.inference.servers.weight_files import WeightFiles
from treadle.inference.service import WeightUpdate
from treadle.inference.stops import is_finished
from treadle.inference.text import Decoder
from treadle.model.backbone import Model
from treadle.model.loading.lora import has_lora
from treadle.seeds import derive_seed

log = logging.getLogger(__name__)

NAME = "treadle"  # of the adapter, and the start of every label
_MOST_SETBACKS = 5  # answers in a row without usable tokens, for one sample
_NOT_FINITE = -9999  # vLLM's floor for a log-prob


@dataclass(frozen=True)
class ServerSetup:
    """How a server was started."""

    context: int
    dtype: torch.dtype
    most_running: int
    most_adapter_rank: int = 0  # 0 where it takes no adapters while it runs


@dataclass(frozen=True)
class _Token:
    token: int
    logprob: float
    label: str


class HttpServer:
    """An `InferenceService` over a server. `weightless` is a weightless copy of the policy."""

    product: ClassVar[str]  # with the version whose source the client follows
    key_variable: ClassVar[str]
    length_flag: ClassVar[str]

    @classmethod
    def check(cls, options: ServerOptions, sync: SyncOptions) -> None:
        """Refuse a server that cannot sample for this run, before any weights are loaded."""
        require(sync.method != "collective", "A server takes its weights through files. Use --sync.method files.")
        cls.read_setup(HttpClient(options.url, options.timeout, cls.key_variable, lambda: None), options, retry=False)

    @classmethod
    def read_setup(cls, http: HttpClient, options: ServerOptions, *, retry: bool) -> Any:
        """Ask the server for its `ServerSetup`, and refuse one that cannot sample for this run."""
        raise NotImplementedError

    async def _complete(self, ids: list[int], most: int, seed: int, sampling: Sampling, adapter: str | None) -> Any:
        """The server's answer to one request for tokens."""
        raise NotImplementedError

    def _columns(self, answer: Any) -> tuple[list[int], list[float], list[dict[str, Any]]]:
        """An answer's tokens, their log-probs, and the spans of them that each version of the weights drew."""
        raise NotImplementedError

    def _rehearse(self) -> None:
        """Pause and go on, with no change."""
        raise NotImplementedError

    def _replace(self, label: str, model: Path | None, adapter: Path | None, *, on_top: bool) -> bool:
        """Swap the weights. False if the server restarted meanwhile, or lacked ours and these go `on_top` of them."""
        raise NotImplementedError

    def _verify(self, model: Path) -> None:
        """Compare the weights that the server has just read with their files, if it can tell."""

    def __init__(
        self,
        options: ServerOptions,
        weightless: Model,
        tokenizer: Any,
        scratch: Path,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self._options, self._http = options, HttpClient(options.url, options.timeout, self.key_variable, check_stop)
        self._setup = self.read_setup(self._http, options, retry=True)
        self._files, self._decode, self._lora = (
            WeightFiles(weightless, scratch),
            Decoder(tokenizer),
            has_lora(weightless),
        )
        self._context = getattr(weightless.config.get_text_config(), "max_position_embeddings", None) or 0
        self._run = f"{NAME}-{secrets.token_hex(4)}"
        self._adapter: str | None = None  # its name on the server, where it is not merged
        self._versions: dict[tuple[str, str | None], int] = {}  # by label and adapter, of the syncs that ended well
        self._lock = threading.Lock()
        self._label: str | None = None  # of the weights that the server has, if they are ours
        self._interruptions = 0
        self._ready = _pending()  # done while requests may leave
        # Enough to keep its queue from running dry. More would only spend their time-out there, each with a socket.
        sockets = os.sysconf("SC_OPEN_MAX") // 2 if os.name == "posix" else 256
        self._slots = asyncio.Semaphore(min(2 * self._setup.most_running, sockets))
        self._activity = 0, 0.0, time.perf_counter()  # the requests under way, the idle seconds so far, and as of when
        self._warn_once = cache(log.warning)

    async def generate(self, request: Request, sampling: Sampling, group: int) -> Completion:
        prompt = [int(token) for token in request.prompt]
        sampling = replace(sampling, stop_strings=sampling.stop_strings + request.stop_strings)
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        setbacks = 0
        async with self._slots:  # held through a sync, so that the oldest samples go on first
            await self._until_ready()
            limit = self._limit(prompt, request, sampling)
            while len(tokens) < limit:
                # The same seed again would repeat the noise of the first tokens.
                seed = derive_seed(request.seed, len(tokens)) if tokens else request.seed % 2**63
                more = await self._draw(prompt + tokens, limit - len(tokens), seed, sampling)
                for drawn, version in more or ():
                    tokens.append(drawn.token)
                    logprobs.append(drawn.logprob)
                    versions.append(version)
                    if is_finished(tokens, sampling, self._decode):
                        return Completion(tokens, logprobs, False, versions, versions[0])
                setbacks = 0 if more else setbacks + (more is not None)
                if setbacks == _MOST_SETBACKS:
                    raise TreadleError(
                        f"{self._http.where} gave no tokens from this run's weights, {setbacks} times in a row. "
                        "--rollout.url must lead to one server, which nothing else pauses or restarts."
                    )
        if len(prompt) + limit == self._setup.context != self._context:
            self._warn_once("Replies are cut off at the server's %s of %d.", self.length_flag, self._setup.context)
        return Completion(tokens, logprobs, True, versions, versions[0])

    def _limit(self, prompt: list[int], request: Request, sampling: Sampling) -> int:
        require(prompt, "A prompt has no tokens, so the model has nothing to continue. Give it some text.")
        served = not 0 < self._context <= self._setup.context
        context = self._setup.context if served else self._context
        require(
            len(prompt) < context,
            f"A prompt of {len(prompt)} tokens leaves no room for a reply in the {'server' if served else 'model'}'s "
            f"context of {context}. Shorten it{f', or raise the {self.length_flag} of the server' if served else ''}.",
        )
        return min(context - len(prompt), sampling.max_new_tokens, request.limit or context)

    async def _draw(self, ids: list[int], most: int, seed: int, sampling: Sampling) -> list[tuple[_Token, int]] | None:
        """Some more tokens, each with its version. None where a sync of ours came before the first."""
        interruptions, adapter = self._interruptions, self._adapter
        self._count_requests(+1)
        try:
            drawn = self._read(await self._complete(ids, most, seed, sampling, adapter))[:most]
            forgotten = False
        except ServerError as error:
            if not (adapter and error.status == 404):
                raise
            drawn, forgotten = [], True
        finally:
            self._count_requests(-1)
        interrupted = interruptions != self._interruptions
        await self._until_ready()  # only then is it known whether the label of a sync under way counts
        strange = [each.label for each in drawn if (each.label, adapter) not in self._versions]
        if forgotten or strange:
            self._weights_lost(strange[0] if strange else "", interruptions)
            await self._until_ready()
            return []
        return [(each, self._versions[each.label, adapter]) for each in drawn] or (None if interrupted else [])

    def _read(self, answer: Any) -> list[_Token]:
        try:
            tokens, logprobs, spans = self._columns(answer)
            labels = [span["version"] for span in spans for _ in range(span["start"], span["end"])]
            drawn = [_Token(*row) for row in zip(tokens, logprobs, labels, strict=True)]
        except (KeyError, TypeError, ValueError):
            raise TreadleError(
                f"{self._http.where} did not give an id, a log-prob and a weight version for each token. "
                f"Use {self.product}, with nothing between that rewrites its answers."
            ) from None
        if not all(each.logprob is not None and each.logprob > _NOT_FINITE for each in drawn):
            raise TreadleError(
                f"{self._http.where} gave log-probs that are not finite. If training diverged, lower --optim.lr; "
                "if the server runs in float16, start it with --dtype bfloat16."
            )
        return drawn

    async def _until_ready(self) -> None:
        while not (ready := self._ready).done():
            await asyncio.wrap_future(ready)

    def _count_requests(self, change: int) -> None:
        self._activity = self._activity[0] + change, self.idle_seconds(), time.perf_counter()

    def idle_seconds(self) -> float:
        requests, idle, since = self._activity
        return idle + (0 if requests else time.perf_counter() - since)

    def lacks_weights(self) -> bool:
        return self._label is None

    def _interrupt(self) -> None:
        """Let no request leave until a sync has ended well."""
        with self._lock:
            self._interruptions += 1
            self._ready = _pending(self._ready)

    def _weights_lost(self, found: str, interruptions: int) -> None:
        """Note that the server had the label `found` and not ours, unless a sync has begun since the request left."""
        with self._lock:
            if interruptions != self._interruptions or self._label is None:
                return
            self._label = None
            self._ready = _pending(self._ready)
        if found.startswith(f"{NAME}-") and not found.startswith(self._run):
            raise TreadleError(
                f"{self._http.where} has been given another run's weights. Give each run its own server."
            )
        log.warning("%s no longer has this run's weights, as after a restart. Sending them again.", self._http.where)

    def load(self, update: WeightUpdate) -> bool:
        if update.dry:
            self._rehearse()
            return True
        if update.everything:
            self._choose_form()
        elif self.lacks_weights():
            return False
        label, adapter = f"{self._run}-{self._interruptions}", None
        try:
            # Generation goes on while the files are written.
            self._files.receive(update.weights)
            model = None
            if not self._adapter:
                model = self._files.write_merged_model(label, self._setup.dtype)
            elif update.everything:
                model = self._files.write_base_model(label, self._setup.dtype)
            if self._adapter:
                adapter = self._files.write_adapter(f"{label}-adapter")
            self._interrupt()
            loaded = self._replace(label, model, adapter, on_top=not update.everything)
            if loaded and model and update.verify:
                self._verify(model)
        finally:
            self._files.clear(keep=adapter)  # the server reads an adapter again if it has dropped it from memory
        with self._lock:
            self._interruptions += 1  # for a request that slipped out as the sync began
            self._label = label if loaded else None
            if loaded:
                self._versions[label, self._adapter] = update.version
                self._ready.set_result(None)
        return loaded

    def _choose_form(self) -> None:
        """Choose between sending the adapter and the merged model. A restarted server may have other flags."""
        self._setup = self.read_setup(self._http, self._options, retry=True)
        rank = self._files.servable_adapter_rank()
        self._adapter = NAME if rank and rank <= self._setup.most_adapter_rank else None
        if self._lora and not self._adapter:
            log.info("Every sync sends the whole model with LoRA merged. docs/vllm.md says when the adapter is enough.")

    def _send(self, path: str, body: Any, folder: Path, condition: str) -> None:
        try:
            self._http.call("POST", path, body)
        except ServerError as error:
            if error.status not in (400, 404, 500):
                raise
            raise TreadleError(
                f"{error.problem} Check that it can read {folder.parent} under that same path, and that it "
                f"{condition}. The same command continues the run."
            ) from None

    def _ask(self, path: str, key: str, method: str = "GET", body: Any = None) -> Any:
        answer = self._http.call(method, path, body)
        if not isinstance(answer, dict) or key not in answer:
            raise TreadleError(f"{self._http.where} answered {path} without `{key}`. Use {self.product}.")
        return answer[key]

    def sleep(self) -> None:
        return

    def close(self) -> None:
        self._files.clear()


def _pending(current: Future[None] | None = None) -> Future[None]:
    """A future that is not done: `current` if it is one, so that those who wait for it are not left behind."""
    if current and not current.done():
        return current
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # so that a waiter's cancellation does not reach the other waiters
    return future
