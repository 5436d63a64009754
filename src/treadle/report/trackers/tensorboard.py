"""Logs the metrics to TensorBoard, as one event file with each step once."""

import os
import shutil
import struct
import time
from pathlib import Path
from typing import BinaryIO

from treadle.loop.callback import Outcome
from treadle.report import jsonl
from treadle.report.jsonl import JsonObject
from treadle.report.metrics_file import METRICS
from treadle.report.summary import is_training
from treadle.report.trackers.tracker import Tracker


class TensorBoard(Tracker):
    """Writes the event file itself, since the stock writers cannot truncate one, and importing them loads every plugin.

    A checkpoint holds the file's length. Without a length that fits, the file is written anew from metrics.jsonl.
    """

    name = "TensorBoard"
    file: BinaryIO  # opened by `open`

    def __init__(self) -> None:
        self.size = 0  # of the event file at the last checkpoint, in bytes

    def open(self, folder: Path) -> None:
        logs = folder / "tensorboard"
        logs.mkdir(exist_ok=True)
        earlier_files = sorted(logs.glob("events.out.tfevents.*.treadle"))
        partial = logs / ".partial"
        if self.size and earlier_files and earlier_files[-1].stat().st_size >= self.size:
            shutil.copyfile(earlier_files[-1], partial)
            os.truncate(partial, self.size)
            self.file = partial.open("ab")
        else:
            self.file = partial.open("wb")
            self._append(file_version="brain.Event:2")
            self._append(step=0, session_log={"status": "START"})
            for row in jsonl.read(folder / METRICS):
                self.write(row)
        # A TensorBoard that is watching never rereads a file. Given one with a later name, it starts over.
        partial.replace(logs / _next_file_name(earlier_files))
        for path in earlier_files[:-1]:
            path.unlink()
        if earlier_files:  # TensorBoard waits for ever on a file that has gone, but moves on from an empty one
            os.truncate(earlier_files[-1], 0)

    def write(self, row: JsonObject) -> None:
        values = []
        for name, value in jsonl.scalars(row).items():
            if name == "step":
                continue
            tag = name
            if is_training(row) and "/" not in name:
                tag = f"train/{name}"
            values.append({"tag": tag, "simple_value": value})
        self._append(step=row["step"], summary={"value": values})

    def close(self, outcome: Outcome) -> None:
        self.file.close()

    def state_dict(self) -> JsonObject:
        if self.working and not self.file.closed:
            with self.guarded():
                os.fsync(self.file.fileno())
                self.size = self.file.tell()
        if not self.working:  # the file lacks rows, so the next start must write it anew
            return {"size": 0}
        return {"size": self.size}

    def load_state_dict(self, state: JsonObject) -> None:
        self.size = state["size"]

    def _append(self, **fields: object) -> None:
        """Write one event as a TFRecord: its length and its bytes, each followed by a checksum."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

        data = Event(wall_time=time.time(), **fields).SerializeToString()
        length = struct.pack("<Q", len(data))
        length_checksum = struct.pack("<I", masked_crc32c(length))
        data_checksum = struct.pack("<I", masked_crc32c(data))
        self.file.write(length + length_checksum + data + data_checksum)
        self.file.flush()


def _next_file_name(earlier_files: list[Path]) -> str:
    """Return an event file's name with the current time in it, or a later time if an earlier file's name needs that."""
    timestamp = int(time.time())
    for path in earlier_files:
        earlier_timestamp = int(path.name.split(".")[3])
        timestamp = max(timestamp, earlier_timestamp + 1)
    return f"events.out.tfevents.{timestamp:010}.treadle"
