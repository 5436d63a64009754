"""The rollout backend that samples on Ray workers or a server, and can do so while the trainer trains."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count, groupby
from typing import Any, Literal

from treadle.distributed.ranks import Ranks
from treadle.inference.gap import GapCheck
from treadle.inference.requests import Completion, Request, Sampling
from treadle.inference.service import InferenceService
from treadle.inference.sync import WeightSync
from treadle.loop.state import State
from treadle.rollout.backends.backend import Wait
from treadle.rollout.background import BackgroundLoop
from treadle.rollout.dialogue import Dialogue, Generate
from treadle.rollout.rollout import Rollout

_HEARTBEAT_SECONDS = 5  # The waiting ranks hear from the first rank this often, so that they do not time out.
_NO_GROUP = -1  # the group number of a request that belongs to no rollout

_Status = Literal["done", "needs weights", "running"]


class RemoteBackend:
    """A `RolloutBackend` that sends requests to an `InferenceService`. Only the first rank has a service to call."""

    lockstep = False

    def __init__(
        self,
        *,
        service: InferenceService,
        weight_sync: WeightSync,
        gap_check: GapCheck | None,
        background: BackgroundLoop,
        ranks: Ranks,
        state: State,
        server_sleeps: bool,
    ) -> None:
        self._service = service
        self._weight_sync = weight_sync
        self._gap_check = gap_check
        self._background = background
        self._ranks = ranks
        self._state = state
        self._server_sleeps = server_sleeps
        self._synced_version: tuple[int, int] | None = None  # the version of the weights that the service has
        self._group_numbers = count()
        self._uncollected: set[Future[list[Rollout]]] = set()  # what was started, and has not been waited for
        # These hold the times that `metrics` reports.
        self._measured_at = time.perf_counter()
        self._trainer_idle_seconds = 0.0  # since `_measured_at`
        self._sampler_idle_seconds = 0.0  # the service's total at `_measured_at`

    def start(self, dialogues: Sequence[Dialogue], sampling: Sampling) -> Wait:
        futures = []
        if self._ranks.first:
            futures.append(self._background.start(self._run(dialogues, sampling)))
        self._uncollected.update(futures)

        def wait(meanwhile: Callable[[], None]) -> None:
            began = time.perf_counter()
            self._wait_for(futures, send_weights=self._send_and_check_weights, meanwhile=meanwhile)
            self._uncollected.difference_update(futures)
            self._trainer_idle_seconds += time.perf_counter() - began

        return wait

    async def _run(self, dialogues: Sequence[Dialogue], sampling: Sampling) -> list[Rollout]:
        async def generate(group_number: int, requests: Sequence[Request]) -> list[Completion]:
            completions = [self._service.generate(request, sampling, group_number) for request in requests]
            return await asyncio.gather(*completions)

        # A group's requests carry one number, so that they go to one worker, which computes their prompt once.
        generators: list[Generate] = []
        for _, group in groupby(dialogues, key=lambda dialogue: dialogue.spec.group):
            generate_for_group = partial(generate, next(self._group_numbers))
            generators.extend(generate_for_group for _ in group)

        # All dialogues begin first, so that their first requests leave together and the sampler sees what they share.
        await asyncio.gather(*(dialogue.begin() for dialogue in dialogues))
        runs = [dialogue.run(generator) for dialogue, generator in zip(dialogues, generators, strict=True)]
        return await asyncio.gather(*runs)

    def _wait_for(
        self,
        futures: Sequence[Future[Any]],
        *,
        send_weights: Callable[[], None],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Wait on all ranks until the first rank's futures are done. Send the weights if the service loses them."""
        while True:
            status = self._ranks.run_on_first(partial(self._poll, futures, meanwhile))
            if status == "done":
                return
            if status == "needs weights":  # A new worker has replaced a dead one, or the server has restarted.
                send_weights()

    def _poll(self, futures: Sequence[Future[Any]], meanwhile: Callable[[], None]) -> _Status:
        """Wait on the first rank until the futures are done, the service needs weights, or a heartbeat is due."""
        heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
        while not self._background.poll(futures):
            meanwhile()
            if self._service.lacks_weights():
                return "needs weights"
            if time.monotonic() > heartbeat:
                return "running"
        return "done"

    def sync_weights(self) -> None:
        if self._gap_check is not None:
            self._gap_check.check_last_step()
        if self._synced_version != self._trainer_version():
            self._send_and_check_weights()

    def _trainer_version(self) -> tuple[int, int]:
        """Return the step and the count of updates. The step is not enough: testing loads the best step's weights."""
        return self._state.step, self._weight_sync.engine.updates

    def _send_weights(self) -> None:
        self._weight_sync.push(self._state.step)

    def _send_and_check_weights(self) -> None:
        """Send the trainer's weights, and compare a server's log-probs with the trainer's."""
        self._send_weights()
        self._synced_version = self._trainer_version()
        if self._gap_check is not None:
            self._gap_check.after_sync(self._sample)

    def _sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Sample outside any dialogue, and return the completions on all ranks."""
        futures = []
        if self._ranks.first:
            for request in requests:
                futures.append(self._background.start(self._service.generate(request, sampling, _NO_GROUP)))
        self._wait_for(futures, send_weights=self._send_weights)
        return self._ranks.run_on_first(lambda: [future.result() for future in futures])

    def sleep(self) -> None:
        if self._server_sleeps:
            self._ranks.run_on_first(lambda: self._service.sleep())
            self._synced_version = None

    def metrics(self) -> dict[str, float]:
        return self._ranks.run_on_first(self._measure)

    def _measure(self) -> dict[str, float]:
        now = time.perf_counter()
        elapsed = now - self._measured_at
        finished = [future for future in self._uncollected if future.done() and not future.exception()]
        metrics = {
            "speed/queue": sum(len(future.result()) for future in finished),
            "speed/trainer_idle": self._trainer_idle_seconds / elapsed,
        }
        sampler_idle_seconds = self._service.idle_seconds()
        if sampler_idle_seconds is not None:
            newly_idle = max(sampler_idle_seconds - self._sampler_idle_seconds, 0)
            metrics["speed/sampler_idle"] = min(newly_idle / elapsed, 1)

        self._measured_at = now
        self._trainer_idle_seconds = 0.0
        self._sampler_idle_seconds = sampler_idle_seconds or 0.0
        return metrics

    def cancel(self) -> None:
        self._background.cancel()
        self._uncollected.clear()
