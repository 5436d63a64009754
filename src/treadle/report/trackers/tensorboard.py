"""Logs the metrics to TensorBoard, as one event file with each step once."""

import os
import shutil
import struct
import time
from pathlib import Path
from typing import Any

from treadle.loop.callback import Outcome
from treadle.report import jsonl
from treadle.report.metrics_file import METRICS
from treadle.report.summary import is_training
from treadle.report.trackers.tracker import Tracker


class TensorBoard(Tracker):
    """A checkpoint holds the file's length. Without one that fits, the file is written anew from metrics.jsonl.

    The stock writers cannot cut a file back, and importing them loads every plugin.
    """

    name = "TensorBoard"

    def __init__(self) -> None:
        self.size = 0

    def open(self, folder: Path) -> None:
        logs = folder / "tensorboard"
        logs.mkdir(exist_ok=True)
        earlier = sorted(logs.glob("events.out.tfevents.*.treadle"))
        partial = logs / ".partial"
        if self.size and earlier and earlier[-1].stat().st_size >= self.size:
            shutil.copyfile(earlier[-1], partial)
            os.truncate(partial, self.size)
            self.file = partial.open("ab")
        else:
            self.file = partial.open("wb")
            self._append(file_version="brain.Event:2")
            self._append(step=0, session_log={"status": "START"})
            for row in jsonl.read(folder / METRICS):
                self.write(row)
        # A TensorBoard that is watching never rereads a file. Given one with a later name, it starts over.
        stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in earlier)])
        partial.replace(logs / f"events.out.tfevents.{stamp:010}.treadle")
        for path in earlier[:-1]:
            path.unlink()
        if earlier:  # it waits for ever on a file that has gone, but moves on from an empty one
            os.truncate(earlier[-1], 0)

    def write(self, row: dict[str, Any]) -> None:
        group = "train/" if is_training(row) else ""
        values = [
            {"tag": name if "/" in name else group + name, "simple_value": value}
            for name, value in jsonl.scalars(row).items()
            if name != "step"
        ]
        self._append(step=row["step"], summary={"value": values})

    def close(self, outcome: Outcome) -> None:
        self.file.close()

    def state_dict(self) -> dict[str, Any]:
        if self.working and not self.file.closed:
            with self.guarded():
                os.fsync(self.file.fileno())
                self.size = self.file.tell()
        return {"size": self.size if self.working else 0}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.size = state["size"]

    def _append(self, **fields: Any) -> None:
        """One event as a TFRecord: its length and its bytes, each followed by a checksum."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

        data = Event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        self.file.write(b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))
        self.file.flush()
