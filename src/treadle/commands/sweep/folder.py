"""Looks after a sweep's `--out` folder: its lock, its record, sweep.json, and the winner's result at its top."""

import json
import os
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from treadle.checkpoint.history import RESULT_FOLDERS
from treadle.checkpoint.marker import MARKER
from treadle.checkpoint.sweep_record import SweepRecord, TrialRecord, is_sweep, read_sweep, write_sweep
from treadle.errors import InputError, require
from treadle.files import write_atomically
from treadle.model.weights.folder import is_intact
from treadle.model.weights.publish import publish
from treadle.report import jsonl
from treadle.report.metrics_file import METRICS

RANKING = "sweep.json"
TRIAL_PREFIX = "trial-"


@dataclass(frozen=True)
class TrialResult:
    """One line of a sweep's ranking, and of sweep.json."""

    settings: dict[str, Any]  # the values of the grid's flags
    folder: Path
    steps: int  # how many the trial has trained
    value: float | None  # its latest score, or None if it has failed or has none yet


class SweepFolder(ExitStack):
    """A sweep's folder, which stays locked until this context ends.

    `open` locks an existing sweep, but only `claim` makes a new folder, so a refused command leaves none behind.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path

    def open(self) -> SweepRecord | None:
        """Lock the sweep in the folder and return its record. Return None if the folder is free for a new sweep."""
        require(self.path.is_dir() or not self.path.exists(), f"--out {self.path} is a file. Name a folder.")
        if is_sweep(self.path):
            self._lock()
            return read_sweep(self.path)
        taken = []
        for pattern in (MARKER, METRICS, RANKING, *RESULT_FOLDERS, f"{TRIAL_PREFIX}*"):
            taken += sorted(path.name for path in self.path.glob(pattern))
        require(
            not taken,
            f"--out {self.path} holds {', '.join(taken[:3])}, but is not a sweep, and nothing there will be "
            "overwritten. Name another folder.",
        )
        return None

    def claim(self) -> None:
        """Make and lock the folder of a new sweep."""
        self._lock()
        require(not is_sweep(self.path), f"Another sweep has just begun in {self.path}. Name another --out.")

    def _lock(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.enter_context(FileLock(self.path / ".lock", timeout=0))
        except Timeout:
            raise InputError(
                f"Another sweep is using {self.path}. Wait for it, stop it, or name another --out."
            ) from None
        except OSError as error:
            raise InputError(f"--out {self.path} cannot be written: {error.strerror}.") from None

    def save(self, record: SweepRecord) -> None:
        """Write the record, and then sweep.json, which follows from it."""
        write_sweep(self.path, record)
        rows = [{**vars(trial), "folder": str(trial.folder)} for trial in self.ranking(record)]
        write_atomically(self.path / RANKING, json.dumps(rows, indent=2) + "\n")

    def ranking(self, record: SweepRecord) -> list[TrialResult]:
        return [
            TrialResult(settings=trial.settings, folder=self.path / trial.name, steps=trial.steps, value=trial.value)
            for trial in record.ranking()
        ]

    def console_file(self, trial: TrialRecord) -> Path:
        """Return the file that gets whatever the trial's processes print."""
        return self.path / trial.name / "console.log"

    def logged_steps(self, trial: TrialRecord) -> int:
        """Return the last step in the trial's metrics, for a trial that is running or did not reach its round's end."""
        return max((row["step"] for row in jsonl.read(self.path / trial.name / METRICS)), default=0)

    def publish_result(self, winner: str) -> None:
        """Put the winner's model/ and adapter/ at the top of the folder, unless they are there."""
        for name in RESULT_FOLDERS:
            original = self.path / winner / name
            if original.is_dir() and not is_intact(self.path / name):
                link_all = partial(shutil.copytree, original, copy_function=_link_or_copy, dirs_exist_ok=True)
                publish(self.path / name, link_all)


def _link_or_copy(original: str, new: str) -> None:
    """Make a hard link, which takes no space and outlives the original, or a copy where the disk has no such links."""
    try:
        os.link(original, new)
    except OSError:
        shutil.copyfile(original, new)
