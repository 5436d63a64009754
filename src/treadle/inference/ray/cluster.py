"""Connects to a Ray cluster, or starts a local one that never looks beyond this machine."""

import importlib.util
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from unittest.mock import patch

from treadle.errors import InputError, require
from treadle.internals.ray import staying_local

_LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this keeps Ray on loopback on any system.
    "RAY_USAGE_STATS_ENABLED": "0",
}
_OBJECT_STORE_BYTES = 200 * 2**20  # The store can be small, because no weights go through it.


def require_ray() -> None:
    require(importlib.util.find_spec("ray"), "--rollout.workers needs Ray. Install it with: pip install 'treadle[ray]'")


@contextmanager
def connected(address: str | None) -> Iterator[tuple[ModuleType, bool]]:
    """Connect to the cluster at `address`, or with None start one. Yield the `ray` module, and whether one was started.

    If the user's program has connected to Ray already, that connection is used as it is.
    """
    with patch.dict(os.environ, {} if address else _LOCAL_VARIABLES):
        import ray

        if ray.is_initialized():
            yield ray, False
            return
        with _keeping_sigterm_handler():
            if address:
                _join_cluster(ray, address)
            else:
                _start_local_cluster(ray)
        try:
            yield ray, not address
        finally:
            ray.shutdown()


def _join_cluster(ray: ModuleType, address: str) -> None:
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"--rollout.ray_address {address}: {str(error).splitlines()[0]}") from None


def _start_local_cluster(ray: ModuleType) -> None:
    with staying_local():
        ray.init(
            "local",
            include_dashboard=False,
            num_cpus=0,
            object_store_memory=_OBJECT_STORE_BYTES,
            log_to_driver=False,
            logging_level=logging.ERROR,
        )


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Put our handler for SIGTERM back after the block. Ray's own would exit at once, without a checkpoint."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        yield
