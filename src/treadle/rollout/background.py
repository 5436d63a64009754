"""An event loop in a thread of its own, on which rollouts go on while the trainer trains."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, TypeVar

from treadle.errors import TreadleError

T = TypeVar("T")

_POLL_SECONDS = 0.1


class Background:
    def __init__(self, check_stop: Callable[[], None]) -> None:
        self._check_stop, self._loop = check_stop, asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollouts", daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def results(self, futures: Sequence[Future[T]], give_up: Callable[[], bool] = lambda: False) -> list[T] | None:
        """Waits for them all, for the first error, or for a stop. None after `give_up`."""
        while True:
            done, running = wait(futures, _POLL_SECONDS, FIRST_EXCEPTION)
            self._check_stop()
            for future in done:
                future.result()
            if not running:
                return [future.result() for future in futures]
            if not self._thread.is_alive():
                raise TreadleError("A tool or an environment has ended the loop that plays the rollouts.")
            if give_up():
                return None

    def cancel(self) -> None:
        async def everything() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if self._thread.is_alive():
            wait([self.start(everything())], 5)  # an async tool that blocks the loop cannot be cancelled

    def close(self) -> None:
        self.cancel()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(1)
        if not self._thread.is_alive():
            self._loop.close()


class Late(Exception):
    """Users' code has had its time."""


def _ordinary(error: BaseException) -> Exception:
    """asyncio would take SystemExit or CancelledError for its own, and cannot carry StopIteration."""
    return error if isinstance(error, Exception) and not isinstance(error, StopIteration) else RuntimeError(repr(error))


async def call_within(seconds: float, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Users' code, plain or async. A plain function has a thread, which is left behind if it is late."""
    deadline, outcome = time.monotonic() + seconds, Future[Any]()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function(*args, **kwargs))
        except BaseException as error:
            outcome.set_exception(_ordinary(error))

    async def awaited(result: Any) -> Any:
        try:
            return await result
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, GeneratorExit) or (task and task.cancelling()):
                raise
            raise _ordinary(error) from None

    threading.Thread(target=run, daemon=True).start()
    try:
        async with asyncio.timeout(seconds):
            result = await asyncio.wrap_future(outcome)
            return await awaited(result) if inspect.isawaitable(result) else result
    except TimeoutError:
        if time.monotonic() < deadline:  # its own
            raise
        raise Late(f"no answer within {seconds:g} s") from None
