"""Writes metrics.jsonl, which has each step once, and events.jsonl, which has the events of every start."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from treadle.errors import TreadleError
from treadle.loop.callback import Callback, Event
from treadle.report import jsonl
from treadle.report.events import EVENTS
from treadle.report.jsonl import JsonObject

if TYPE_CHECKING:
    from treadle.loop.trainer import Trainer

logger = logging.getLogger(__name__)

METRICS = "metrics.jsonl"


class MetricsFile(Callback):
    """Appends rows and events. A checkpoint holds the length of metrics.jsonl, and a resume truncates it to that."""

    folder: Path  # the run's folder, known from `on_start`

    def __init__(self) -> None:
        self.size = 0  # of metrics.jsonl, in bytes
        self.unwritten: list[bytes] = []  # events that a full disk refused

    def on_start(self, trainer: Trainer) -> None:
        self.folder = trainer.folder
        path = self.folder / METRICS
        with _appending(path) as file:
            if not _ends_a_line(file, self.size):
                logger.warning("%s has changed since the checkpoint, so rows may be missing.", path)
                self.size = _size_through(file, trainer.state.step)
            file.truncate(self.size)

    def on_row(self, row: JsonObject) -> None:
        with _appending(self.folder / METRICS) as file:
            file.write(jsonl.encode(row))
            file.flush()
            self.size = file.tell()

    def on_event(self, event: Event) -> None:
        row = {"time": round(time.time(), 3), **asdict(event)}
        if not event.name:
            del row["name"]
        self.unwritten.append(jsonl.encode(row))
        # The event may be the report of a full disk, which a second error would hide.
        with suppress(TreadleError):
            with _appending(self.folder / EVENTS) as file:
                lines = b"".join(self.unwritten)
                if not _ends_a_line(file, file.tell()):  # an earlier write was cut short
                    lines = b"\n" + lines
                file.write(lines)
            self.unwritten.clear()

    def state_dict(self) -> JsonObject:
        with _appending(self.folder / METRICS) as file:
            os.fsync(file.fileno())
        return {"size": self.size}

    def load_state_dict(self, state: JsonObject) -> None:
        self.size = state["size"]


@contextmanager
def _appending(path: Path) -> Iterator[BinaryIO]:
    """Open a file to append to and read, and turn an `OSError` into an error that says what to do."""
    try:
        with path.open("a+b") as file:
            yield file
    except OSError as error:
        raise TreadleError(
            f"Cannot write {path}: {error.strerror}. Free some space or fix the disk, "
            "then run the same command to continue from the last checkpoint."
        ) from error


def _ends_a_line(file: BinaryIO, size: int) -> bool:
    """Return whether the first `size` bytes of the file are whole lines."""
    if size == 0:
        return True
    file.seek(size - 1)
    return file.read(1) == b"\n"


def _size_through(file: BinaryIO, step: int) -> int:
    """Return the length in bytes of the complete rows up to and including `step`."""
    file.seek(0)
    size = 0
    for line in file:
        if not line.endswith(b"\n"):
            break
        row = jsonl.decode(line) or {}
        if row.get("step", 0) > step:
            break
        size += len(line)
    return size
