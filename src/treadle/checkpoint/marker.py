"""Reads run.json, which marks a folder as a run. This module imports nothing heavy, so `treadle report` can use it."""

import json
from pathlib import Path
from typing import TypedDict, cast

from treadle.checkpoint.migration import migrate_marker

MARKER = "run.json"


class Marker(TypedDict, total=False):
    """The contents of run.json. The file has every key, and a call of `RunFolder.mark` gives only those that change."""

    treadle_format: int
    task: str | None
    saved: bool  # whether the run has ever saved a checkpoint
    finished: int | None  # the step at which the final evaluation and the export were completed
    best: int | None  # the step of the best validation
    exported: int | None  # the step that was exported, if it is not the last one


def read_marker(path: Path) -> Marker:
    """Return the run.json of the run in this folder, in today's format."""
    stored = json.loads((path / MARKER).read_text())
    return cast(Marker, migrate_marker(stored, path))


def best_step(path: Path) -> int | None:
    """Return a run's best step from its run.json, since a checkpoint's own record misses any later evaluation."""
    return read_marker(path)["best"]


def exported_step(path: Path) -> int | None:
    """Return the step whose weights are in model/, if the run finished by exporting an earlier step than its last."""
    return read_marker(path)["exported"]


def is_run(path: Path) -> bool:
    """Return whether this folder has a run.json that treadle wrote."""
    try:
        marker = json.loads((path / MARKER).read_text())
        return "treadle_format" in marker
    except (OSError, ValueError, TypeError):
        return False
