"""Handles the signals that ask a process to stop."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def stop_signals() -> list[signal.Signals]:
    """Return SIGTERM and SIGINT, and also SIGHUP (a closed terminal) unless that is ignored, as under nohup."""
    signals = [signal.SIGTERM, signal.SIGINT]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


@contextmanager
def stop_signals_to(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Send the stop signals to `handler` within the block. In any thread but the main one, this does nothing."""
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # Python lets no other thread set a handler
        for number in stop_signals():
            previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)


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
            numbers = os.read(reading, 1 << 16)  # Python writes one byte for each signal
        except BlockingIOError:
            return None
        for stop_signal in stop_signals():
            if stop_signal in numbers:
                return stop_signal
        return None

    previous_descriptor = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield read
    finally:
        signal.set_wakeup_fd(previous_descriptor)
        os.close(reading)
        os.close(writing)
