"""Runs a function on a thread that the caller can give up on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(function: Callable[[], T]) -> tuple[Future[T], threading.Thread]:
    """Start `function` on a daemon thread, and return its future result and the thread.

    Unlike a thread of a pool, this one does not keep the process from exiting if the function never returns.
    """
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return future, thread
