"""The private names of Ray that treadle uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def staying_local() -> Iterator[None]:
    """A Ray that is started inside the block listens on loopback, and asks nothing of any other machine."""
    with (
        # Ray's API server asks the clouds' metadata addresses where it is, even with reporting off.
        patch("ray._private.node.Node.start_api_server"),
        # Ray reads the environment variable for this only when it is first imported.
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        yield
