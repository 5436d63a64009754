"""Connecting to Ray, or starting one that never looks beyond this machine."""

import importlib.util
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from treadle.errors import InputError, require
from treadle.internals.ray import staying_local

_LOCAL = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # the first keeps it on loopback
_STORE_BYTES = 200 * 2**20  # weights do not go through the object store


def require_ray() -> None:
    require(importlib.util.find_spec("ray"), "--rollout.workers needs Ray. Install it with: pip install 'treadle[ray]'")


@contextmanager
def connected(address: str | None) -> Iterator[tuple[Any, bool]]:
    """The `ray` module, and whether its cluster is one started here. A caller's own connection is used as it is."""
    with patch.dict(os.environ, {} if address else _LOCAL):
        import ray

        if ray.is_initialized():
            yield ray, False
            return
        with _signals_kept():
            quiet: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
            if address:
                try:
                    ray.init(address, **quiet)
                except (ConnectionError, ValueError, RuntimeError) as error:
                    raise InputError(f"--rollout.ray_address {address}: {str(error).splitlines()[0]}") from None
            else:
                with staying_local():
                    ray.init("local", include_dashboard=False, num_cpus=0, object_store_memory=_STORE_BYTES, **quiet)
        try:
            yield ray, not address
        finally:
            ray.shutdown()


@contextmanager
def _signals_kept() -> Iterator[None]:
    """Keep our handler for SIGTERM. Ray's would exit at once, without a checkpoint."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            restore.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        yield
