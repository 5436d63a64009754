"""Looks after the `--out` folder: its lock, the run.json that marks it as a run, and the checkpoint to resume from."""

import json
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from filelock import FileLock, Timeout

from treadle.checkpoint.format import Checkpoint
from treadle.checkpoint.marker import MARKER, Marker, is_run, read_marker
from treadle.checkpoint.migration import FORMAT
from treadle.checkpoint.store import Store
from treadle.checkpoint.sweep_record import is_sweep
from treadle.distributed.ranks import ALONE, Ranks
from treadle.errors import InputError, require
from treadle.files import write_atomically

_VISIBLE_SECONDS = 90  # a network file system may remember for a minute that a file was not there

# A run writes these. A folder that has any of them, but no marker, is somebody else's.
_RUN_FILES = ("config.yaml", "metrics.jsonl", "events.jsonl", "summary.json", "run.log")
_RUN_FOLDERS = (
    "checkpoints",
    "model",
    "adapter",
    "base",
    "tokenizer",
    "rollouts",
    "filtered",
    "sync",
    "tensorboard",
    "profile",
)


class RunFolder(ExitStack):
    """A run's folder, which stays locked until this context ends. Every rank has one, and only the first rank's writes.

    `open` locks an existing run, but only `claim` makes a new folder, so a refused command leaves none behind.
    """

    def __init__(self, path: Path, ranks: Ranks = ALONE) -> None:
        super().__init__()
        self.path = path
        self.store = Store(path)
        self.checkpoint: Checkpoint | None = None  # the one to resume from
        self.damaged: dict[int, str] = {}  # what is wrong with each later checkpoint, by its step
        self._ranks = ranks
        self._marker = Marker(treadle_format=FORMAT, task=None, saved=False, finished=None, best=None, exported=None)
        self._locked = False

    def open(self) -> None:
        """If the folder holds a run, lock it and find the checkpoint to resume from. Every rank must call this."""
        marker = self._ranks.run_on_first(self._lock_existing_run)
        if marker is None:
            return
        self._marker = marker
        self._ranks.run_on_all(self._wait_until_visible)
        self.checkpoint, self.damaged = self.store.newest(self._ranks)
        if self.checkpoint is None and marker["saved"]:
            raise InputError(
                f"The checkpoints of {self.path} are gone, and starting over would overwrite its results. "
                f"Restore {self.store.folder}, or start again with another --out."
            )

    def _lock_existing_run(self) -> Marker | None:
        """Lock the run in the folder and return its marker. Return None if the folder is free for a new run."""
        require(self.path.is_dir() or not self.path.exists(), f"--out {self.path} is a file. Name a folder.")
        require(not is_sweep(self.path), f"--out {self.path} holds a sweep. Name another folder for a single run.")
        if not is_run(self.path):
            taken = [name for name in (MARKER, *_RUN_FILES, *_RUN_FOLDERS) if (self.path / name).exists()]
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
        """Make and lock the folder if the run is new, and mark the run as unfinished. Every rank must call this."""
        self._ranks.run_on_first(self._claim_on_first_rank)
        self._ranks.run_on_all(self._wait_until_visible)

    def _claim_on_first_rank(self) -> None:
        if not self._locked:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self._lock()
            except OSError as error:
                raise InputError(f"--out {self.path} cannot be written: {error.strerror}.") from None
            require(not is_run(self.path), f"Another run has just begun in {self.path}. Name another --out.")
        self.mark(finished=None, exported=None)
        self.store.clear_scratch()

    def _wait_until_visible(self) -> None:
        """Wait until this rank sees the file that marks the folder as a run, since all ranks must share the folder."""
        deadline = time.monotonic() + _VISIBLE_SECONDS
        while not is_run(self.path):
            require(
                time.monotonic() < deadline,
                f"Rank {self._ranks.rank} cannot see {self.path}. Put --out on a disk that all machines share.",
            )
            time.sleep(0.5)

    @property
    def finished(self) -> bool:
        """Whether the final evaluation and the export were completed for the newest checkpoint."""
        if self.checkpoint is None or self.damaged:
            return False
        return self._marker["finished"] == self.checkpoint.step

    @property
    def best_step(self) -> int | None:
        return self._marker["best"]

    def mark(self, **facts: Unpack[Marker]) -> None:
        """Set these keys of the marker. The first rank writes run.json if that changes it, or if it is missing."""
        before = self._marker
        self._marker = before | facts
        if not self._ranks.first:
            return
        file = self.path / MARKER
        if self._marker != before or not file.exists():
            write_atomically(file, json.dumps(self._marker))

    def _lock(self) -> None:
        try:
            self.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}. Wait for it, stop it, or name another --out."
            ) from None
        self._locked = True
