"""The `--out` folder: its lock, the run.json that marks it as a treadle run, and the checkpoint to resume from."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.migration import FORMAT, migrate_marker
from treadle.checkpoint.store import Store
from treadle.distributed.ranks import ALONE, Ranks
from treadle.errors import InputError, require
from treadle.files import write_atomically

MARKER = "run.json"
_VISIBLE_SECONDS = 90  # a network file system may remember for a minute that a file was not there
# What a run writes. A folder that has any of these, but no marker, is somebody else's.
_NAMES = (
    *("config.yaml", "metrics.jsonl", "events.jsonl", "summary.json", "run.log"),
    *("checkpoints", "model", "adapter", "base", "tokenizer", "rollouts", "filtered", "sync", "tensorboard", "profile"),
)


class RunFolder(ExitStack):
    """Holds the folder's lock as a context. Every rank has one, and only the first rank's writes.

    `open` locks an existing run, but only `claim` makes a new folder, so a refused command leaves none behind.
    """

    def __init__(self, path: Path, ranks: Ranks = ALONE) -> None:
        super().__init__()
        self.path, self.store, self._ranks = path, Store(path), ranks
        self.checkpoint: Checkpoint | None = None  # the one to resume from
        self.damaged: dict[int, str] = {}
        self._marker: dict[str, Any] = {
            "treadle_format": FORMAT,
            "task": None,
            "saved": False,
            "finished": None,
            "best": None,
            "exported": None,
        }
        self._locked = False

    def open(self) -> None:
        marker = self._ranks.decide(self._open)
        if marker is not None:
            self._marker = marker
            self._require_shared()
            self.checkpoint, self.damaged = self.store.newest(self._ranks)
            require(
                self.checkpoint or not marker["saved"],
                f"The checkpoints of {self.path} are gone, and starting over would overwrite its results. "
                f"Restore {self.store.folder}, or start again with another --out.",
            )

    def _open(self) -> dict[str, Any] | None:
        require(self.path.is_dir() or not self.path.exists(), f"--out {self.path} is a file. Name a folder.")
        if not is_run(self.path):
            taken = [name for name in (MARKER, *_NAMES) if (self.path / name).exists()]
            require(
                not taken,
                f"--out {self.path} holds {', '.join(taken)}, but is not a treadle run, and nothing there will be "
                "overwritten. Name another folder.",
            )
            return None
        try:
            self._lock()
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be written: {error.strerror}. Copy it elsewhere.") from None
        return read_marker(self.path)

    def claim(self) -> None:
        self._ranks.decide(self._claim)
        self._require_shared()

    def _require_shared(self) -> None:
        def look() -> None:
            deadline = time.monotonic() + _VISIBLE_SECONDS
            while not is_run(self.path):
                require(
                    time.monotonic() < deadline,
                    f"Rank {self._ranks.rank} cannot see {self.path}. Put --out on a disk that all machines share.",
                )
                time.sleep(0.5)

        self._ranks.each(look)

    def _claim(self) -> None:
        if not self._locked:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock()
            except OSError as error:
                raise InputError(f"--out {self.path} cannot be written: {error.strerror}.") from None
            require(not is_run(self.path), f"Another run has just begun in {self.path}. Name another --out.")
        self.mark(finished=None, exported=None)
        self.store.clear_scratch()

    @property
    def finished(self) -> bool:
        """Whether the final evaluation and export were completed for the newest checkpoint."""
        return self.checkpoint is not None and not self.damaged and self._marker["finished"] == self.checkpoint.step

    @property
    def best_step(self) -> int | None:
        return self._marker["best"]

    def mark(self, **facts: Any) -> None:
        before, self._marker = self._marker, self._marker | facts
        if self._ranks.first and (before != self._marker or not (self.path / MARKER).exists()):
            write_atomically(self.path / MARKER, json.dumps(self._marker))

    def _lock(self) -> None:
        try:
            self.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, stop it, or name another --out."
            ) from None
        self._locked = True


def read_marker(path: Path) -> dict[str, Any]:
    """Return the run.json of the run in this folder."""
    return migrate_marker(json.loads((path / MARKER).read_text()), path)


def best_step(path: Path) -> int | None:
    """The best step by run.json. A checkpoint's own record of it misses any evaluation after that checkpoint."""
    return read_marker(path)["best"]


def exported_step(path: Path) -> int | None:
    """The step whose weights are in model/, if the run finished with an earlier one than its last."""
    return read_marker(path)["exported"]


def is_run(path: Path) -> bool:
    try:
        return "treadle_format" in json.loads((path / MARKER).read_text())
    except (OSError, ValueError, TypeError):
        return False
