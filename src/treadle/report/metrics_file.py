"""Writes metrics.jsonl, which has each step once, and events.jsonl, which has the events of every start."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from treadle.errors import TreadleError
from treadle.loop.callback import Callback, Event
from treadle.report import jsonl
from treadle.report.events import EVENTS

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"


class MetricsFile(Callback):
    """A checkpoint holds the length of metrics.jsonl, and a resume cuts the file back to it."""

    def __init__(self) -> None:
        self.size = 0
        self.unwritten: list[bytes] = []  # events that a full disk refused

    def on_start(self, trainer: Trainer) -> None:
        self.folder = trainer.folder
        with _appending(self.folder / METRICS) as file:
            if not _ends_a_line(file, self.size):
                logger.warning("%s has changed since the checkpoint, so rows may be missing.", self.folder / METRICS)
                self.size = _size_through(file, trainer.state.step)
            file.truncate(self.size)

    def on_row(self, row: dict[str, Any]) -> None:
        with _appending(self.folder / METRICS) as file:
            file.write(jsonl.encode(row))
            file.flush()
            self.size = file.tell()

    def on_event(self, event: Event) -> None:
        fields = {key: value for key, value in asdict(event).items() if key != "name" or value}
        self.unwritten.append(jsonl.encode({"time": round(time.time(), 3), **fields}))
        # The event may be the report of a full disk, which a second error would hide.
        with suppress(TreadleError):
            with _appending(self.folder / EVENTS) as file:
                torn = not _ends_a_line(file, file.tell())
                file.write(b"\n" * torn + b"".join(self.unwritten))
            self.unwritten.clear()

    def state_dict(self) -> dict[str, Any]:
        with _appending(self.folder / METRICS) as file:
            os.fsync(file.fileno())
        return {"size": self.size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = state["size"]


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("a+b") as file:
            yield file
    except OSError as error:
        raise TreadleError(
            f"Cannot write {path}: {error.strerror}. Free some space or fix the disk, "
            "then run the same command to continue from the last checkpoint."
        ) from error


def _ends_a_line(file: BinaryIO, size: int) -> bool:
    if size == 0:
        return True
    file.seek(size - 1)
    return file.read(1) == b"\n"


def _size_through(file: BinaryIO, step: int) -> int:
    """The length of the whole rows up to and including `step`."""
    size = file.seek(0)
    for line in file:
        if not line.endswith(b"\n") or (jsonl.decode(line) or {}).get("step", 0) > step:
            break
        size += len(line)
    return size
