"""A rollout worker: treadle's own sampler on a thread that never stops, with weights that change between tokens."""

import asyncio
import os
import pickle
import threading
import time
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from treadle.engine.hardware import keep_freed_memory, limit_cpu_matmul_cache, use_expandable_segments
from treadle.errors import TreadleError
from treadle.inference.native.sampler import NativeSampler
from treadle.inference.ray.transport import Bucket, Channel, Contents, Rendezvous, checksums, contents
from treadle.inference.sampler import Completion, Request, Sampling
from treadle.internals.torch import copy_each


@dataclass(frozen=True)
class WorkerSetup:
    """All that a worker needs to start."""

    model: bytes  # the pickled weightless model and tokenizer, so that a worker needs no model files
    device: str
    dtype: torch.dtype
    threads: int
    cache_bytes: int | None
    gpu: str | None = None  # on a local Ray, which knows nothing of the trainer's GPUs
    compiles: bool = True  # whether the sampler compiles its layers on CUDA


@dataclass
class _Running:
    request: Request
    sampling: Sampling
    deliver: Callable[[Completion | TreadleError], object]
    oldest: int = 0
    versions: list[int] = field(default_factory=list)


class Worker:
    """A Ray actor. A sync is `hold`, then `receive` or `read` for each bucket, then `release`."""

    def __init__(self, setup: WorkerSetup) -> None:
        if setup.gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = setup.gpu
        keep_freed_memory()
        limit_cpu_matmul_cache()
        self._setup, self._device = setup, torch.device(setup.device)
        use_expandable_segments(self._device)
        model, tokenizer = pickle.loads(setup.model)
        self._model = model.requires_grad_(False).to(self._device)
        self._sampler = NativeSampler(self._model, tokenizer, cache_bytes=setup.cache_bytes, compile=setup.compiles)
        self._change = threading.Condition()
        self._inbox: deque[_Running] = deque()
        self._held, self._parked, self._version = True, False, 0
        self._syncs = 0  # the sampler copies the weights again only when this has changed
        self._idle, self._progress = 0.0, time.perf_counter()  # when it last gave a token, began to wait or went on
        threading.Thread(target=self._serve, name="generation", daemon=True).start()

    async def ready(self) -> int:
        return os.getpid()

    async def generate(self, requests: Sequence[Request], sampling: Sampling) -> AsyncIterator[tuple[int, Any]]:
        """Each request's index and its completion, as they finish."""
        finished, loop = asyncio.Queue[tuple[int, Any]](), asyncio.get_running_loop()

        def deliver(index: int, outcome: Any) -> None:
            loop.call_soon_threadsafe(finished.put_nowait, (index, outcome))

        with self._change:
            self._inbox += (_Running(each, sampling, partial(deliver, index)) for index, each in enumerate(requests))
            self._change.notify_all()
        for _ in requests:
            yield await finished.get()

    async def idle_seconds(self) -> float:
        with self._change:
            return self._idle + (time.perf_counter() - self._progress if self._parked else 0)

    async def stuck_seconds(self) -> float:
        """How long it has worked since its last token."""
        return 0.0 if self._parked else time.perf_counter() - self._progress

    async def hold(self, dump: Path | None) -> None:
        def park() -> None:
            with self._change:
                self._held = True
                self._change.wait_for(lambda: self._parked)
            self._dump(dump)

        await asyncio.to_thread(park)

    async def join(self, rendezvous: Rendezvous, rank: int) -> None:
        import ray

        host = ray.util.get_node_ip_address()
        self._channel = await asyncio.to_thread(Channel, rendezvous, rank, host, self._device)

    async def receive(self, expected: Contents, dry: bool) -> None:
        await asyncio.to_thread(self._channel.receive, self._targets(expected, dry))

    async def read(self, files: list[Path], dry: bool) -> None:
        def store(bucket: Bucket) -> None:
            torch.set_num_threads(self._setup.threads)
            copy_each(list(self._targets(contents(bucket), dry).values()), list(bucket.values()))

        for file in files:
            await asyncio.to_thread(store, load_file(file))

    async def release(self, version: int, checked: list[str], dump: Path | None) -> dict[str, int]:
        """Go on generating, and return the checksums of the `checked` weights."""
        self._dump(dump)
        sums = checksums({name: self._model.get_parameter(name) for name in checked})
        with self._change:
            self._held, self._version = False, version
            self._syncs += 1
            self._change.notify_all()
        return sums

    def _targets(self, expected: Contents, dry: bool) -> Bucket:
        """The weights themselves, which get their memory at the first sync; or for a dry run, stand-ins."""
        targets = {}
        for name, (shape, dtype) in expected.items():
            weight = torch.empty(0, device=self._device) if dry else self._model.get_parameter(name)
            if (weight.shape, weight.dtype) != (shape, dtype):
                weight.data = torch.empty(shape, dtype=dtype, device=self._device)
            targets[name] = weight.data
        return targets

    def _dump(self, file: Path | None) -> None:
        if file is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file({name: weight.cpu().contiguous() for name, weight in self._model.named_parameters()}, file)

    def _wait_until(self, condition: Callable[[], object]) -> None:
        self._parked, self._progress = True, time.perf_counter()
        self._change.notify_all()
        self._change.wait_for(condition)
        self._idle += time.perf_counter() - self._progress
        self._progress, self._parked = time.perf_counter(), False

    def _serve(self) -> None:
        torch.set_num_threads(self._setup.threads)
        while True:
            with self._change:
                self._wait_until(lambda: self._inbox and not self._held)
            self._serve_while(self._inbox[0].sampling)

    def _serve_while(self, sampling: Sampling) -> None:
        """Generate until the requests with these settings run out."""
        running: dict[int, _Running] = {}
        taken = 0

        def between_tokens() -> list[Request]:
            nonlocal taken
            new = []
            with self._change:
                if self._held:
                    self._wait_until(lambda: not self._held)
                while self._inbox and self._inbox[0].sampling == sampling:
                    running[taken] = entry = self._inbox.popleft()
                    entry.oldest, taken = self._version, taken + 1
                    new.append(entry.request)
            return new

        def on_token(index: int, token: int) -> None:
            self._progress = time.perf_counter()
            running[index].versions.append(self._version)

        def on_done(index: int, completion: Completion) -> None:
            entry = running.pop(index)
            entry.deliver(replace(completion, versions=entry.versions, oldest=entry.oldest))

        half = self._setup.dtype != torch.float32
        try:
            with torch.autocast(self._device.type, self._setup.dtype if half else None, enabled=half):
                self._sampler.serve(between_tokens, sampling, on_token, on_done, version=lambda: self._syncs)
        except Exception as error:
            unexpected = TreadleError(f"A worker failed:\n{traceback.format_exc()}")
            for entry in running.values():
                entry.deliver(error if isinstance(error, TreadleError) else unexpected)
