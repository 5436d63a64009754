"""Taking over the signals that ask a process to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def stop_signals() -> list[signal.Signals]:
    """SIGTERM, SIGINT, and SIGHUP (a closed terminal) unless it is ignored, as under nohup."""
    hangup = [signal.SIGHUP] if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    return [signal.SIGTERM, signal.SIGINT, *hangup]


@contextmanager
def stop_signals_to(handler: Callable[[int, object], None]) -> Iterator[None]:
    """The stop signals go to `handler` for a while. Only the main thread can do that; any other does nothing."""
    numbers = stop_signals() if threading.current_thread() is threading.main_thread() else []
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


@contextmanager
def reading_stop_signals() -> Iterator[Callable[[], signal.Signals | None]]:
    """Yield a function that returns a stop signal which has arrived since its last call, or else None.

    Another thread can call it while the main thread is in compiled code, where Python's signal handlers cannot run.
    Only the main thread can enter this context.
    """
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    os.set_blocking(writing, False)

    def read() -> signal.Signals | None:
        try:
            numbers = os.read(reading, 1 << 16)  # one byte for each signal
        except BlockingIOError:
            return None
        for stop_signal in stop_signals():
            if stop_signal in numbers:
                return stop_signal
        return None

    before = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield read
    finally:
        signal.set_wakeup_fd(before)
        os.close(reading)
        os.close(writing)
