"""Hands a model the rows of `treadle predict` a block at a time, and shows how far it has come."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")

_ROWS_AT_ONCE = 1024


def in_blocks(rows: Sequence[T]) -> Iterator[Sequence[T]]:
    """Yield the rows in consecutive blocks, with a progress bar on a terminal."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for start in progress.track(range(0, len(rows), _ROWS_AT_ONCE), description="Predicting"):
            yield rows[start : start + _ROWS_AT_ONCE]
