"""The workers as one service, which spreads requests over them, sends them weights, and replaces those that die."""

import asyncio
import logging
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from treadle.errors import TreadleError
from treadle.inference.options import SyncOptions
from treadle.inference.ray.transport import Bucket, Channel, buckets, checksums, contents, open_store
from treadle.inference.ray.worker import Worker, WorkerSetup
from treadle.inference.sampler import Completion, Request, Sampling
from treadle.inference.service import WeightUpdate
from treadle.model.weights.tensor_files import write_tensors

logger = logging.getLogger(__name__)

_MOST_DEATHS = 4  # deaths that one request may see, and failed starts in a row
_START_SECONDS = 600


@dataclass(eq=False)
class _Member:
    """The pool's record of one worker."""

    number: int
    actor: Any
    started: Any  # a future, with its process id
    failed_starts: int
    since: float = field(default_factory=time.monotonic)
    loaded: bool = False
    requests: int = 0
    ping: tuple[float, Any] | None = None  # when it was last asked how it is, and the answer to come

    @property
    def ready(self) -> bool:
        return self.started.done() and self.started.exception() is None


@dataclass(eq=False)
class _Pending:
    """A request that waits for its completion."""

    request: Request
    sampling: Sampling
    group: int
    answer: asyncio.Future[Completion]
    deaths: int = 0


class WorkerPool:
    def __init__(
        self,
        ray: Any,
        setups: list[WorkerSetup],
        gpus: int,
        sync: SyncOptions,
        scratch: Path,
        check_stop: Callable[[], None],
        timeout: float,
    ) -> None:
        """Each worker asks Ray for `gpus`. One that is silent for `timeout` seconds counts as dead."""
        self._timeout = timeout
        self._ray, self._setups, self._sync, self._scratch, self._check_stop = ray, setups, sync, scratch, check_stop
        # Ray's own restart would bring a worker back without weights.
        self._kind = ray.remote(num_cpus=0, num_gpus=gpus, max_restarts=0, max_concurrency=1_000_000)(Worker)
        self._lock = threading.Lock()
        self._members = [self._start(number, 0) for number in range(len(setups))]
        self._waiting: list[_Pending] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._channel: tuple[list[_Member], Channel] | None = None
        self._closed = self._begun = False

    def _start(self, number: int, failed_starts: int) -> _Member:
        actor = self._kind.remote(self._setups[number])
        return _Member(number, actor, actor.ready.remote().future(), failed_starts)

    def _replace(self, member: _Member) -> None:
        with self._lock:
            if self._members[member.number] is member and not self._closed:
                logger.warning("Rollout worker %d has died or hung. Another takes over its prompts.", member.number)
                self._ray.kill(member.actor)
                failed_starts = 0 if member.ready else member.failed_starts + 1
                self._members[member.number] = self._start(member.number, failed_starts)

    def _replace_failed(self) -> None:
        for member in list(self._members):
            if member.started.done() and not member.ready:
                if member.failed_starts + 1 >= _MOST_DEATHS:
                    raise TreadleError(f"Rollout worker {member.number} cannot start: {member.started.exception()}")
                self._replace(member)
            elif not member.ready and time.monotonic() > member.since + _START_SECONDS:
                raise TreadleError(
                    f"Rollout worker {member.number} has not started in {_START_SECONDS} s. Check that the Ray cluster "
                    "has resources for it, and treadle installed. The same command continues the run."
                )
            elif member.loaded and self._is_stuck(member):
                self._replace(member)

    def _is_stuck(self, member: _Member) -> bool:
        if member.ping is not None:
            sent, answer = member.ping
            if not answer.done():
                return time.monotonic() > sent + self._timeout
            if answer.exception() or answer.result() > self._timeout:
                return True
        if member.ping is None or time.monotonic() > member.ping[0] + 1:
            member.ping = time.monotonic(), member.actor.stuck_seconds.remote().future()
        return False

    async def generate(self, request: Request, sampling: Sampling, group: int) -> Completion:
        pending = _Pending(request, sampling, group, asyncio.get_running_loop().create_future())
        self._queue([pending])
        return await pending.answer

    def _queue(self, pending: list[_Pending]) -> None:
        if not self._waiting:
            self._spawn(self._dispatch())  # after all who ask at this moment have asked
        self._waiting += pending

    def _spawn(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _dispatch(self) -> None:
        try:
            while not (members := [member for member in self._members if member.loaded]):
                await asyncio.sleep(0.05)
        finally:
            waiting, self._waiting = self._waiting, []
        homes: dict[int, _Member] = {}  # a group stays on one worker, which computes its prompt once
        batches = defaultdict(list)
        for pending in waiting:
            member = homes[pending.group] = homes.get(pending.group) or min(members, key=lambda each: each.requests)
            member.requests += 1
            batches[member, pending.sampling].append(pending)
        for (member, sampling), batch in batches.items():
            self._spawn(self._send(member, batch, sampling))

    async def _send(self, member: _Member, batch: list[_Pending], sampling: Sampling) -> None:
        try:
            async for result in member.actor.generate.remote([pending.request for pending in batch], sampling):
                place, outcome = await result
                member.requests -= 1
                _resolve(batch[place], outcome)
        except self._ray.exceptions.RayError as error:
            self._replace(member)
            for pending in (pending for pending in batch if not pending.answer.done()):
                pending.deaths += 1
                if pending.deaths < _MOST_DEATHS:
                    self._queue([pending])
                else:
                    _resolve(
                        pending, TreadleError(f"{_MOST_DEATHS} workers in a row died on one prompt. The last: {error}")
                    )

    def lacks_weights(self) -> bool:
        self._replace_failed()
        return not self._begun or any(member.ready and not member.loaded for member in self._members)

    def load(self, update: WeightUpdate) -> bool:
        while not self._begun and not all(member.ready for member in self._members):
            self._check_stop()
            self._replace_failed()
            time.sleep(0.05)
        members = [each for each in self._members if each.loaded or (each.ready and update.everything)]
        sums: dict[str, int] = {}

        def parts() -> Iterator[Bucket]:
            for bucket in buckets(update.weights, self._sync.bucket_mb * 1e6):
                sums.update(checksums(bucket) if update.verify else {})
                yield bucket

        try:
            if members:
                send = self._through_files if self._sync.method == "files" else self._by_collective
                send(members, parts(), update)
            if update.dry:
                return True
            release = (update.version, list(sums))
            found = self._on_all(members, lambda m: m.actor.release.remote(*release, _dump_file(update, m, "after")))
        except (self._ray.exceptions.RayError, RuntimeError) as error:
            self._channel = None
            if self._replace_dead(members):
                return False
            raise TreadleError(f"The weights could not be sent to the workers: {error}") from None
        for member, theirs in zip(members, found, strict=True):
            if wrong := [name for name, checksum in sums.items() if theirs[name] != checksum]:
                raise TreadleError(
                    f"After the sync at step {update.version}, worker {member.number} has another {wrong[0]} than "
                    f"the trainer ({len(wrong)} of {len(sums)} tensors differ). --sync.dump true writes both sides."
                )
            member.loaded = True
        self._begun = True
        return True

    def _by_collective(self, members: list[_Member], parts: Iterable[Bucket], update: WeightUpdate) -> None:
        self._hold(members, update)
        if self._channel is None or self._channel[0] != members:
            host = self._ray.util.get_node_ip_address()
            store, rendezvous = open_store(host, len(members) + 1)
            joined = [member.actor.join.remote(rendezvous, rank) for rank, member in enumerate(members, 1)]
            self._channel = members, Channel(rendezvous, 0, host, torch.device(self._setups[0].device), store)
            self._answers(members, joined)
        for bucket in parts:
            received = [member.actor.receive.remote(contents(bucket), update.dry) for member in members]
            self._channel[1].send(bucket)
            self._answers(members, received)

    def _through_files(self, members: list[_Member], parts: Iterable[Bucket], update: WeightUpdate) -> None:
        files = []
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            for number, bucket in enumerate(parts):
                # A new name each time, since a network file system may serve what it remembers of an old one.
                files.append(self._scratch.absolute() / f"{time.time_ns()}-{number}.safetensors")
                write_tensors(files[-1], bucket)
            self._hold(members, update)
            self._on_all(members, lambda member: member.actor.read.remote(files, update.dry))
        except OSError as error:
            raise TreadleError(f"The weights cannot go through {self._scratch}: {error}") from None
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _hold(self, members: list[_Member], update: WeightUpdate) -> None:
        self._on_all(members, lambda member: member.actor.hold.remote(_dump_file(update, member, "before")))

    def _on_all(self, members: list[_Member], call: Callable[[_Member], Any]) -> list[Any]:
        return self._answers(members, [call(member) for member in members])

    def _answers(self, members: list[_Member], calls: list[Any]) -> list[Any]:
        deadline = time.monotonic() + self._timeout
        while calls and (late := self._ray.wait(calls, num_returns=len(calls), timeout=0.2)[1]):
            self._check_stop()
            for member, call in zip(members, calls, strict=True):
                if call in late and time.monotonic() > deadline:
                    self._ray.kill(member.actor)  # which ends its call with an error
        return self._ray.get(calls)

    def _replace_dead(self, members: list[_Member]) -> bool:
        """Replace those that have died, and say whether there were any."""
        died = False
        for member in members:
            try:
                self._answers([member], [member.actor.ready.remote()])
            except self._ray.exceptions.RayError:
                self._replace(member)
                died = True
        return died

    def sleep(self) -> None:
        """Workers have devices of their own."""

    def idle_seconds(self) -> float | None:
        members = [member for member in self._members if member.ready]
        with suppress(self._ray.exceptions.RayError):
            return sum(self._on_all(members, lambda member: member.actor.idle_seconds.remote())) / (len(members) or 1)
        return None

    def close(self) -> None:
        with self._lock:
            self._closed, self._channel = True, None
        for member in self._members:
            self._ray.kill(member.actor)


def _dump_file(update: WeightUpdate, member: _Member, moment: str) -> Path | None:
    return update.dump and update.dump / f"worker-{member.number}-{moment}.safetensors"


def _resolve(pending: _Pending, outcome: Completion | TreadleError) -> None:
    if pending.answer.done():  # cancelled
        return
    if isinstance(outcome, TreadleError):
        pending.answer.set_exception(outcome)
    else:
        pending.answer.set_result(outcome)
