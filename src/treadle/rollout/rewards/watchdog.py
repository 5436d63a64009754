"""The watchdog, which ends a call of a reward function at its time limit or when the run is asked to stop.

A function runs on the main thread, because many use `signal.alarm`, as math-verify does. The watchdog takes the
mildest step that ends the call:

1. It raises an exception inside the function. The run then fails or stops, and saves, as it does anywhere else.
2. If the function is in compiled code, where no exception can reach it, the watchdog ends the process. That is safe,
   because the same command continues the run after any kill.

Where the main thread is not available, the function runs on a thread of its own, which the watchdog leaves behind.
"""

import asyncio
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import NoReturn, TypeVar

from treadle.errors import Stopped
from treadle.loop.callback import Callback, Outcome
from treadle.loop.state import State
from treadle.loop.trainer import Trainer
from treadle.signals import reading_stop_signals
from treadle.threads import in_thread

T = TypeVar("T")

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2  # The watchdog checks the call this often.
_CATCHES_ALLOWED = 3  # A function may catch this many interruptions before it gets one that it cannot catch.
_STUCK_SECONDS = 5.0  # A call that outlasts its interruption by this long is stuck. Schedulers often kill after 30 s.
_GRACE_SECONDS = 30.0  # The process is ended this long after the time limit.
_LONGEST_TIMER_SECONDS = 1e8  # `faulthandler` refuses an infinite time.


class Overdue(BaseException):
    """The time limit has passed. This is not an `Exception`, so that the function's own handlers let it through."""

    def __init__(self, frames: list[FrameType]) -> None:
        self.variables: list[object] = []  # the values of the function's local variables, innermost first
        for frame in frames:
            self.variables.extend(frame.f_locals.values())


class Watchdog(Callback):
    """Runs reward functions within a time limit, on the first rank.

    As one of a trainer's callbacks, it saves the run and closes `resources` before it ends the process at a stop
    signal.
    """

    def __init__(self, resources: ExitStack | None = None) -> None:
        self._resources = resources or ExitStack()
        self._trainer: Trainer | None = None

    def on_start(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def on_end(self, state: State, outcome: Outcome) -> None:
        self._trainer = None

    def run(self, work: Callable[[], T], *, seconds: float, check_stop: Callable[[], None], stuck_message: str) -> T:
        """Return `work()`. Raise `Overdue` once it has taken `seconds`, or whatever `check_stop` raises meanwhile.

        If `work` is overdue and cannot be interrupted, `stuck_message` is logged before the process is ended.
        """
        check_stop()
        call = _Call(seconds, check_stop)
        if not _can_use_main_thread():
            return _run_on_own_thread(work, call)
        try:
            with self._watching(call, stuck_message):
                return _enter(work)
        finally:
            # A function that caught its interruption may have returned, but that result is not its true one.
            if call.interruptions:
                raise call.interruptions[0]

    @contextmanager
    def _watching(self, call: "_Call", stuck_message: str) -> Iterator[None]:
        """Check the main thread's call at every tick. A tick is a SIGVTALRM, since SIGALRM is the function's to use."""
        done = threading.Event()
        tracer = sys.gettrace()
        with reading_stop_signals() as read_stop_signal:
            signal.signal(signal.SIGVTALRM, call.on_tick)
            # Code that holds the GIL keeps the watchdog's thread from running, so two timers that need no GIL stand
            # in for it. One sends the ticks, which a regex search takes. The other ends the process with its stacks.
            signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
            exit_seconds = min(call.seconds + _GRACE_SECONDS, _LONGEST_TIMER_SECONDS)
            faulthandler.dump_traceback_later(exit_seconds, exit=True, file=2)
            _, thread = in_thread(partial(self._watch, call, done, read_stop_signal, stuck_message))
            try:
                yield
            finally:
                done.set()
                sys.settrace(tracer)
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                faulthandler.cancel_dump_traceback_later()
                # A last tick may be on its way, and by default it would end the process.
                signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
                thread.join()  # This never returns if the thread has begun to end the process.

    def _watch(
        self,
        call: "_Call",
        done: threading.Event,
        read_stop_signal: Callable[[], signal.Signals | None],
        stuck_message: str,
    ) -> None:
        """Send ticks to the main thread until the call is `done`, and act if the call turns out to be stuck."""
        main_thread = threading.main_thread().ident
        assert main_thread is not None
        stop_signal = None
        stop_time = 0.0
        reported = False
        while not done.wait(_TICK_SECONDS):
            signal.pthread_kill(main_thread, signal.SIGVTALRM)
            now = time.monotonic()
            if now > call.deadline + _STUCK_SECONDS and not reported:
                logger.error("%s It cannot be interrupted, so the process will be ended.", stuck_message)
                reported = True
            if self._trainer is None:
                continue
            if stop_signal is None:
                stop_signal = read_stop_signal() or self._trainer.stop_signal
                stop_time = now
            elif now > stop_time + _STUCK_SECONDS:
                self._save_and_exit(self._trainer, stop_signal)

    def _save_and_exit(self, trainer: Trainer, stop_signal: signal.Signals) -> NoReturn:
        """End the process as a stop signal does, although the main thread cannot take part."""
        faulthandler.cancel_dump_traceback_later()  # The function's time limit must not cut the save short.
        try:
            # The other ranks are waiting in `decide` for the rewards. They get a stop instead.
            with suppress(Stopped):
                trainer.ranks.decide(_raise_stopped)
            trainer.stop_while_stuck(stop_signal)
            self._resources.close()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(128 + stop_signal)


class _Call:
    """The time limit of one call, and the exceptions that have been raised in it to end it."""

    def __init__(self, seconds: float, check_stop: Callable[[], None]) -> None:
        self.seconds = seconds
        self.deadline = time.monotonic() + seconds
        self.interruptions: list[BaseException] = []
        self._check_stop = check_stop

    def check(self, frames: list[FrameType]) -> None:
        """Raise an exception if the call, whose stack is `frames`, has to end."""
        self._check_stop()
        if time.monotonic() > self.deadline:
            raise Overdue(frames)

    def on_tick(self, number: int, frame: FrameType | None) -> None:
        """Check the call from a signal handler, so that any exception is raised inside the function."""
        frames = _frames_of_work(frame)
        if not frames:
            return
        try:
            self.check(frames)
        except BaseException as interruption:
            self.interruptions.append(interruption)
            if len(self.interruptions) > _CATCHES_ALLOWED:
                _raise_again_at_next_line(frames, interruption)
            raise


def _can_use_main_thread() -> bool:
    """Return whether a function can run on the main thread and be interrupted there by a signal."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        return False
    # In a notebook the main thread runs an event loop, and cannot run a second one for async functions.
    return asyncio._get_running_loop() is None


def _run_on_own_thread(work: Callable[[], T], call: _Call) -> T:
    """Run `work` on a new thread, and check the call from this one. If the check raises, that thread keeps running."""
    future, thread = in_thread(partial(_enter, work))
    assert thread.ident is not None
    while not wait([future], _TICK_SECONDS).done:
        innermost = sys._current_frames().get(thread.ident)
        call.check(_frames_of_work(innermost))
    return future.result()


def _enter(work: Callable[[], T]) -> T:
    """Call `work`. On a stack, this function's frame marks where the watchdog's code ends and the work begins."""
    return work()


def _frames_of_work(innermost: FrameType | None) -> list[FrameType]:
    """Return the stack from `innermost` out to `_enter`, or no frames if the work is not what is running."""
    frames = []
    frame = innermost
    while frame is not None:
        frames.append(frame)
        if frame.f_code is _enter.__code__:
            return frames
        if frame.f_code.co_filename == __file__:
            break
        frame = frame.f_back
    return []


def _raise_again_at_next_line(frames: list[FrameType], interruption: BaseException) -> None:
    """Break a retry loop with a bare `except`, which catches what its body raises but not what its handler raises."""

    def trace(frame: FrameType, event: str, argument: object) -> None:
        if event == "line":
            raise interruption

    for frame in frames:
        frame.f_trace = trace
    sys.settrace(lambda *_: None)  # A frame's own trace function is called only while tracing is on.


def _raise_stopped() -> None:
    raise Stopped
