"""The private names of the `datasets` library that treadle uses."""

from typing import Any


def fingerprint_of(dataset: Any) -> str:
    """Return the hash that a `datasets.Dataset` keeps of its content. Reading it reads no row."""
    return str(dataset._fingerprint)
